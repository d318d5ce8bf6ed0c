"""What loading a model replaced and what it left."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    """A layer, a block or a tensor. `outcome` is its format, or why it was left."""

    name: str
    replaced: bool
    outcome: str
    stored_bytes: int


@dataclass
class Report:
    """Bytes are those of the checkpoint's files. Each decoder layer has two halves."""

    entries: list[Entry] = field(default_factory=list)
    halves: int = 0
    fused_halves: int = 0

    @property
    def replaced_bytes(self) -> int:
        return sum(entry.stored_bytes for entry in self.entries if entry.replaced)

    @property
    def left_bytes(self) -> int:
        return sum(entry.stored_bytes for entry in self.entries if not entry.replaced)

    def __str__(self) -> str:
        total = self.replaced_bytes + self.left_bytes
        rows: dict[tuple[bool, str], list[int]] = defaultdict(list)
        for entry in self.entries:
            rows[entry.replaced, entry.outcome].append(entry.stored_bytes)
        lines = [f"lowbit runs {self.replaced_bytes / total:.1%} of {total / 1e6:,.1f} MB"]
        if self.halves:
            lines[0] += f", with {self.fused_halves} of {self.halves} attentions and MLPs fused"
        in_order = sorted(rows.items(), key=lambda row: (not row[0][0], -sum(row[1])))
        for (replaced, outcome), sizes in in_order:
            verb = "replaced" if replaced else "left"
            lines.append(f"  {verb:8} {sum(sizes) / 1e6:11,.1f} MB {len(sizes):6}  {outcome}")
        return "\n".join(lines)
