"""The tables."""

from statistics import geometric_mean

from .case import BLOCK_OPS, GGUF_OPS, Case
from .cases import PROMPT_SUITES
from .measures import (
    against,
    against_own_integers,
    against_strongest,
    bytes_per_microsecond,
    over_best_form,
    router_microseconds,
    share_of_read_rate,
    teraflops,
)
from .models import HELD_OUT
from .results import LOWBIT, Results, rivals
from .targets import verdicts

# Parts of a block, or yardsticks of another size, which have no ratio to it.
UNCOMPARED = (LOWBIT, "attention", "four-layers", "read-rate", "routed", "cublas+topk")


def row_text(results: Results, case: Case) -> str:
    """Microseconds for each contender, and each one's time over lowbit's."""
    words = [f"{case.suite:<7} {case.label:<40}"]
    for name, cell in results.rows[case].items():
        if cell.microseconds is None:
            words.append(f"{name} FAILED ({cell.failure})")
            continue
        ratio = against(name)(results, case) if name not in UNCOMPARED else None
        words.append(f"{name} {cell.microseconds:7.2f}" + (f" {ratio:4.2f}x" if ratio else ""))
    if len(rivals(case)) > 1 and (peer := results.strongest(case)):
        words.append(f"strongest: {peer}")
    if (added := router_microseconds(results, case)) is not None:
        words.append(f"the router adds {added:.2f}")
    if case.m >= 512 and (rate := teraflops(results, case)):
        words.append(f"{rate:.0f} TFLOP/s")
    return " | ".join(words)


def _number(value: float | None, style: str) -> str:
    return f"{format(value, style) if value else '-':>8}"


def _blocks(results: Results) -> list[str]:
    lines = []
    for case in (case for case in results.rows if case.op in BLOCK_OPS):
        peer, rate = results.strongest(case), bytes_per_microsecond(results, case, "read-rate")
        line = f"{case.op:<12}{case.model:<13}{case.m:>3}{_number(results.time(case), '.1f')}"
        line += f"{peer or '-':>12}{_number(results.time(case, peer) if peer else None, '.1f')}"
        line += _number(against_strongest(results, case), ".2f")
        line += "".join(_number(results.time(case, each), ".1f") for each in UNCOMPARED[1:3])
        if rate and (share := share_of_read_rate(results, case)):
            line += f"  {share:.0%} of {rate / 1e6:.2f} TB/s"
        lines.append(line)
    head = f"{'Block':<25}{'M':>3}{'lowbit':>8}{'Strongest':>12}{'time':>8}{'Ratio':>8}"
    return ["", f"{head}{'Attn':>8}{'Layers':>8}", *lines] if lines else []


def _forms(results: Results) -> list[str]:
    table: dict[str, dict[str, float | None]] = {}
    for case in (case for case in results.rows if case.form and case.suite != "gguf"):
        column = f"{case.n}x{case.k} M={case.m}"
        table.setdefault(case.form, {})[column] = over_best_form(results, case)
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    lines = [
        f"{form:<20}" + "".join(_number(row.get(column), ".2f") for column in columns)
        for form, row in table.items()
    ]
    head = f"Time for each byte over the best form's: {', '.join(columns)}"
    return ["", head, *lines] if lines else []


def _groups(case: Case) -> list[str]:
    """The lines of means that it counts in."""
    words = [case.suite, case.op, case.mode, case.dtype * (case.op == "block")]
    group = " ".join(dict.fromkeys(filter(None, words)))
    held_out = case.suite in PROMPT_SUITES and case.model in HELD_OUT
    return [group] + [f"{group}, held out"] * held_out


def _means(results: Results) -> list[str]:
    ratios: dict[str, dict[str, list[float]]] = {}
    for case in results.rows:
        measures = {peer: against(peer) for peer in case.peers if peer not in UNCOMPARED}
        if len(rivals(case)) > 1:
            measures = {"the fastest": against_strongest} | measures
        if case.op in GGUF_OPS:
            phase = "to 16" if case.m <= 16 else "above 16"
            measures = {f"{GGUF_OPS[case.op]} for each byte, M {phase}": against_own_integers}
        for peer, measure in measures.items():
            if ratio := measure(results, case):
                for group in _groups(case):
                    ratios.setdefault(group, {}).setdefault(peer, []).append(ratio)
    return [
        f"{group:<36}"
        + " | ".join(
            f"{peer} {geometric_mean(each):.2f}x ({min(each):.2f} to {max(each):.2f})"
            for peer, each in peers.items()
        )
        for group, peers in sorted(ratios.items())
    ]


def summary(results: Results) -> str:
    lines = ["", ", ".join(f"{name}: {value}" for name, value in results.machine.items())]
    lines += _blocks(results) + _forms(results)
    lines += ["", "Geometric means of each peer's time over lowbit's", *_means(results)]
    lines += ["", "Targets, for an H100 or an H200"]
    for each in verdicts(results):
        line = f"{each['verdict']:<12} {each['suite']}: {each['target']}"
        if "value" in each:
            line += f": {each['value']:.3f}"
        if "held_out" in each:
            line += f"; held out: {each['held_out']:.3f}"
        if each.get("misses"):
            line += f" at {each['worst']}; {each['misses']} miss"
        if peers := each.get("strongest"):
            line += "; strongest: " + ", ".join(f"{name} in {n}" for name, n in peers.items())
        lines.append(f"{line} [{each['measured']} of {each['cases']} cases]")

    failures: dict[tuple[str, str], list[str]] = {}
    for case, cells in results.rows.items():
        for name, cell in cells.items():
            if cell.failure:
                failures.setdefault((case.suite, name), []).append(f"{case.label}: {cell.failure}")
    lines += [
        f"FAILED {name} in {len(texts)} of {suite}'s cases, first {texts[0]}"
        for (suite, name), texts in failures.items()
    ]
    lines += [f"FAULT {who}: {why}" for who, why in results.faults.items()]
    return "\n".join(lines)
