"""The dense models whose layers and blocks are timed."""

from dataclasses import dataclass

HEAD = 128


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


def named(start: str) -> list[str]:
    """The models whose names start so, in any case."""
    names = [name for name in MODELS if name.lower().startswith(start.lower())]
    if not names:
        raise ValueError(f"no model's name starts with {start!r}; use {', '.join(MODELS)}")
    return names
