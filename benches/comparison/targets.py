"""The speed targets, for an H100 or an H200. A ratio is the peer's time over ours."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from .case import GGUF_OPS, Case
from .cases import MMA_SUITES, PROMPT_SUITES, SUITES
from .forms import INT4_FORMS
from .measures import (
    Measure,
    against,
    against_bitnet,
    against_own_integers,
    against_strongest,
    error_ratio,
    megabytes,
    note,
    over_best_form,
    over_dense_bytes,
    over_larger_m,
    over_one_token,
    over_peers_router,
    share_of_read_rate,
    teraflops,
)
from .models import EXPERT_MODELS, HELD_OUT, LLAMA
from .results import LOWBIT, Results, rivals


@dataclass(frozen=True)
class Target:
    suite: str
    what: str
    measure: Measure
    # "each" or "mean", for the geometric mean, and then ">=" or "<=".
    rule: str
    bound: float
    where: Callable[[Case], bool] = lambda case: True
    # The only card that it is for, as the device's name has it.
    card: str = ""

    def judge(self, results: Results) -> dict[str, Any]:
        cases = list(filter(self.where, SUITES[self.suite]))
        values = {
            case: value for case in cases if (value := self.measure(results, case)) is not None
        }
        verdict = {
            "suite": self.suite,
            "target": f"{self.what}, {self.rule} {self.bound:g}",
            "measured": len(values),
            "cases": len(cases),
        }
        if not values:
            return verdict | {"verdict": "not measured"}
        sign = -1 if self.rule.endswith("<=") else 1
        worst = min(values, key=lambda case: sign * values[case])
        by_mean = self.rule.startswith("mean")
        value = geometric_mean(values.values()) if by_mean else values[worst]
        held_out = [each for case, each in values.items() if case.model in HELD_OUT]
        if by_mean and held_out and self.suite in PROMPT_SUITES:
            verdict["held_out"] = geometric_mean(held_out)
        complete = len(values) == len(cases)
        if self.measure is against_strongest:
            verdict["strongest"] = dict(Counter(map(results.strongest, values)).most_common())
            # A peer that did not run might have been the fastest.
            complete &= all(results.time(case, name) for case in cases for name in rivals(case))
        if sign * value < sign * self.bound:
            verdict["verdict"] = "MISSED"
        else:
            verdict["verdict"] = "met" if complete else "incomplete"
        misses = sum(sign * each < sign * self.bound for each in values.values())
        return (
            verdict
            | {"value": value}
            | ({} if by_mean else {"worst": worst.label, "misses": misses})
        )


def _targets() -> list[Target]:
    read, cublaslt, fused = against("read"), against("cublaslt"), against("cublaslt+pass")
    best_int4, bitnet = against("humming", "torch-int4"), against_bitnet(LOWBIT)

    def large_decode(case: Case) -> bool:
        return megabytes(case) >= 58 and case.m <= 4

    def bitnet_call(case: Case) -> bool:
        return case.m == 1 and case.dtype == "int8"

    def long_read(case: Case) -> bool:
        return bitnet_call(case) and megabytes(case) >= 35

    def only(**fields: object) -> Callable[[Case], bool]:
        return lambda case: all(getattr(case, name) == value for name, value in fields.items())

    def few(case: Case) -> bool:
        return case.m <= 128

    def many(case: Case) -> bool:
        return not few(case)

    int8_prompt, bf16_prompt = only(m=2048, dtype="int8"), only(m=2048, dtype="bf16")
    llama, strongest = only(model=LLAMA, m=1), ("the fastest peer", against_strongest)
    eight_bit_blocks = [(*strongest, "mean >=", 1.15), (*strongest, "each >=", 1)]
    share = f"{LLAMA}'s four layers at M=1, over the read rate"
    per_byte = "time for each byte over the best form's"

    def act_order(case: Case) -> bool:
        return INT4_FORMS[case.form].act_order

    def in_order(case: Case) -> bool:
        return case.form != "g128" and not act_order(case)

    def one_token_of_many_experts(case: Case) -> bool:
        return case.m == 1 and EXPERT_MODELS[case.model].experts >= 128

    def phase_means(
        what: str,
        measure: Measure,
        decode: float,
        prompt: float,
        where: Callable[[Case], bool] = lambda case: True,
    ) -> list[tuple[Any, ...]]:
        return [
            (f"M to 16, {what}", measure, "mean >=", decode, lambda c: where(c) and c.m <= 16),
            (f"M above 16, {what}", measure, "mean >=", prompt, lambda c: where(c) and c.m > 16),
        ]

    def by_phase(decode: float, prompt: float) -> list[tuple[Any, ...]]:
        return [*phase_means(*strongest, decode, prompt), (*strongest, "each >=", 0.93)]

    def mean_and_each(
        what: str,
        measure: Measure,
        mean: float,
        least: float,
        where: Callable[[Case], bool] = lambda case: True,
    ) -> list[tuple[Any, ...]]:
        return [(what, measure, "mean >=", mean, where), (what, measure, "each >=", least, where)]

    table: dict[str, list[tuple[Any, ...]]] = {
        "decode": [
            (f"{LLAMA} at M=1, the fastest peer", against_strongest, "each >=", 1.35, llama),
            (*strongest, "mean >=", 1.3),
            (*strongest, "each >=", 1.15),
            (share, share_of_read_rate, "each >=", 0.83, llama, "H100"),
            (share, share_of_read_rate, "each >=", 0.7, llama, "H200"),
        ],
        "decode-fp8": eight_bit_blocks,
        "decode-int8": eight_bit_blocks,
        "moe": [
            (
                "M=1 with 128 experts or more, the fastest peer",
                against_strongest,
                "each >=",
                1.5,
                one_token_of_many_experts,
            ),
            (*strongest, "mean >=", 1.25),
            (*strongest, "each >=", 0.97),
        ],
        "prompts": mean_and_each(*strongest, 1.12, 0.98),
        "prompts-block": [
            row
            for dtype in ("e4m3", "bf16")
            for row in mean_and_each(
                f"{dtype} x, the fastest peer", against_strongest, 1.05, 0.97, only(dtype=dtype)
            )
        ],
        "prompts-fp8": mean_and_each(*strongest, 1.08, 0.97),
        "mlp": mean_and_each("DeepGEMM and vLLM's passes", against("deepgemm"), 1.15, 1.05),
        "prompt-forms": [
            (f"{what}: time over the base's", against(name), rule, bound)
            for what, name, bound in [
                ("f16 scales and zero points", "f16-zeros", 1.08),
                ("act-order and f16 scales", "act-order", 1.15),
            ]
            for rule in ("mean <=", "each <=")
        ],
        "invariant": [("time over the usual mode's", against("invariant"), "mean <=", 1.15)],
        "gpt-oss": by_phase(1.3, 1.05),
        "fp4": by_phase(1.2, 1),
        **dict.fromkeys(["w8a8", "w4a8", "fp8-a16"], by_phase(1.05, 1)),
        "plain": by_phase(1.05, 0.95),
        "gguf": phase_means(
            "int4 or int8 for each byte",
            against_own_integers,
            0.9,
            0.85,
            lambda case: case.op in GGUF_OPS,
        ),
        "mma": [
            *mean_and_each("M to 16, Marlin", against("marlin"), 1.15, 1, lambda c: c.m <= 16),
            *mean_and_each("M above 16, Marlin", against("marlin"), 1, 0.9, lambda c: c.m > 16),
        ],
        **dict.fromkeys(MMA_SUITES[1:], mean_and_each("Marlin", against("marlin"), 1, 0.85)),
        "router": [("added time over cuBLAS and vLLM's top-k", over_peers_router, "each <=", 1)],
        "layers": [(*strongest, "each >=", 1)],
        "forms": [
            (
                f"small groups, f16 scales, zeros: {per_byte}",
                over_best_form,
                "each <=",
                1.05,
                in_order,
            ),
            (f"act-order: {per_byte}", over_best_form, "each <=", 1.12, act_order),
        ],
        "int4": [
            ("the faster of Humming and PyTorch", best_int4, "each >=", 1),
            ("the faster of Humming and PyTorch", best_int4, "mean >=", 1.15),
            ("read limit, from 58 MB", read, "each >=", 0.85, large_decode),
            ("memory over weights and scales", note("memory_ratio"), "each <=", 1.05),
            ("host microseconds", note("host_microseconds"), "each <=", 5),
        ],
        "int8": [("read limit, from 58 MB", read, "each >=", 0.85, large_decode)],
        "batch": [
            ("Humming", against("humming"), "each >=", 0.93),
            ("Humming", against("humming"), "mean >=", 1.05),
        ],
        "sweep": [("time over a larger M's", over_larger_m, "each <=", 1.05)],
        "ternary": [
            ("BitNet's stated times", bitnet, "each >=", 1.5, bitnet_call),
            ("BitNet's stated times", bitnet, "mean >=", 2.2, bitnet_call),
            ("read limit, from 35 MB", read, "each >=", 0.8, long_read),
            ("time at M=8 over M=1", over_one_token, "each <=", 1.3, only(m=8)),
            ("cuBLAS bf16, int8 x", against("cublas"), "each >=", 1.3, int8_prompt),
            ("cuBLAS bf16, bf16 x", against("cublas"), "each >=", 1.3, bf16_prompt),
            ("drop-in, BitNet's times", against_bitnet("drop-in"), "each >=", 1, bitnet_call),
        ],
        "fp8": [
            (f"{mode}, {what}", measure, rule, bound, only(mode=mode))
            for mode in ("fast", "promoted")
            for what, measure, rule, bound in [
                ("cuBLASLt", cublaslt, "each >=", 0.93),
                ("cuBLASLt", cublaslt, "mean >=", 1),
                ("error over cuBLASLt's", error_ratio, "each <=", 1.05),
            ]
        ],
        "swiglu": [
            ("cuBLASLt and a pass, M to 128", fused, "each >=", 1.05, few),
            ("cuBLASLt and a pass, M=1024", fused, "each >=", 1.1, only(m=1024)),
            ("cuBLASLt and a pass, M=4096", fused, "each >=", 1.15, only(m=4096)),
        ],
        "block": [("TFLOP/s", teraflops, "each >=", 1300, only(m=4096))],
        "sparse": [
            ("dense cuBLASLt, large M", cublaslt, "each >=", 1.25, many),
            ("dense cuBLASLt, large M", cublaslt, "mean >=", 1.4, many),
            ("cuSPARSELt", against("cusparselt"), "each >=", 1, many),
            ("dense cuBLASLt, M to 64", cublaslt, "each >=", 1.45, few),
            ("bytes over dense FP8's", over_dense_bytes, "each <=", 0.64),
        ],
        "experts": [("cuBLASLt for each", cublaslt, "each >=", 1.3, only(op="sparse-experts"))],
    }
    return [Target(suite, *row) for suite, rows in table.items() for row in rows]


TARGETS = _targets()


def verdicts(results: Results) -> list[dict[str, Any]]:
    """Of the suites that ran, and the card that they ran on."""
    ran, device = {case.suite for case in results.rows}, results.machine.get("device", "")
    return [each.judge(results) for each in TARGETS if each.suite in ran and each.card in device]
