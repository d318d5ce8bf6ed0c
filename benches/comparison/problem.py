"""What every operation's problem shares."""

import ctypes
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, TypeVar

import torch

from lowbit import Linear, _library, _tensors

from . import peers
from .case import Case
from .matrices import Matrix, random_scales
from .peers import Rows
from .timing import Contender, Fastest, copies_for

Made = TypeVar("Made")

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
}
# A peer's check only has to show that it computed the same thing.
PEER_TOLERANCE = 2e-2
# The most that `lowbit_bench_read` writes.
READ_SUMS = 8192
PACKING_THREADS = 8


def side_by_side(makers: Iterable[Callable[[], Made]]) -> list[Made]:
    """The library packs without the GIL, so one layer's upload overlaps another's packing."""
    with ThreadPoolExecutor(PACKING_THREADS) as pool:
        return list(pool.map(lambda make: make(), makers))


class Problem:
    """Random weights of one shape, which all of its cases and contenders share.

    `contenders` calls the method named after a contender, with `_` for `-` and `+`.
    """

    # The packed weights and their scales.
    weight_bytes: int
    # The runner sets this before each case.
    fastest: Fastest

    def __init__(self, case: Case, device: torch.device) -> None:
        self.op, self.n, self.k, self.device = case.op, case.n, case.k, device
        self._kept: dict[Hashable, Any] = {}

    def start(self, case: Case) -> None:
        """Draws x, and sets `expected` from the logical weights, in f32."""
        self.case = case
        self.expected = torch.empty(0)

    def contenders(self, name: str) -> list[Contender]:
        """Several where a peer has algorithms, of which the fastest counts."""
        made = getattr(self, name.replace("-", "_").replace("+", "_"))()
        return made if isinstance(made, list) else [made]

    def kept(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def rotation(self, key: Hashable, make: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        def copies() -> list[torch.Tensor]:
            first = make()
            return [first] + [
                first.clone() for _ in range(1, copies_for(first.nbytes, self.device))
            ]

        return self.kept(key, copies)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device)

    def scales(self, size: float, *shape: int) -> torch.Tensor:
        return random_scales(size, shape, self.device)

    def output(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty((self.case.m, self.n), dtype=dtype, device=self.device)

    def pack(self) -> Callable[[], Linear]:
        """Gives a maker of layers, each with its own copy of the weights."""
        raise NotImplementedError

    def ours(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        tolerance: float,
        options: dict[str, Any] | None = None,
        invariant: bool = False,
        **operands: torch.Tensor | None,
    ) -> Contender:
        def copies() -> list[Linear]:
            return side_by_side([self.pack()] * copies_for(self.weight_bytes, self.device))

        layers = self.kept("lowbit", copies)
        if options or invariant:
            layers = [layer.with_options(**options or {}) for layer in layers]
        if invariant:
            layers = [layer.batch_invariant() for layer in layers]
        launch, queue = (
            layers[0]._operands(x, out, **operands),
            _library.library().lowbit_layer_launch,
        )

        def run(copy: int) -> torch.Tensor:
            queue(layers[copy]._handle, ctypes.byref(launch))
            return out

        notes: dict[str, Any] = {"kernel": layers[0].describe(self.case.m)}
        notes["weight_bytes"] = self.weight_bytes
        if self.device.type == "cuda":
            notes["device_bytes"] = layers[0].device_bytes
            notes["memory_ratio"] = layers[0].device_bytes / self.weight_bytes
            notes["workspace_bytes"] = launch.workspace_bytes
            if self.case.m <= 16:
                # The same call with no tokens launches nothing, so its time is Python's.
                with_python, launch.m = _host_microseconds(run), 0
                notes["python_microseconds"], launch.m = _host_microseconds(run), self.case.m
                notes["host_microseconds"] = with_python - notes["python_microseconds"]
        return Contender(run, len(layers), self.weight_bytes, self.expected, tolerance, notes=notes)

    def peer(
        self,
        name: str,
        matrix: Matrix,
        x: Rows | Callable[[], Rows],
        dtype: str,
        tolerance: float = PEER_TOLERANCE,
    ) -> Contender:
        """One of `peers.PRODUCTS`, whose kernel takes an x of `dtype`. A maker of x is timed too."""
        copies = copies_for(self.weight_bytes, self.device)
        product = self.kept((name, dtype), lambda: peers.pack(name, matrix, dtype, copies))
        out = self.output(torch.float16 if dtype == "f16" else torch.bfloat16)
        return Contender(
            lambda copy: product(copy, x() if callable(x) else x, out),
            copies,
            self.weight_bytes,
            self.expected,
            tolerance,
        )

    def dense(self, x: torch.Tensor, weights: Callable[[], torch.Tensor]) -> Contender:
        """cuBLAS on the same weights, written out in x's 16-bit type."""
        copies = self.rotation(("cublas", x.dtype), lambda: weights().to(x.dtype))
        out = self.output(x.dtype)

        def run(copy: int) -> torch.Tensor:
            return torch.mm(x, copies[copy].T, out=out)

        return Contender(run, len(copies), copies[0].nbytes, self.expected, PEER_TOLERANCE)

    def read(self) -> Contender:
        return self.reader(self.weight_bytes)

    def reader(self, size: int) -> Contender:
        """A kernel that only reads `size` bytes, and adds them up to prove that it did."""
        words = -(-size // 16) * 4

        def noise() -> torch.Tensor:
            return torch.randint(-(2**31), 2**31, (words,), dtype=torch.int32, device=self.device)

        def total(values: torch.Tensor) -> torch.Tensor:
            return (values.sum().reshape(1) % 2**32).double()

        c, on, copies = (
            _library.library(),
            _tensors.device_handle(self.device),
            self.rotation(("read", size), noise),
        )
        sums, written = (
            torch.empty(READ_SUMS, dtype=torch.int32, device=self.device),
            ctypes.c_size_t(),
        )
        rest = (
            sums.data_ptr(),
            READ_SUMS,
            _tensors.current_stream(self.device),
            ctypes.byref(written),
        )

        def run(copy: int) -> torch.Tensor:
            c.lowbit_bench_read(on, copies[copy].data_ptr(), words * 4, *rest)
            return sums[: written.value]

        notes = {"weight_bytes": words * 4}
        return Contender(run, len(copies), words * 4, total(copies[0]), 0, total, notes)


def _host_microseconds(run: Callable[[int], torch.Tensor]) -> float:
    """The time to queue one launch outside a graph, with Python's call of it."""
    launches, samples = 32, []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(launches):
            run(0)
        samples.append((time.perf_counter() - started) * 1e6 / launches)
        torch.cuda.synchronize()
    return median(samples)
