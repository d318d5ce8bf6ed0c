#!/usr/bin/env python3
"""Times lowbit, its peers and the read limit in one process, and judges the speed targets."""

import argparse
import os
import sys
import time
from pathlib import Path

from comparison import deepgemm_jit, humming_jit, models
from comparison.cases import DEFAULT_SUITES, SUITES, by_layer, select
from comparison.report import row_text, summary
from comparison.results import OURS, Results, rivals

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

CACHES = ("HUMMING_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR", "CUDA_CACHE_PATH")


def shape(text: str) -> tuple[int, int]:
    n, k = text.lower().split("x")
    return int(n), int(k)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Exit status: 1 if a lowbit case failed, or was wrong. A missed target gives 0.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"run in the order given: {', '.join(SUITES)}")
    add("--shape", type=shape, nargs="+", metavar="NxK", help="only these shapes")
    add("--m", type=positive, nargs="+", help="only these numbers of tokens")
    add("--dtype", nargs="+", choices=["f16", "bf16", "int8", "e4m3"], help="only these types of x")
    add(
        "--model",
        nargs="+",
        default=[],
        help=f"only these, by any start: {', '.join(models.NAMES)}",
    )
    alone = parser.add_mutually_exclusive_group().add_argument
    alone("--only", choices=["lowbit", "peers"], help="run one side alone")
    alone("--peers-from", type=Path, metavar="JSON", help="run lowbit alone, against these times")
    add("--without", nargs="+", default=[], metavar="PEER", help="such as humming or cusparselt")
    add("--by-layer", action="store_true", help="run all suites' cases of one layer together")
    add("--compile-only", action="store_true", help="fill Humming's and DeepGEMM's caches, and end")
    add("--samples", type=positive, default=7, help="graph replays behind each median")
    add("--budget-seconds", type=float, default=3600, help="start no case after this long")
    add("--json", type=Path, default=Path("results.json"), help="rewritten after each case")
    add("--resume", action="store_true", help="keep the cases that the JSON file holds")
    add("--report", action="store_true", help="print the JSON file's tables, and run nothing")
    add("--tracebacks", action="store_true", help="print one for every failure")
    add("--cache", type=Path, help="a folder for the peers' and the driver's compiles")
    add("--device", default="cuda", help="cuda:N; or cpu, which tests this program")
    return parser


def main() -> int:
    parser = command_line()
    options = parser.parse_args()
    deadline = time.time() + options.budget_seconds
    try:
        names = [name for start in options.model for name in models.named(start)]
        suites = options.suites or DEFAULT_SUITES
        cases = select(suites, options.shape, options.m, options.dtype, names)
        cases = by_layer(cases) if options.by_layer else cases
        earlier = Results.load(options.peers_from) if options.peers_from else None
        if earlier and options.peers_from.resolve() == options.json.resolve():
            raise ValueError("this run would replace the peers' file; give --json another")
        results = Results.load(options.json) if options.resume or options.report else Results()
        if not options.report and not options.json.parent.is_dir():
            raise ValueError(f"{options.json.parent} is not a folder")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if options.report:
        print(*(row_text(results, case) for case in results.rows), sep="\n")
    else:
        if options.cache:
            for variable in CACHES:
                folder = options.cache.resolve() / variable.partition("_")[0].lower()
                folder.mkdir(parents=True, exist_ok=True)
                os.environ.setdefault(variable, str(folder))
        cases = [case for case in cases if case not in results.rows]
        if options.only == "peers":
            options.without = [*options.without, *OURS]
        elif options.only or earlier:
            options.without = [*options.without, *{name for c in cases for name in rivals(c)}]
        compiles = options.device != "cpu" and "humming" not in options.without
        with humming_jit.in_background(cases if compiles else [], options.device):
            if options.compile_only:
                if options.device != "cpu" and "deepgemm" not in options.without:
                    deepgemm_jit.compile_all(cases, options.device)
                humming_jit.wait()
                return 0
            # PyTorch takes seconds to import, which the compiles can use.
            from comparison.runner import Runner

            Runner(options, results, deadline, earlier, options.tracebacks).run(cases)
    print(summary(results))
    return int(results.lowbit_failed())


if __name__ == "__main__":
    sys.exit(main())
