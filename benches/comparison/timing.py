"""Times one contender: many launches in a CUDA graph, replayed between two events."""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

# Eight times an H100's L2. With only three times, loads that ask for early eviction leave other lines there.
ROTATION_BYTES = 400_000_000
SAMPLE_SECONDS = 1.5e-3
MOST_LAUNCHES = 256
# The rest after a sample, over the sample's length. Without one, large products slow by a tenth.
REST = 3
# For kernels that mostly wait for memory, which draw less power.
SHORT_REST = 0.5
# The GPU spins for this long before a sample, so that it never waits for the host inside one.
HEAD_START_CYCLES = 400_000


def copies_for(weight_bytes: int, device: torch.device) -> int:
    return math.ceil(ROTATION_BYTES / weight_bytes) if device.type == "cuda" else 1


class BrokenCapture(Exception):
    """PyTorch's allocator and random numbers still think that they are being captured."""


@dataclass
class Feedback:
    """For launches that each take the last one's result."""

    # Makes the next launch the first.
    reset: Callable[[], None]
    # What `Contender.expected` becomes after so many launches, and within what error.
    expected_after: Callable[[int], torch.Tensor]
    tolerance: float


@dataclass
class Contender:
    """One way to compute a case."""

    # Runs on one copy of the weights, and gives the result.
    launch: Callable[[int], torch.Tensor]
    copies: int
    weight_bytes: int
    # What `finish` of the result should be, and within what relative error.
    expected: torch.Tensor
    tolerance: float
    finish: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.float
    notes: dict[str, Any] = field(default_factory=dict)
    feedback: Feedback | None = None

    def check(self, result: torch.Tensor) -> float:
        """The relative error. The worst element counts too, as a norm would hide one bad tile."""
        difference = self.finish(result) - self.expected
        error = (difference.norm() / self.expected.norm()).item()
        worst = (difference.norm(math.inf) / self.expected.norm(math.inf)).item()
        if not (error <= self.tolerance and worst <= 4 * self.tolerance):
            raise ArithmeticError(
                f"wrong result: error {error:.2e}, worst element {worst:.2e}, "
                f"tolerance {self.tolerance:.1e}"
            )
        return error


# Names the fastest of some candidates, which it times only the first time that it sees the key.
Fastest = Callable[[Hashable, Mapping[str, Callable[[], Contender]]], str]


class Chain:
    """A contender's launches, captured."""

    def __init__(self, contender: Contender, flops: int, between: torch.Tensor | None) -> None:
        self.contender, self.between = contender, between
        self.samples: list[float] = []
        self.graph = None
        self.launches = 1
        # Loads and compiles whatever the launch needs.
        self._reset()
        self.result = self._run()
        if contender.feedback:
            # One launch is held to a tolerance that a whole chain could not meet.
            self.check()
        if self.result.is_cuda:
            self._reset()
            torch.cuda.synchronize()
            guess = 2e-6 + max(contender.weight_bytes / 2.5e12, flops / 1e15)
            wanted = min(max(SAMPLE_SECONDS / guess, 2), MOST_LAUNCHES)
            self.launches = math.ceil(wanted / contender.copies) * contender.copies
            # `torch.cuda.graph` would empty the allocator's cache for each capture.
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.result = self._run()
            finally:
                try:
                    self.graph.capture_end()
                except RuntimeError as error:
                    raise BrokenCapture(error) from error
        # All ones is NaN in each float type. The first replay also uploads the graph.
        self.result.view(torch.uint8).fill_(0xFF)
        self._replay()
        self.error = self.check()

    def check(self) -> float:
        """The relative error of what the last replay left."""
        contender, feedback = self.contender, self.contender.feedback
        if feedback and self.launches > 1:
            expected = feedback.expected_after(self.launches)
            contender = replace(contender, expected=expected, tolerance=feedback.tolerance)
        return contender.check(self.result)

    def _reset(self) -> None:
        if self.contender.feedback:
            self.contender.feedback.reset()

    def _run(self) -> torch.Tensor:
        for index in range(self.launches):
            result = None  # Frees the last one, so that a peer which allocates reuses it.
            result = self.contender.launch(index % self.contender.copies)
            if self.between is not None:
                self.between.add_(1)
        assert result is not None
        return result

    def _replay(self) -> float:
        self._reset()
        if self.graph is None:
            started = time.perf_counter()
            self.result = self._run()
            return time.perf_counter() - started
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def sample(self, rest: float) -> None:
        seconds = self._replay()
        self.samples.append(seconds * 1e6 / self.launches)
        if self.graph is not None:
            time.sleep(rest * min(seconds, 5 * SAMPLE_SECONDS))
