"""Times whole transformers models on lowbit: decoding, an eager call, and loading.

The models have real sizes and random weights. `benches/README.md` describes the cases.
"""

import argparse
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from random_models import CONFIGS, bf16_model, int4_folder, torch_int4_model

PROMPT_TOKENS, REPEATS = 32, 5
# Few enough that the driver's queue never fills, which would make the host wait for the GPU.
QUEUED_CALLS = 200

Result = dict[str, Any]


def median_seconds(work: Callable[[], object], device: str, wait_for_it: bool = True) -> float:
    def wait() -> None:
        if device == "cuda":
            torch.cuda.synchronize()

    times = []
    for _ in range(REPEATS):
        wait()
        started = time.perf_counter()
        work()
        if wait_for_it:
            wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def decode(model: Any, options: argparse.Namespace) -> Result:
    """Greedy steps of one sequence, as one compiled graph and then through `generate`."""
    device, steps = options.device, options.tokens
    prompt = torch.randint(3, model.config.vocab_size, (1, PROMPT_TOKENS), device=device)
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT_TOKENS + steps + 1)
    compiling = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"}

    def step(tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, cache=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    compiled = torch.compile(step, fullgraph=True, **compiling)

    def run(count: int) -> None:
        cache.reset()
        token = step(prompt)
        for _ in range(count):
            # A graph's next replay overwrites its output.
            token = compiled(token).clone()

    run(steps)
    seconds = median_seconds(lambda: run(steps), device) - median_seconds(lambda: run(0), device)
    result: Result = {"tokens_a_second": steps / seconds}
    result["graphs_skipped"] = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    if hasattr(model, "lowbit_report"):
        cache.reset()
        token = step(prompt)
        result["lowbit_share"] = lowbit_seconds(lambda: step(token), device) * steps / seconds
    if options.generate:
        result["generate_tokens_a_second"] = generate(model, prompt, steps, device)
    return result


def generate(model: Any, prompt: torch.Tensor, steps: int, device: str) -> float:
    def run(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        room = {"cache_implementation": "static", "max_cache_len": PROMPT_TOKENS + steps + 1}
        model.generate(prompt, do_sample=False, pad_token_id=0, **lengths, **room)

    run(steps + 1)
    whole = median_seconds(lambda: run(steps + 1), device)
    return steps / (whole - median_seconds(lambda: run(1), device))


class Calls(TorchDispatchMode):
    """Collects lowbit's calls, with their operands."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, values: Any, options: Any = None
    ) -> Any:
        if operator.namespace == "lowbit":
            self.calls.append((operator, values))
        return operator(*values, **options or {})


def lowbit_seconds(step: Callable[[], object], device: str) -> float:
    """One step's calls of lowbit, back to back with nothing between them."""
    with Calls() as seen:
        step()

    def replay() -> None:
        for operator, values in seen.calls:
            operator(*values)

    if device != "cuda":
        return median_seconds(replay, device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replay()
    return median_seconds(lambda: [graph.replay() for _ in range(20)], device) / 20


def host_time(config: Any, device: str) -> Result:
    """On the CPU it includes the product itself."""
    width = config.hidden_size
    plain = torch.nn.Linear(width, width, bias=False, device=device, dtype=torch.bfloat16)
    x = torch.randn(1, 1, width, device=device, dtype=torch.bfloat16)

    def microseconds(layer: torch.nn.Module) -> float:
        def calls() -> None:
            for _ in range(QUEUED_CALLS):
                layer(x)

        calls()
        return 1e6 * median_seconds(calls, device, wait_for_it=False) / QUEUED_CALLS

    ours, theirs = microseconds(lowbit.Linear.from_linear(plain, "int4")), microseconds(plain)
    return {"lowbit_us": ours, "nn_linear_us": theirs, "ratio": ours / theirs}


def load_here(folder: Path, device: str) -> Result:
    """It counts importing transformers' model code, but not PyTorch's start-up."""
    torch.zeros(1, device=device)
    started = time.perf_counter()
    model = lowbit.from_pretrained(folder, device=device, verbose=False)
    loaded = time.perf_counter()
    model(torch.ones(1, 1, dtype=torch.long, device=device)).logits.cpu()
    return {
        "seconds": loaded - started,
        "first_token_seconds": time.perf_counter() - loaded,
        "file_gb": sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9,
        # It counts the files' mapped pages too.
        "peak_host_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def load() -> Result:
    """In a new process, and twice, so that the second finds the page and driver caches warm."""
    command = [sys.executable, __file__, *sys.argv[1:], "--in-this-process"]
    outputs = [subprocess.check_output(command) for _ in range(2)]
    return json.loads(outputs[-1])


def measure(options: argparse.Namespace) -> Result:
    config, device = CONFIGS[options.model](), options.device
    if options.case == "host-time":
        return host_time(config, device)
    if options.case in ("bf16", "torch-int4"):
        make = bf16_model if options.case == "bf16" else torch_int4_model
        return decode(make(config, device), options)
    folder = int4_folder(config, options.folder / options.model, device)
    if options.case == "load":
        return load_here(folder, device) if options.in_this_process else load()
    head = {"quantize": options.head, "skip": ()} if options.head else {}
    return decode(lowbit.from_pretrained(folder, device=device, **head), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["lowbit", "bf16", "torch-int4", "host-time", "load"])
    parser.add_argument("--model", choices=CONFIGS, default="llama-3.1-8b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--folder", type=Path, default=Path("target/models"), help="for checkpoints"
    )
    parser.add_argument("--tokens", type=int, default=128, help="decoding steps in each timing")
    parser.add_argument("--head", choices=["int8", "int4"], help="lowbit quantises the head too")
    parser.add_argument("--generate", action="store_true", help="time `generate` too")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; for a dry run give --device cpu --model tiny")
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        result = measure(options)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    print(json.dumps({"case": options.case, "model": options.model, "device": card} | result))


if __name__ == "__main__":
    main()
