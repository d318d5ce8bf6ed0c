"""What each suite measures."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product

from .case import FP4_OPS, GGUF_OPS, GGUF_YARDSTICKS, MLP_OP, ROUTER, ROUTINGS, SWIGLU_MOE_OPS, Case
from .forms import INT4_FORMS
from .models import (
    EXPERT_MODELS,
    GPT_OSS,
    LLAMA,
    MIXTRAL,
    MODELS,
    SWIGLU_EXPERT_MODELS,
    VOCABULARIES,
)

Shape = tuple[int, int]

INT_SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]
FP8_SHAPES = INT_SHAPES[:4]
SWEEP_PEER_SHAPES = [(4096, 4096), (28672, 4096)]
# Each token tile's width and the first M past it, with points between.
SWEEP = [1, 2, 4, 8, 9, 16, 17, 32, 33, 48, 64, 65, 96, 97, 128, 129, 160, 161, 192, 193]
SWEEP += [256, 257, 384, 512, 768, 1000, 1024, 1536, 2048, 3072, 4096]
LARGE_SPARSE = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 28672, 4096), (4096, 4096, 14336)]
EXPERTS = 8
# From one sequence's decode step to a long prompt.
SERVING_MS = [1, 4, 16, 128, 512, 2048]
# Batches and prompts, most of which fill no token tile.
PROMPT_MS = [24, 48, 100, 200, 520, 1500, 4096]
MMA_MS = [1, 4, 16, 32, 64, 128, 200, 512, 2048]

INT_PEERS = "humming marlin machete"
INT4_PEERS = f"{INT_PEERS} torch-int4"
CHANNEL_PEERS = "humming cutlass cublaslt"
BLOCK_PEERS = "cublaslt cutlass deepgemm"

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


def _grid(
    op: str, shapes: Iterable[Shape], ms: Iterable[int], dtypes: str, peers: str, mode: str = ""
) -> list[Case]:
    return [
        Case("", op, m, n, k, dtype, tuple(peers.split()), mode)
        for (n, k), dtype, m in product(shapes, dtypes.split(), ms)
    ]


def _model_layers(
    ops: Iterable[str],
    peers: str,
    ms: Sequence[int] = SERVING_MS,
    dtypes: str = "bf16",
    mode: str = "",
) -> list[Case]:
    return [
        replace(case, model=name)
        for (name, model), op in product(MODELS.items(), ops)
        for case in _grid(op, model.layers, ms, dtypes, peers, mode)
    ]


def _output_heads() -> list[Case]:
    return [
        Case("", "plain", m, rows, MODELS[name].hidden, "bf16", ("cublas",), model=name)
        for (name, rows), m in product(VOCABULARIES.items(), SERVING_MS)
    ]


def _gguf() -> list[Case]:
    """Layer by layer, so that a type and its yardsticks are timed close together."""
    kinds = [(op, form) for op, forms in GGUF_YARDSTICKS.items() for form in forms]
    kinds += [(op, "") for op in GGUF_OPS]
    return [
        Case("", op, m, n, k, "bf16", model=name, form=form)
        for name, model in MODELS.items()
        for (n, k), (op, form), m in product(model.layers, kinds, SERVING_MS)
    ]


def _blocks(op: str, peers: str) -> list[Case]:
    cases = []
    for (name, model), m in product(MODELS.items(), [1, 4, 16]):
        others = f"{peers} attention four-layers" + " read-rate" * (m == 1)
        width = model.hidden
        cases.append(Case("", op, m, width, width, "bf16", tuple(others.split()), model=name))
    return cases


def _expert_block(op: str, name: str, m: int, routing: str, peers: str) -> Case:
    model = EXPERT_MODELS[name]
    sizes = m, model.width, model.hidden
    return Case("", op, *sizes, "bf16", tuple(peers.split()), routing=routing, model=name)


def _expert_blocks() -> list[Case]:
    cases = []
    for name, op, m, routing in product(SWIGLU_EXPERT_MODELS, SWIGLU_MOE_OPS, SERVING_MS, ROUTINGS):
        if op == "int4-moe":
            cases.append(_expert_block(op, name, m, routing, "marlin humming"))
        elif name != MIXTRAL:
            # Elsewhere vLLM turns from DeepGEMM to Triton.
            deepgemm = "deepgemm" * (m >= 128 and EXPERT_MODELS[name].width > 512)
            cases.append(_expert_block(op, name, m, routing, f"triton {deepgemm} humming"))
    return cases


def _smoke(suites: dict[str, list[Case]]) -> list[Case]:
    """A case for each way in which a peer is called. Those that wait for Humming are last."""
    small, square = {"n": 2560, "k": 4096}, {"n": 4096, "k": 4096}
    wanted: list[tuple[str, dict[str, object]]] = [
        ("forms", square | {"m": 1, "form": "g32-f16-zeros"}),
        ("forms", square | {"m": 1, "form": "g128-f16-act-order"}),
        ("gguf", square | {"op": "q4_k", "m": 1}),
        ("gguf", square | {"op": "q6_k", "m": 128}),
        ("plain", square | {"m": 1}),
        ("fp8", square | {"m": 1, "mode": "fast"}),
        # This K has 42 blocks, so cuBLASLt's scales are padded.
        ("prompts-block", {"k": 5376, "m": 100, "dtype": "e4m3"}),
        ("prompts-block", {"k": 5376, "m": 100, "dtype": "bf16"}),
        # The Triton pass without its mask, and with it.
        ("mlp", {"model": "Qwen3-4B", "m": 24}),
        ("mlp", {"model": "Qwen3-4B", "m": 100}),
        ("fp8-channel", square | {"m": 1}),
        ("int4", square | {"m": 1, "dtype": "f16"}),
        ("int4-zeros", square | {"m": 1}),
        ("int8", square | {"m": 1, "dtype": "f16"}),
        ("ternary", {"n": 2560, "k": 2560, "m": 8}),
        ("fp4", square | {"op": "mxfp4", "m": 1}),
        ("fp4", square | {"op": "nvfp4", "m": 1}),
        ("w8a8", square | {"m": 1}),
        ("w4a8", square | {"m": 1}),
        ("fp8-a16", square | {"m": 1}),
        ("layers", small | {"m": 1, "interleaved": True}),
        ("decode", {"model": "Qwen3-4B", "m": 1}),
        ("decode-int8", {"model": "Gemma-3-27B", "m": 4}),
        ("decode-fp8", {"model": "Qwen3-4B", "m": 16}),
        ("router", {"model": "Qwen3-30B-A3B", "m": 1}),
        ("router", {"model": "DeepSeek-V3", "m": 1}),
        ("moe", {"op": "int4-moe", "m": 1}),
        ("moe", {"op": "fp8-moe", "m": 128}),
        ("gpt-oss", {"m": 1}),
    ]
    return [
        next(case for case in suites[suite] if fields.items() <= vars(case).items())
        for suite, fields in wanted
    ]


def _suites() -> dict[str, list[Case]]:
    fp8_ms = [1, 16, 128, 1024, 4096]
    experts = _grid("sparse-experts", [(7168, 8192)], [2048], "e4m3", "cublaslt", "fast")
    experts += _grid("fp8-experts", [(7168, 8192)], [2048], "e4m3", "cublaslt", "fast")
    interleaved = _grid("int4", INT_SHAPES, [1, 16], "bf16", INT4_PEERS)
    interleaved += _grid("ternary", [(2560, 2560), (13824, 2560)], [1], "int8", "humming")
    interleaved += _grid("fp8", SWEEP_PEER_SHAPES, [1, 16], "e4m3", "cublaslt cutlass", "fast")
    unaccompanied = [shape for shape in INT_SHAPES if shape not in SWEEP_PEER_SHAPES]
    # Humming's suites come last, so that its kernels have compiled by then.
    suites = {
        "fp8": [
            case
            # vLLM builds CUTLASS with fast sums only.
            for mode, peers in [("fast", "cublaslt cutlass"), ("promoted", "cublaslt")]
            for case in _grid("fp8", FP8_SHAPES, fp8_ms, "e4m3", peers, mode)
            + _grid("fp8", [(8192, 8192)], [8192], "e4m3", peers, mode)
        ],
        "swiglu": _grid("swiglu", [(14336, 4096)], fp8_ms, "e4m3", "cublaslt+pass", "fast"),
        "block": _grid("block", [(7168, 16384)], [16, 128, 4096], "e4m3", BLOCK_PEERS, "promoted"),
        "prompts-fp8": _model_layers(["fp8"], "cublaslt cutlass", PROMPT_MS, "e4m3", "fast"),
        "prompts-block": _model_layers(["block"], BLOCK_PEERS, PROMPT_MS, "e4m3 bf16"),
        "mlp": [
            Case("", MLP_OP, m, model.mlp, model.hidden, "bf16", ("deepgemm",), model=name)
            for (name, model), m in product(MODELS.items(), PROMPT_MS)
        ],
        "prompt-forms": _model_layers(["int4"], "f16-zeros act-order", PROMPT_MS),
        "invariant": _model_layers(["int4", "block"], "invariant", [1, 4, 16, *PROMPT_MS]),
        "sparse": _grid("sparse", [(28672, 4096)], [1, 16, 32, 64], "e4m3", "cublaslt read", "fast")
        + [
            Case("", "sparse", m, n, k, "e4m3", ("cublaslt", "cusparselt"), "fast")
            for m, n, k in LARGE_SPARSE
        ],
        "experts": [replace(case, routing=how) for case in experts for how in ROUTINGS],
        "router": [
            _expert_block("int4-moe", name, m, ROUTER, "routed cublas+topk")
            for name, m in product(SWIGLU_EXPERT_MODELS, [1, 4, 16])
        ],
        "forms": [
            Case("", "int4", m, n, k, "bf16", model=LLAMA, form=form)
            for (n, k), form, m in product(MODELS[LLAMA].layers, INT4_FORMS, [1, 16])
        ],
        "decode": _blocks("int4-decode", INT4_PEERS),
        "decode-fp8": _blocks("fp8-decode", CHANNEL_PEERS),
        "decode-int8": _blocks("int8-decode", INT_PEERS),
        "moe": _expert_blocks(),
        "gpt-oss": [
            _expert_block("mxfp4-moe", GPT_OSS, m, routing, "marlin humming")
            for m, routing in product(SERVING_MS, ROUTINGS)
        ],
        "fp4": _model_layers(FP4_OPS, "humming marlin"),
        "layers": [
            replace(case, model=name, interleaved=between)
            for name, model in MODELS.items()
            for case in _grid("int4", model.layers, [1, 4, 8, 16], "bf16", INT4_PEERS)
            for between in (False, True)
        ],
        "fp8-channel": _grid("fp8-channel", FP8_SHAPES, fp8_ms, "e4m3", CHANNEL_PEERS, "fast"),
        "ternary": _grid("ternary", BITNET, [1], "int8", "humming drop-in read")
        + _grid("ternary", BITNET, [8], "int8", "humming")
        + _grid("ternary", BITNET, [1], "bf16", "")
        + _grid("ternary", [(13824, 2560), (20480, 3200)], [2048], "int8 bf16", "cublas"),
        "int8": _grid("int8", INT_SHAPES, [1, 4, 16], "f16 bf16", f"{INT_PEERS} read"),
        "int4": _grid("int4", INT_SHAPES, [1, 4, 16], "f16 bf16", f"{INT4_PEERS} read"),
        "int4-zeros": _grid("int4-zeros", INT_SHAPES, [1, 16, 2048], "f16", INT_PEERS),
        "interleaved": [replace(case, interleaved=True) for case in interleaved],
        "prompts": _model_layers(["int4"], INT_PEERS, PROMPT_MS),
        "batch": _grid(
            "int4", INT_SHAPES, [32, 64, 128, 256, 512, 2048], "f16 bf16", f"{INT_PEERS} cublas"
        ),
        "sweep": _grid("int4", SWEEP_PEER_SHAPES, SWEEP, "bf16", f"{INT_PEERS} cublas")
        + _grid("int4", unaccompanied, SWEEP, "bf16", ""),
        "w8a8": _model_layers(["w8a8"], "humming cutlass"),
        "w4a8": _model_layers(["w4a8"], "humming cutlass"),
        "fp8-a16": _model_layers(["fp8-a16"], "humming marlin"),
        "plain": _model_layers(["plain"], "cublas") + _output_heads(),
        "gguf": _gguf(),
        "mma": _model_layers(["int4"], "marlin", MMA_MS),
        "mma-fp4": _model_layers(FP4_OPS, "marlin"),
        "mma-fp8": _model_layers(["fp8-a16"], "marlin"),
        "mma-moe": [
            _expert_block("int4-moe", name, m, routing, "marlin")
            for name, m, routing in product(SWIGLU_EXPERT_MODELS, SERVING_MS, ROUTINGS)
        ],
    }
    return suites | {"smoke": _smoke(suites)}


SUITES = {name: [replace(case, suite=name) for case in cases] for name, cases in _suites().items()}
# Those that are for the kernels of other cards than Hopper.
MMA_SUITES = ("mma", "mma-fp4", "mma-fp8", "mma-moe")
DEFAULT_SUITES = [name for name in SUITES if name not in ("smoke", "batch", "block", *MMA_SUITES)]
# Their means are also given for the held-out models alone.
PROMPT_SUITES = ("prompts", "prompts-block", "prompts-fp8", "mlp", "prompt-forms", "invariant")


def select(
    suites: Iterable[str],
    shapes: Collection[Shape] | None = None,
    ms: Collection[int] | None = None,
    dtypes: Collection[str] | None = None,
    models: Collection[str] | None = None,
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
            and (not models or case.model in models)
        ]
    if not cases:
        raise ValueError("no case of these suites passes the filters; see comparison/cases.py")
    return cases


def by_layer(cases: Iterable[Case]) -> list[Case]:
    """With those that share their weights together, whatever their suites."""
    groups: dict[object, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.weights, []).append(case)
    return [case for group in groups.values() for case in group]
