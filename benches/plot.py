#!/usr/bin/env python3
"""Draws a chart from the JSON that compare.py wrote."""

import argparse
from collections import Counter
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from comparison.case import Case
from comparison.cases import SWEEP_PEER_SHAPES
from comparison.measures import Measure, against, against_bitnet, against_strongest
from comparison.results import LOWBIT, Results

NAMES = {
    LOWBIT: "lowbit",
    "humming": "Humming",
    "marlin": "Marlin",
    "machete": "Machete",
    "cublas": "cuBLAS 16-bit",
    "torch-int4": "PyTorch",
    "cutlass": "CUTLASS",
    "deepgemm": "DeepGEMM",
    "cublaslt": "cuBLASLt",
    "cublaslt+pass": "cuBLASLt and a pass",
}
WIN, LOSS = "#1b6ca8", "#c8402f"

# A row of the overview: its title, suite, what its cases have, and their ratio.
OVERVIEW: list[tuple[str, str, dict[str, object], Measure]] = [
    ("decode block, int4", "decode", {}, against_strongest),
    ("decode block, int8", "decode-int8", {}, against_strongest),
    ("decode block, FP8", "decode-fp8", {}, against_strongest),
    ("int4, five models' layers", "layers", {}, against_strongest),
    ("int4, M to 16", "int4", {}, against_strongest),
    ("int8, M to 16", "int8", {}, against_strongest),
    ("int4, prompts", "prompts", {}, against_strongest),
    ("int4, M from 32", "batch", {}, against_strongest),
    (
        "ternary, M = 1: BitNet, as stated",
        "ternary",
        {"m": 1, "dtype": "int8"},
        against_bitnet(LOWBIT),
    ),
    ("ternary, M to 8: Humming", "ternary", {}, against("humming")),
    ("ternary, M = 2048: cuBLAS bf16", "ternary", {}, against("cublas")),
    ("FP8, fast sums", "fp8", {"mode": "fast"}, against_strongest),
    ("FP8, promoted sums", "fp8", {"mode": "promoted"}, against_strongest),
    ("FP8, channel scales", "fp8-channel", {}, against_strongest),
    ("FP8, block scales", "block", {}, against_strongest),
    ("FP8, prompts", "prompts-fp8", {}, against_strongest),
    ("block FP8, prompts, e4m3 x", "prompts-block", {"dtype": "e4m3"}, against_strongest),
    ("block FP8, prompts, bf16 x", "prompts-block", {"dtype": "bf16"}, against_strongest),
    ("block FP8, MLP", "mlp", {}, against_strongest),
    ("SwiGLU", "swiglu", {}, against_strongest),
    ("2:4 sparse: dense cuBLASLt", "sparse", {}, against("cublaslt")),
    ("2:4 experts: dense cuBLASLt", "experts", {"op": "sparse-experts"}, against("cublaslt")),
]


def cases_of(results: Results, suite: str, **fields: object) -> list[Case]:
    return [
        case
        for case in results.rows
        if case.suite == suite
        and all(getattr(case, name) == value for name, value in fields.items())
    ]


def sweep(results: Results) -> Figure:
    """Time against M, for int4 beside its peers."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (n, k) in zip(
        figure.subplots(1, len(SWEEP_PEER_SHAPES)), SWEEP_PEER_SHAPES, strict=True
    ):
        cases = sorted(cases_of(results, "sweep", n=n, k=k), key=lambda case: case.m)
        for name, label in NAMES.items():
            if points := [(case.m, time) for case in cases if (time := results.time(case, name))]:
                axes.plot(*zip(*points, strict=True), marker=".", label=label)
        if not axes.lines:
            raise ValueError(f"the file has no sweep of {n}x{k}; run `compare.py sweep`")
        axes.set(title=f"int4, {n} x {k}", xlabel="M", ylabel="microseconds", yscale="log")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    return figure


def overview(results: Results) -> Figure:
    """Each case's ratio to its fastest peer, losses included."""
    rows = {}
    for title, suite, fields, measure in OVERVIEW:
        cases = cases_of(results, suite, **fields)
        measured = {case: ratio for case in cases if (ratio := measure(results, case))}
        if measure is against_strongest:
            peers = Counter(filter(None, map(results.strongest, measured))).most_common()
            title += ": " + ", ".join(NAMES.get(peer, peer) for peer, _ in peers)
        if measured:
            rows[title] = list(measured.values())
    if not rows:
        raise ValueError("the file has no case that both lowbit and a peer finished")
    figure = Figure(figsize=(9, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, ratios in enumerate(rows.values()):
        colours = [WIN if ratio >= 1 else LOSS for ratio in ratios]
        axes.scatter(ratios, [place] * len(ratios), c=colours, alpha=0.6, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over lowbit's; a dot is a case, and a red one is a loss")
    axes.grid(alpha=0.3, axis="x")
    return figure


def main() -> None:
    charts = {"sweep": sweep, "overview": overview}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument(
        "json", type=Path, nargs="+", help="a later file's cases replace an earlier's"
    )
    parser.add_argument("--output", type=Path, required=True, help="an .svg or .png file")
    options = parser.parse_args()
    try:
        first, *later = map(Results.load, options.json)
        for results in later:
            if results.machine.get("device") != first.machine.get("device"):
                raise ValueError("the files are from different devices; plot one device at a time")
            first.rows |= results.rows
        figure = charts[options.chart](first)
        figure.suptitle(str(first.machine.get("device", "")), fontsize=10)
        # Text stays text, which keeps an SVG small.
        rcParams["svg.fonttype"] = "none"
        figure.savefig(options.output)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
