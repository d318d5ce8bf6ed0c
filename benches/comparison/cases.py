"""What each suite measures."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product

Shape = tuple[int, int]

INT_SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]
FP8_SHAPES = INT_SHAPES[:4]
SWEEP_PEER_SHAPES = [(4096, 4096), (28672, 4096)]
# Each token tile's width and the first M past it, with points between.
SWEEP = [1, 2, 4, 8, 9, 16, 17, 32, 33, 48, 64, 65, 96, 97, 128, 129, 160, 161, 192, 193]
SWEEP += [256, 257, 384, 512, 768, 1000, 1024, 1536, 2048, 3072, 4096]
LARGE_SPARSE = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 28672, 4096), (4096, 4096, 14336)]
EXPERTS = 8

# BitNet's shapes: the equal parts that each has a scale for, and its own kernel's microseconds at
# M = 1 on an H100 80GB HBM3. Those times are stated here, and are not measured by this program.
BITNET = {
    (3840, 2560): (3, 5.40),
    (2560, 2560): (1, 5.35),
    (13824, 2560): (2, 9.18),
    (2560, 6912): (1, 10.51),
    (4800, 3200): (6, 6.26),
    (3200, 3200): (1, 6.02),
    (20480, 3200): (2, 13.54),
    (3200, 10240): (1, 14.78),
    (5120, 27648): (1, 49.27),
    (55296, 5120): (1, 45.76),
}


@dataclass(frozen=True)
class Case:
    suite: str
    # A key of `runner.PROBLEMS`.
    op: str
    m: int
    n: int
    k: int
    # The type of x. A 16-bit x of a ternary layer is quantised inside the timing.
    dtype: str
    peers: tuple[str, ...] = ()
    # "fast" or "promoted" accumulation for FP8.
    mode: str = ""
    # How tokens spread over experts: "even", or "skewed" with 80% on one.
    routing: str = ""
    # Whether an ordinary small kernel follows each launch, on every side, inside the timing.
    interleaved: bool = False

    @property
    def label(self) -> str:
        words = [self.op, f"{self.n}x{self.k}", f"M={self.m}", self.dtype, self.mode, self.routing]
        return " ".join(filter(None, words))

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (2 if self.op == "swiglu" else 1)


def _grid(
    op: str, shapes: Iterable[Shape], ms: Iterable[int], dtypes: str, peers: str, mode: str = ""
) -> list[Case]:
    return [
        Case("", op, m, n, k, dtype, tuple(peers.split()), mode)
        for (n, k), dtype, m in product(shapes, dtypes.split(), ms)
    ]


def _suites() -> dict[str, list[Case]]:
    fp8_ms = [1, 16, 128, 1024, 4096]
    experts = _grid("sparse-experts", [(7168, 8192)], [2048], "e4m3", "cublaslt", "fast")
    experts += _grid("fp8-experts", [(7168, 8192)], [2048], "e4m3", "cublaslt", "fast")
    interleaved = _grid("int4", INT_SHAPES, [1, 16], "bf16", "humming torch-int4")
    interleaved += _grid("ternary", [(2560, 2560), (13824, 2560)], [1], "int8", "humming")
    interleaved += _grid("fp8", [(4096, 4096), (28672, 4096)], [1, 16], "e4m3", "cublaslt", "fast")
    unaccompanied = [shape for shape in INT_SHAPES if shape not in SWEEP_PEER_SHAPES]
    # Humming's suites come last, so that its kernels have compiled by then.
    return {
        "fp8": [
            case
            for mode in ("fast", "promoted")
            for case in _grid("fp8", FP8_SHAPES, fp8_ms, "e4m3", "cublaslt", mode)
            + _grid("fp8", [(8192, 8192)], [8192], "e4m3", "cublaslt", mode)
        ],
        "swiglu": _grid("swiglu", [(14336, 4096)], fp8_ms, "e4m3", "cublaslt+pass", "fast"),
        "block": _grid("block", [(7168, 16384)], [16, 128, 4096], "e4m3", "cublaslt", "promoted"),
        "sparse": _grid("sparse", [(28672, 4096)], [1, 16, 32, 64], "e4m3", "cublaslt read", "fast")
        + [
            Case("", "sparse", m, n, k, "e4m3", ("cublaslt", "cusparselt"), "fast")
            for m, n, k in LARGE_SPARSE
        ],
        "experts": [replace(case, routing=how) for case in experts for how in ("even", "skewed")],
        "ternary": _grid("ternary", BITNET, [1], "int8", "humming drop-in read")
        + _grid("ternary", BITNET, [8], "int8", "humming")
        + _grid("ternary", BITNET, [1], "bf16", "")
        + _grid("ternary", [(13824, 2560), (20480, 3200)], [2048], "int8 bf16", "cublas"),
        "int8": _grid("int8", INT_SHAPES, [1, 4, 16], "f16 bf16", "humming read"),
        "int4": _grid("int4", INT_SHAPES, [1, 4, 16], "f16 bf16", "humming torch-int4 read"),
        "int4-zeros": _grid("int4-zeros", INT_SHAPES, [1, 16, 2048], "f16", "humming"),
        "interleaved": [replace(case, interleaved=True) for case in interleaved],
        "batch": _grid(
            "int4", INT_SHAPES, [32, 64, 128, 256, 512, 2048], "f16 bf16", "humming cublas"
        ),
        "sweep": _grid("int4", SWEEP_PEER_SHAPES, SWEEP, "bf16", "humming cublas")
        + _grid("int4", unaccompanied, SWEEP, "bf16", ""),
    }


SUITES = {name: [replace(case, suite=name) for case in cases] for name, cases in _suites().items()}


def select(
    suites: Iterable[str],
    shapes: Collection[Shape] | None = None,
    ms: Collection[int] | None = None,
    dtypes: Collection[str] | None = None,
) -> list[Case]:
    """The suites' cases that pass the filters."""
    cases: list[Case] = []
    for name in dict.fromkeys(suites):
        if name not in SUITES:
            raise ValueError(f"there is no suite named {name!r}; use {', '.join(SUITES)}")
        cases += [
            case
            for case in SUITES[name]
            if (not shapes or (case.n, case.k) in shapes)
            and (not ms or case.m in ms)
            and (not dtypes or case.dtype in dtypes)
        ]
    if not cases:
        raise ValueError("no case of these suites passes the filters; see comparison/cases.py")
    return cases
