"""One rank of `test_parallel.py`: loads each case's model, and saves its logits or its error."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from samples import TOKENS, load, logits

import lowbit


def run(folder, options, device):
    model = load(folder, device=device, **options)
    with torch.no_grad():
        tokens = model.generate(TOKENS.to(device), max_new_tokens=2).cpu()
    held = sum(each.nbytes for each in model.state_dict().values() if each.dtype == torch.uint8)
    result = {"logits": logits(model), "tokens": tokens, "bytes": held}
    # One rank's hook makes it take the unfused way alone.
    if dist.get_rank() == 0:
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    result["hooked"] = logits(model)
    try:
        model.save_pretrained(work / "part")
    except lowbit.LowbitError as error:
        result["saving"] = str(error)
    return result


work, backend, rank, ranks = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group(backend, (work / "meeting").as_uri(), rank=rank, world_size=ranks)
results = {}
for name, (folder, options) in json.loads((work / "cases.json").read_text()).items():
    try:
        results[name] = run(
            folder.replace("RANK", str(rank)), options, "cuda" if backend == "nccl" else "cpu"
        )
    except lowbit.LowbitError as error:
        results[name] = str(error)
torch.save(results, work / f"{rank}.pt")
dist.destroy_process_group()
