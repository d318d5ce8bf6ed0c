"""What a target or a table reads from the results of one case."""

from collections.abc import Callable
from dataclasses import replace

from .case import GGUF_OPS, GGUF_YARDSTICKS, Case
from .cases import BITNET, SUITES
from .forms import INT4_FORMS
from .results import LOWBIT, Results

Measure = Callable[[Results, Case], float | None]

WEIGHT_BITS = {"int4": 4, "int8": 8, "ternary": 2}


def _over(above: float | None, below: float | None) -> float | None:
    return None if above is None or not below else above / below


def against(*peers: str) -> Measure:
    """The ratio to the fastest of the peers, all of which must have run."""

    def measure(results: Results, case: Case) -> float | None:
        times = [time for peer in peers if (time := results.time(case, peer))]
        return _over(min(times), results.time(case)) if len(times) == len(peers) else None

    return measure


def against_strongest(results: Results, case: Case) -> float | None:
    peer = results.strongest(case)
    return against(peer)(results, case) if peer else None


def bytes_per_microsecond(results: Results, case: Case, name: str = LOWBIT) -> float | None:
    return _over(results.cell(case, name).notes.get("weight_bytes"), results.time(case, name))


def share_of_read_rate(results: Results, case: Case) -> float | None:
    return _over(
        *(bytes_per_microsecond(results, case, name) for name in ("four-layers", "read-rate"))
    )


def over_best_form(results: Results, case: Case) -> float | None:
    """The time for each stored byte, over the least of any form of that layer at that M."""
    rates = [bytes_per_microsecond(results, replace(case, form=form)) for form in INT4_FORMS]
    return _over(max(filter(None, rates), default=None), bytes_per_microsecond(results, case))


def against_own_integers(results: Results, case: Case) -> float | None:
    """The least time for each stored byte of a GGUF type's yardsticks, over its own."""
    op = GGUF_OPS[case.op]
    others = [replace(case, op=op, form=form) for form in GGUF_YARDSTICKS[op]]
    rates = [rate for other in others if (rate := bytes_per_microsecond(results, other))]
    best = max(rates) if len(rates) == len(others) else None
    return _over(bytes_per_microsecond(results, case), best)


def router_microseconds(results: Results, case: Case) -> float | None:
    """What lowbit's router adds to the same block with the same choices given."""
    whole, routed = results.time(case), results.time(case, "routed")
    return whole - routed if whole and routed else None


def over_peers_router(results: Results, case: Case) -> float | None:
    return _over(router_microseconds(results, case), results.time(case, "cublas+topk"))


def against_bitnet(name: str) -> Measure:
    return lambda results, case: _over(BITNET[case.n, case.k][1], results.time(case, name))


def note(name: str) -> Measure:
    return lambda results, case: results.cell(case).notes.get(name)


def teraflops(results: Results, case: Case) -> float | None:
    return _over(case.flops / 1e6, results.time(case))


def error_ratio(results: Results, case: Case) -> float | None:
    return _over(results.cell(case).error, results.cell(case, "cublaslt").error)


def over_one_token(results: Results, case: Case) -> float | None:
    single = [other for other in SUITES[case.suite] if other.label == replace(case, m=1).label]
    return _over(results.time(case), results.time(single[0]))


def over_larger_m(results: Results, case: Case) -> float | None:
    """The time over the least time of any M that is as large or larger."""
    larger = [
        time
        for other in SUITES[case.suite]
        if (other.n, other.k) == (case.n, case.k) and other.m >= case.m
        if (time := results.time(other))
    ]
    return _over(results.time(case), min(larger, default=None))


def over_dense_bytes(results: Results, case: Case) -> float | None:
    return _over(results.cell(case).notes.get("device_bytes"), case.n * case.k)


def megabytes(case: Case) -> float:
    return case.n * case.k * WEIGHT_BITS[case.op] / 8e6
