"""Measurements, and their JSON file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .case import Case

LOWBIT = "lowbit"
# The contenders that are lowbit's own code. The last are the same layer in another form or mode.
OURS: tuple[str, ...] = (LOWBIT, "drop-in", "read", "read-rate", "four-layers", "routed")
OURS += ("f16-zeros", "act-order", "invariant")


def rivals(case: Case) -> list[str]:
    """The other libraries that the case is judged against."""
    return [name for name in case.peers if name not in (*OURS, "attention")]


@dataclass
class Cell:
    """One contender in one case. It has a time only if its result was right."""

    microseconds: float | None = None
    # The samples' range over their median.
    spread: float | None = None
    # The Frobenius norm of the difference from the reference, over the reference's.
    error: float | None = None
    failure: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Results:
    machine: dict[str, Any] = field(default_factory=dict)
    rows: dict[Case, dict[str, Cell]] = field(default_factory=dict)
    # "suite/contender" for each that faulted or hung the GPU, with the reason.
    faults: dict[str, str] = field(default_factory=dict)

    def cell(self, case: Case, name: str = LOWBIT) -> Cell:
        return self.rows.get(case, {}).get(name, Cell())

    def time(self, case: Case, name: str = LOWBIT) -> float | None:
        return self.cell(case, name).microseconds

    def strongest(self, case: Case) -> str | None:
        """The fastest of the rivals that ran."""
        times = {name: time for name in rivals(case) if (time := self.time(case, name))}
        return min(times, key=times.__getitem__, default=None)

    def lowbit_failed(self) -> bool:
        faulted = any(key.rpartition("/")[2] in OURS for key in self.faults)
        return faulted or any(self.cell(case, name).failure for case in self.rows for name in OURS)

    def save(self, path: Path, targets: list[dict[str, Any]] | None = None) -> None:
        rows = [
            {**vars(case), "cells": {name: vars(cell) for name, cell in cells.items()}}
            for case, cells in self.rows.items()
        ]
        whole = {"machine": self.machine, "faults": self.faults, "targets": targets, "rows": rows}
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(whole) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            whole = json.loads(path.read_text())
            results = cls(machine=whole["machine"], faults=whole["faults"])
            for row in whole["rows"]:
                cells = {name: Cell(**cell) for name, cell in row.pop("cells").items()}
                results.rows[Case(**row | {"peers": tuple(row["peers"])})] = cells
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a file that compare.py wrote: {error!r}") from error
        return results
