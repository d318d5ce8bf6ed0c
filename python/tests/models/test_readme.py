"""The README's Python lines, on a tiny model in place of the one that they name."""

import re
import runpy
import shutil
from pathlib import Path

import tokenizers
import transformers

ROOT = Path(__file__).parents[3]
NAMED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_its_lines_generate_text(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "formats/testdata/tiny-llama", tmp_path / "model")
    (folder / "logits.safetensors").unlink()
    words = {f"word{at}": at for at in range(50)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="word7"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

    [lines] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert NAMED in lines
    (program := tmp_path / "lines.py").write_text(lines.replace(NAMED, str(folder)))
    runpy.run_path(str(program))
    assert re.search(r"'generated_text': 'Once upon a time ?word\d", capsys.readouterr().out)
