"""The models whose layers and blocks are timed."""

from dataclasses import dataclass

HEAD = 128
# Of gpt-oss's activation: the bound of gate and up, and the factor inside the sigmoid.
CLAMP_LIMIT, CLAMP_ALPHA = 7.0, 1.702


@dataclass(frozen=True)
class Model:
    hidden: int
    mlp: int
    query_heads: int
    key_heads: int
    # "silu", or "gelu" in its tanh form.
    activation: str = "silu"
    # Whether a norm multiplies by `1 + w`.
    one_plus: bool = False

    @property
    def query_width(self) -> int:
        return self.query_heads * HEAD

    @property
    def layers(self) -> list[tuple[int, int]]:
        """N and K of QKV, O, gate above up, and down."""
        return [
            (self.query_width + 2 * self.key_heads * HEAD, self.hidden),
            (self.hidden, self.query_width),
            (2 * self.mlp, self.hidden),
            (self.hidden, self.mlp),
        ]


LLAMA = "Llama-3.1-8B"
MODELS = {
    LLAMA: Model(4096, 14336, 32, 8),
    "Qwen3-4B": Model(2560, 9728, 32, 8),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4),
    "Gemma-3-27B": Model(5376, 21504, 32, 16, "gelu", one_plus=True),
    "Qwen3-32B": Model(5120, 25600, 64, 8),
}
# The dense models that the fit of lowbit's cost model never sees.
HELD_OUT = ("Qwen2.5-7B", "Qwen3-32B")
# The rows of each model's output head.
VOCABULARIES = {
    LLAMA: 128256,
    "Qwen3-4B": 151936,
    "Qwen2.5-7B": 152064,
    "Gemma-3-27B": 262208,
    "Qwen3-32B": 151936,
}


@dataclass(frozen=True)
class ExpertModel:
    experts: int
    top_k: int
    hidden: int
    # An expert's inner width.
    width: int
    # DeepSeek's groups of experts, with sigmoid scores, and how many are kept. 0 means a softmax.
    groups: int = 0
    kept_groups: int = 0
    # Multiplies the chosen experts' weights, which add up to 1.
    scale: float = 1.0
    # Whether the activation is gpt-oss's, in SwiGLU's place.
    clamped: bool = False

    @property
    def products(self) -> list[tuple[int, int]]:
        """N and K of gate above up, and of down."""
        return [(2 * self.width, self.hidden), (self.hidden, self.width)]


MIXTRAL, GPT_OSS = "Mixtral-8x7B", "gpt-oss-20b"
EXPERT_MODELS = {
    "Qwen3-30B-A3B": ExpertModel(128, 8, 2048, 768),
    # One of eight ranks, each with a slice of every expert's width.
    "DeepSeek-V3": ExpertModel(256, 8, 7168, 256, groups=8, kept_groups=4, scale=2.5),
    MIXTRAL: ExpertModel(8, 2, 4096, 14336),
    GPT_OSS: ExpertModel(32, 4, 2880, 2880, clamped=True),
}
SWIGLU_EXPERT_MODELS = [name for name, model in EXPERT_MODELS.items() if not model.clamped]
NAMES = [*MODELS, *EXPERT_MODELS]


def named(start: str) -> list[str]:
    """The models whose names start so, in any case."""
    names = [name for name in NAMES if name.lower().startswith(start.lower())]
    if not names:
        raise ValueError(f"no model's name starts with {start!r}; use {', '.join(NAMES)}")
    return names
