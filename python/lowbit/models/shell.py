"""Has transformers load everything but the modules that lowbit replaces."""

from typing import Any

import torch
import transformers
from safetensors import safe_open

from .._library import LowbitError
from ..checkpoint import Checkpoint
from .plan import Plan
from .report import Entry


class Folder(Checkpoint):
    """A model in safetensors files."""

    def config(self) -> Any:
        """Without the quantiser's settings, which would bring in that quantiser's own layers."""
        folder = self.path if self.path.is_dir() else self.path.parent
        if not (folder / "config.json").is_file():
            raise LowbitError(f"{folder} has no config.json, which says what the model is")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        return config

    def tensors(self) -> dict[str, torch.Tensor]:
        """They are mapped, so none is read until it is used."""
        tensors: dict[str, torch.Tensor] = {}
        for path in self.files:
            with safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in file.offset_keys()}
        return tensors


def model_class(config: Any) -> Any:
    for name in config.architectures or []:
        if hasattr(transformers, name):
            return getattr(transformers, name)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LowbitError(f"transformers has none of the architectures {config.architectures}")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def divide(
    tensors: dict[str, torch.Tensor], plan: Plan
) -> tuple[dict[str, torch.Tensor], dict[str, int], list[Entry]]:
    """The tensors for transformers, each job's bytes by its stored name, and what is left."""
    taken = {job.stored for job in plan.jobs} | plan.unpacked | plan.unused
    sizes = dict.fromkeys(taken | set(plan.left), 0)
    others, entries = {}, []
    for key, tensor in tensors.items():
        owner = key
        while owner and owner not in sizes:
            owner = owner.rpartition(".")[0]
        if owner not in taken:
            others[key] = tensor
        if owner:
            sizes[owner] += tensor.nbytes
        else:
            entries.append(Entry(key, False, "norms and other tensors", tensor.nbytes))
    reasons = (
        plan.left
        | dict.fromkeys(plan.unpacked, "quantised embeddings, which are unpacked")
        | dict.fromkeys(plan.unused, "layers that the model does not use")
    )
    entries += [Entry(name, False, reason, sizes[name]) for name, reason in reasons.items()]
    return others, sizes, entries


def load_shell(
    skeleton: Any, plan: Plan, tensors: dict[str, torch.Tensor], dtype: torch.dtype
) -> Any:
    """The model on the CPU, with an empty module in the place of each job's."""
    for job in plan.jobs:
        state = skeleton.get_submodule(job.module).state_dict(prefix=f"{job.module}.")
        for key, tensor in state.items():
            # One element with strides of zero stands in for the whole matrix.
            tensors[key] = torch.zeros((), dtype=dtype, device="cpu").expand(tensor.shape)
    model, problems = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=tensors,
        dtype=dtype,
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(problems["missing_keys"]):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise LowbitError(f"the model needs `{missing[0]}`{more}, which the checkpoint lacks")
    for name in (*(job.module for job in plan.jobs), *plan.tied_heads):
        model.set_submodule(name, torch.nn.Module())
    return model
