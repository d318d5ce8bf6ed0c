"""GGUF's types. They go through a file, since lowbit takes K-quants in no other way."""

import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from lowbit import Checkpoint, Weights

from .case import Case
from .layer import Layer
from .matrices import random_scales

VERSION, ALIGNMENT = 3, 32
LAYER = "output"


@dataclass(frozen=True)
class BlockType:
    id: int
    columns: int
    nbytes: int
    # The offset of each f16 field, and its usual size. Any value of the other bytes is valid.
    scales: dict[int, float]


# Where there are two fields, the second is the first times the middle code, so the mean is zero.
TYPES = {
    "q4_0": BlockType(2, 32, 18, {0: 4e-3}),
    "q8_0": BlockType(8, 32, 34, {0: 3e-4}),
    "q4_k": BlockType(12, 256, 144, {0: 1e-4, 2: 7.5e-4}),
    "q5_k": BlockType(13, 256, 176, {0: 6e-5, 2: 9.3e-4}),
    "q6_k": BlockType(14, 256, 210, {208: 2e-5}),
}


def random_blocks(kind: BlockType, count: int, device: torch.device) -> torch.Tensor:
    blocks = torch.randint(256, (count, kind.nbytes), dtype=torch.uint8, device=device)
    for offset, size in kind.scales.items():
        scales = random_scales(size, (count, 1), device, f16=True)
        blocks[:, offset : offset + 2] = scales.half().view(torch.uint8)
    return blocks


def loaded(kind: BlockType, blocks: torch.Tensor, n: int, k: int) -> Weights:
    """From a file with one tensor and no keys. The mapping outlives the file's name."""
    name = f"{LAYER}.weight".encode()
    header = struct.pack("<4sIQQ", b"GGUF", VERSION, 1, 0)
    header += struct.pack(f"<Q{len(name)}sIQQIQ", len(name), name, 2, k, n, kind.id, 0)
    header += bytes(-len(header) % ALIGNMENT)
    contents = bytearray(len(header) + blocks.nbytes)
    contents[: len(header)] = header
    torch.frombuffer(contents, dtype=torch.uint8, offset=len(header)).copy_(blocks.flatten())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "layer.gguf"
        path.write_bytes(contents)
        return Checkpoint(path).linear(LAYER)


@dataclass
class GgufMatrix:
    weights: Weights
    # In the file.
    nbytes: int
    device: torch.device

    @classmethod
    def random(cls, op: str, n: int, k: int, device: torch.device) -> "GgufMatrix":
        kind = TYPES[op]
        blocks = random_blocks(kind, n * k // kind.columns, device)
        return cls(loaded(kind, blocks, n, k), blocks.nbytes, device)

    def logical(self) -> torch.Tensor:
        return self.weights.dequantize().to(self.device)

    def for_lowbit(self) -> Weights:
        return self.weights


class Gguf(Layer[GgufMatrix]):
    def random_matrix(self, case: Case) -> GgufMatrix:
        return GgufMatrix.random(case.op, self.n, self.k, self.device)
