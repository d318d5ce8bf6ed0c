"""One measurement, and the families of operations that it may name."""

from dataclasses import dataclass, field

from .models import EXPERT_MODELS

FP4_OPS = ("mxfp4", "nvfp4")
# The operation that has the same weights, and the type of x that the tensor cores take.
MIXED_OPS = {
    "w8a8": ("int8", "int8"),
    "w4a8": ("int4", "e4m3"),
    "fp8-a16": ("fp8-channel", "bf16"),
}
# Each GGUF type, and lowbit's own operation that it is set against.
GGUF_OPS = {"q4_0": "int4", "q4_k": "int4", "q5_k": "int4", "q6_k": "int8", "q8_0": "int8"}
# The forms of those that are timed. int4's have the fewest scales, and as many as Q4_0.
GGUF_YARDSTICKS = {"int4": ["g128", "g32"], "int8": [""]}

# A decode block's operation: that of its layers, and the type of x that a peer's products take.
BLOCK_OPS = {
    "int4-decode": ("int4", "bf16"),
    "int8-decode": ("int8", "bf16"),
    "fp8-decode": ("fp8-channel", "e4m3"),
}
# A whole expert block's operations: int4 in groups of 128, FP8 with block scales, and gpt-oss's
# MXFP4 with biases.
SWIGLU_MOE_OPS = ("int4-moe", "fp8-moe")
MOE_OPS = (*SWIGLU_MOE_OPS, "mxfp4-moe")
# An MLP in FP8 with block scales.
MLP_OP = "block-mlp"
ROUTINGS = ("even", "skewed")
# The routing of a case in which the block's own router chooses.
ROUTER = "router"


@dataclass(frozen=True)
class Case:
    suite: str
    # A key of `runner.PROBLEMS`.
    op: str
    m: int
    n: int
    k: int
    # The type of x. A 16-bit x of a ternary or block-scaled layer is quantised inside the timing.
    dtype: str
    # With the yardsticks. A case is the same case in a file that has other peers.
    peers: tuple[str, ...] = field(default=(), compare=False)
    # "fast" or "promoted" accumulation for FP8.
    mode: str = ""
    # How tokens spread over experts: "even"; "skewed", with 80% on one, or in a whole block with
    # each one's chance in inverse proportion to its rank; or `ROUTER`.
    routing: str = ""
    # Whether an ordinary small kernel follows each launch, on every side, inside the timing.
    interleaved: bool = False
    # One of `models.NAMES`: whose layer or block this is. A decode block's N and K are its width,
    # and an MLP's or an expert block's are those of a gate.
    model: str = ""
    # A key of `forms.INT4_FORMS`.
    form: str = ""

    @property
    def label(self) -> str:
        size = self.model if self.op in (*BLOCK_OPS, *MOE_OPS) else f"{self.n}x{self.k}"
        words = [self.op, size, f"M={self.m}", self.dtype, self.mode, self.routing, self.form]
        return " ".join(filter(None, [*words, "interleaved" * self.interleaved]))

    @property
    def weights(self) -> tuple[object, ...]:
        """Cases that agree in this share their weights."""
        return self.op, self.n, self.k, self.model, self.form

    @property
    def flops(self) -> int:
        if self.op in MOE_OPS:
            return 2 * self.m * EXPERT_MODELS[self.model].top_k * 3 * self.n * self.k
        return 2 * self.m * self.n * self.k * {"swiglu": 2, MLP_OP: 3}.get(self.op, 1)
