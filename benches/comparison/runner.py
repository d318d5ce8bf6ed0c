"""Runs cases, and keeps one contender's failure from costing the others."""

import argparse
import contextlib
import faulthandler
import functools
import gc
import importlib.metadata
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from statistics import median
from typing import NoReturn

import torch

from lowbit import LowbitError, _library, _tensors

from . import block_fp8, decode, fp4, fp8, gguf, humming_jit, integer, mixed, mlp, moe, plain
from .case import BLOCK_OPS, FP4_OPS, GGUF_OPS, MLP_OP, MOE_OPS, Case
from .cases import MMA_SUITES
from .problem import Problem
from .report import row_text
from .results import LOWBIT, Cell, Results, rivals
from .targets import verdicts
from .timing import REST, SHORT_REST, BrokenCapture, Chain, Contender

PROBLEMS: dict[str, type[Problem]] = {
    "int4": integer.WeightOnly,
    "int4-zeros": integer.WeightOnly,
    "int8": integer.WeightOnly,
    "ternary": integer.Ternary,
    "fp8": fp8.Fp8,
    "sparse": fp8.Fp8,
    "fp8-experts": fp8.Fp8,
    "sparse-experts": fp8.Fp8,
    "swiglu": fp8.SwiGlu,
    "block": block_fp8.BlockScaled,
    MLP_OP: mlp.Mlp,
    "fp8-channel": fp8.ChannelScaled,
    "w8a8": mixed.EightBitX,
    "w4a8": mixed.EightBitX,
    "fp8-a16": mixed.Fp8WeightOnly,
    "plain": plain.Plain,
    **dict.fromkeys(GGUF_OPS, gguf.Gguf),
    **dict.fromkeys(FP4_OPS, fp4.Fp4),
    **dict.fromkeys(BLOCK_OPS, decode.Decode),
    **dict.fromkeys(MOE_OPS, moe.ExpertBlock),
}
# A step that takes longer has hung. A peer's first one may hold a compile.
PATIENCE_SECONDS = {LOWBIT: 25}
PEER_PATIENCE_SECONDS = 60
# A first step packs up to 768 matrices of experts, or an output head of 2.8 GB.
LARGE_OPS, LARGE_PATIENCE_SECONDS = (*MOE_OPS, "plain"), 120
TRIAL_SAMPLES = 3


