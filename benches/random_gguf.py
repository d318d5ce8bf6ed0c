"""Writes a GGUF file of Llama-3.1-8B's size with random weights, for timing candle's `chat` example.

Its types are mixed as in Q4_K_M: Q6_K for the head and for half of the blocks' values and downs.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
import torch

from comparison.gguf import TYPES, random_blocks
from comparison.models import HEAD, LLAMA, MODELS, VOCABULARIES

CONTEXT = 8192
# Those of a byte-level tokenizer, less the ones that it has to rename.
LETTERS = [*map(chr, range(33, 127)), "Ġ"]


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """No token ends an answer, so every answer has its full length."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*LETTERS, "ab", *(f"Ġ{id}" for id in range(len(LETTERS) + 1, size))])
    writer.add_token_merges(["a b"])
    writer.add_chat_template("{{ messages[-1].content }}")


def write(path: Path, blocks: int) -> None:
    model, tokens = MODELS[LLAMA], VOCABULARIES[LLAMA]
    hidden, queries, keys = model.hidden, model.query_width, model.key_heads * HEAD
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(model.mlp)
    writer.add_head_count(queries // HEAD)
    writer.add_head_count_kv(model.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, tokens)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def layer(name: str, n: int, k: int, op: str = "q4_k") -> None:
        kind = TYPES[op]
        rows = random_blocks(kind, n * k // kind.columns, device).view(n, -1).cpu().numpy()
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType(kind.id))

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))

    layer("token_embd", tokens, hidden)
    for block in range(blocks):
        at, finer = f"blk.{block}", "q6_k" if block % 2 else "q4_k"
        norm(f"{at}.attn_norm")
        layer(f"{at}.attn_q", queries, hidden)
        layer(f"{at}.attn_k", keys, hidden)
        layer(f"{at}.attn_v", keys, hidden, finer)
        layer(f"{at}.attn_output", hidden, queries)
        norm(f"{at}.ffn_norm")
        layer(f"{at}.ffn_gate", model.mlp, hidden)
        layer(f"{at}.ffn_up", model.mlp, hidden)
        layer(f"{at}.ffn_down", hidden, model.mlp, finer)
    norm("output_norm")
    layer("output", tokens, hidden, "q6_k")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--blocks", type=int, default=32)
    options = parser.parse_args()
    write(options.file, options.blocks)
