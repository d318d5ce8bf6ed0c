"""Makes these folders with the released program: python make.py PATH/TO/lowbit

Each is a small random model that `lowbit quantize` wrote. `expected/` has what `lowbit run` gave
for each of its layers, and the tensors that were only copied.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SCHEMES = {
    "int4": ["int4"],
    "int8": ["int8"],
    "int8-g32": ["int8", "--group-size", "32"],
    "ternary": ["ternary"],
    "fp8": ["fp8"],
    "fp8-block": ["fp8", "--group-size", "128"],
    "sparse-fp8": ["sparse-fp8"],
}
# Whole groups and blocks, smaller groups, none, and shapes that some schemes leave as they are.
LAYERS = {
    "model.embed_tokens": (6, 128),
    "model.layers.0.self_attn.q_proj": (8, 256),
    "model.layers.0.self_attn.k_proj": (4, 96),
    "model.layers.0.self_attn.v_proj": (6, 50),
    "model.layers.0.self_attn.o_proj": (128, 128),
    "model.layers.0.mlp.gate": (2, 128),
    "model.layers.0.mlp.experts.0.down_proj": (4, 128),
    "model.layers.0.mlp.experts.1.down_proj": (4, 128),
    "model.layers.1.mlp.router.layer": (4, 128),
}
OTHERS = {
    "model.norm.weight": (128,),
    "model.layers.1.mlp.experts.gate_up_proj": (2, 8, 16),
    "model.layers.1.mlp.experts.down_proj": (2, 16, 4),
}
CONFIG = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 16,
    "moe_intermediate_size": 4,
    "num_experts": 2,
    "tie_word_embeddings": True,
}


def lowbit(*arguments: str | Path) -> None:
    subprocess.run([sys.argv[1], *arguments], check=True)


def main(work: Path) -> None:
    torch.manual_seed(0)
    shapes = {f"{name}.weight": shape for name, shape in LAYERS.items()} | OTHERS
    shapes["model.layers.0.self_attn.q_proj.bias"] = (8,)
    tensors = {name: (0.05 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    (source := work / "source").mkdir()
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(CONFIG))

    (expected := HERE / "expected").mkdir()
    x = torch.randn(2, 256).half()
    save_file({"x": x}, expected / "x.safetensors")
    save_file({name: tensors[name] for name in OTHERS}, expected / "copied.safetensors")
    x_file, y_file = work / "x.safetensors", work / "y.safetensors"
    for folder, scheme in SCHEMES.items():
        lowbit("quantize", source, "--output", HERE / folder, "--scheme", *scheme)
        outputs = {}
        for name, (_, k) in (LAYERS | {"lm_head": LAYERS["model.embed_tokens"]}).items():
            save_file({"x": x[:, :k].contiguous()}, x_file)
            files: list[str | Path] = ["--input", x_file, "--output", y_file]
            lowbit("run", HERE / folder, "--layer", name, "--device", "cpu", "--check", *files)
            outputs[name] = load_file(y_file)["y"].clone()
        save_file(outputs, expected / f"{folder}.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