class Runner:
    def __init__(
        self,
        options: argparse.Namespace,
        results: Results,
        deadline: float,
        earlier: Results | None = None,
        every_traceback: bool = False,
    ) -> None:
        """`earlier` gives the times of the peers that do not run."""
        self.options, self.results, self.deadline = options, results, deadline
        self.earlier, self.every_traceback = earlier or Results(), every_traceback
        self.problems: dict[Hashable, Problem] = {}
        self.choices: dict[Hashable, str] = {}
        self.traced: set[str] = set()
        # The step in progress: its case, its contender, and when it counts as hung.
        self.step: tuple[Case, str, float] | None = None
        if options.device != "cpu" and not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU; the comparison needs one, and a CUDA build of PyTorch")
        try:
            self.device = _tensors.resolve(options.device)
            handle = _tensors.device_handle(self.device)
        except LowbitError as error:
            sys.exit(str(error))
        name = _library.described(_library.library().lowbit_device_describe, handle)
        for file, held in [(options.json, results), ("the peers' file", self.earlier)]:
            if (other := held.machine.setdefault("device", name)) != name:
                sys.exit(f"{file} is from {other}, and this is {name}; name another file")
        results.machine |= {"torch": torch.__version__, "CUDA": torch.version.cuda}
        for title, package in [("Humming", "humming-kernels"), ("vLLM", "vllm")]:
            with contextlib.suppress(ImportError):
                results.machine[title] = importlib.metadata.version(package)
        if earlier:
            results.machine["peers"] = "from an earlier run"
        results.machine["samples"] = options.samples
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # The default stream cannot be captured.
            torch.cuda.set_stream(torch.cuda.Stream())
            # A collection inside a capture could free device memory, which ends the capture.
            gc.disable()
            faulthandler.enable()
            threading.Thread(target=self._watch, daemon=True).start()

    def run(self, cases: list[Case]) -> None:
        on_hopper = "sm_90a" in self.results.machine["device"]
        if on_hopper and any(case.suite in MMA_SUITES for case in cases):
            sys.exit("the mma suites time other cards' kernels; set LOWBIT_FORCE_SM80=1")
        started, suite = time.time(), None
        last_use = {case.weights: case for case in cases}
        for index, case in enumerate(cases):
            if time.time() > self.deadline:
                print(f"Out of time, with {len(cases) - index} cases left; --resume runs them.")
                break
            if f"{case.suite}/{LOWBIT}" in self.results.faults:
                continue
            if case.suite != suite:
                suite = case.suite
                print(f"== {suite}, at {time.time() - started:.0f} s; microseconds a launch")
            self.results.rows[case] = self._measure(case)
            print(row_text(self.results, case), flush=True)
            self.results.save(self.options.json)
            if last_use[case.weights] == case:
                self.problems.pop(case.weights, None)
        self.results.save(self.options.json, verdicts(self.results))
        print(f"== ended at {time.time() - started:.0f} s")

    def _problem(self, case: Case, failures: dict[str, Cell]) -> Problem:
        key = case.weights
        if self.device.type == "cuda":
            # Each graph has a pool of its own, which only this gives back.
            free, total = torch.cuda.mem_get_info()
            if free < total / 3:
                gc.collect()
                torch.cuda.empty_cache()
                if torch.cuda.mem_get_info()[0] < total / 2:
                    self.problems = {key: self.problems[key]} if key in self.problems else {}
                    torch.cuda.empty_cache()
        if key not in self.problems:
            torch.manual_seed(case.n + case.k)
            self.problems[key] = PROBLEMS[case.op](case, self.device)
        torch.manual_seed(case.m)
        self.problems[key].fastest = functools.partial(self._fastest, case, failures)
        self.problems[key].start(case)
        return self.problems[key]

    def _measure(self, case: Case) -> dict[str, Cell]:
        cells = {name: Cell() for name in (LOWBIT, *case.peers) if self._runs(case, name)}
        if not cells:
            return {}
        # Of the candidates for a block's small kernels.
        failures: dict[str, Cell] = {}
        problem = None
        with self._step(case, "set-up", set_up := Cell()):
            problem = self._problem(case, failures)
        if problem is None:
            return {LOWBIT: set_up} | failures

        between = torch.zeros(4096, device=self.device) if case.interleaved else None
        chains: list[tuple[str, Chain]] = []
        for name, cell in cells.items():
            contenders = []
            with self._step(case, name, cell):
                contenders = problem.contenders(name)
            for contender in contenders:
                cell.notes = contender.notes
                with self._step(case, name, cell):
                    chains.append((name, Chain(contender, case.flops, between)))
        # In turn, so that a drift of the clocks falls on all alike.
        for _ in range(self.options.samples):
            for name, chain in chains:
                with self._step(case, name, cells[name]):
                    chain.sample(SHORT_REST if case.model and case.m <= 16 else REST)

        for name, chain in chains:
            with self._step(case, name, cells[name]):
                error = max(chain.error, chain.check())
                middle, best = median(chain.samples), cells[name].microseconds
                if best is None or middle < best:
                    spread = (max(chain.samples) - min(chain.samples)) / middle
                    cells[name] = Cell(middle, spread, error, notes=chain.contender.notes)
        for name in rivals(case):
            if name not in cells and self.earlier.time(case, name):
                cells[name] = self.earlier.cell(case, name)
        return cells | failures

    def _runs(self, case: Case, name: str) -> bool:
        left_out = {name, name.removesuffix("-glue")}.intersection(self.options.without)
        return not left_out and f"{case.suite}/{name}" not in self.results.faults

    def _fastest(
        self,
        case: Case,
        failures: dict[str, Cell],
        key: Hashable,
        candidates: Mapping[str, Callable[[], Contender]],
    ) -> str:
        if key not in self.choices:
            times = {}
            for name, make in candidates.items():
                if self._runs(case, name):
                    with self._step(case, name, cell := Cell()):
                        chain = Chain(make(), 0, None)
                        for _ in range(TRIAL_SAMPLES):
                            chain.sample(0)
                        times[name] = min(chain.samples)
                    if cell.failure:
                        failures[name] = cell
            if not times:
                raise LookupError(f"none of {', '.join(candidates)} ran")
            self.choices[key] = min(times, key=times.__getitem__)
        return self.choices[key]

    @contextlib.contextmanager
    def _step(self, case: Case, name: str, cell: Cell) -> Iterator[None]:
        outer = self.step
        self._begin(case, name)
        try:
            yield
            self._synchronize()
        except Exception as error:  # noqa: BLE001 (a peer may raise anything)
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if self.every_traceback:
                print(f"{name} at {case.label}:", traceback.format_exc(), sep="\n", flush=True)
            elif name not in self.traced and not isinstance(error, ArithmeticError | LowbitError):
                self.traced.add(name)
                traceback.print_exc(limit=-3)
            if isinstance(error, BrokenCapture):
                self._restart(case, name, reason)
            if cell.microseconds is None:
                cell.failure = reason
            try:
                self._synchronize()
            except RuntimeError:
                self._restart(case, name, reason)
        finally:
            self.step = None
            if outer:
                self._begin(*outer[:2])

    def _begin(self, case: Case, name: str) -> None:
        seconds = PATIENCE_SECONDS.get(name, PEER_PATIENCE_SECONDS)
        seconds = LARGE_PATIENCE_SECONDS if case.op in LARGE_OPS else seconds
        self.step = (case, name, time.time() + seconds)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _watch(self) -> None:
        while True:
            time.sleep(1)
            if (step := self.step) and time.time() > step[2]:
                self._restart(step[0], step[1], "it hung")

    def _restart(self, case: Case, name: str, reason: str) -> NoReturn:
        """A fault ruins the CUDA context, so a new process goes on, without it in this suite."""
        culprit = f"{case.suite}/{LOWBIT if name == 'set-up' else name}"
        self.results.faults[culprit] = f"{case.label}: {reason}"
        self.results.save(self.options.json)
        print(f"FAULT of {name} at {case.label}: {reason}; restarting", flush=True)
        humming_jit.stop()
        budget = f"--budget-seconds={self.deadline - time.time()}"
        os.execv(sys.executable, [sys.executable, *sys.argv, "--resume", budget])
