"""Builds a model: transformers' shell, and then lowbit's modules, a decoder layer at a time."""

import contextlib
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from tqdm.auto import tqdm

from .. import _tensors
from .._library import LowbitError
from ..checkpoint import Checkpoint
from ..linear import Linear, is_expert_stack, unpacked_engine
from . import decoder, embedding, parallel, shell
from .families import BLOCKS, FAMILIES, Family, class_name
from .gguf import Gguf
from .modules import Block, ColumnParallel, RowParallel
from .plan import Job, Planner, Request, has_part
from .reader import Reader, blaming
from .report import Entry, Report

# Mistral's repositories hold a second copy of the weights, under other names.
DOWNLOADED, NOT_DOWNLOADED = ["*.json", "*.safetensors"], ["*/*", "consolidated*"]


def locate(model: str | os.PathLike[str], revision: str | None) -> Path:
    path = Path(model)
    if path.exists():
        if revision is not None:
            raise LowbitError(f"{path} is on this machine, so it has no revision")
        return path
    if not isinstance(model, str) or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise LowbitError(f"there is no file or folder {path}")
    patterns = {"allow_patterns": DOWNLOADED, "ignore_patterns": NOT_DOWNLOADED}
    return Path(snapshot_download(model, revision=revision, **patterns))


def load(
    path: Path,
    request: Request,
    *,
    device: torch.device | str,
    dtype: torch.dtype | None,
    fuse: bool,
    ranks: parallel.Ranks | None,
    attn_implementation: str | None,
    verbose: bool,
) -> Any:
    device = _tensors.resolve(device)
    _tensors.device_handle(device)
    if request.scheme is None and request.group_size is not None:
        raise LowbitError("group_size is given, so quantize must be too")
    is_gguf = any(file.suffix != ".safetensors" for file in Checkpoint(path).files)
    checkpoint = Gguf(path) if is_gguf else shell.Folder(path)
    config = checkpoint.config()
    dtype = _model_dtype(dtype, config)
    if attn_implementation is not None:
        config._attn_implementation = attn_implementation
    with torch.device("meta"):
        skeleton = shell.model_class(config)(config)
    plan = Planner(skeleton, checkpoint, request).plan()

    tensors, sizes, left = shell.divide(checkpoint.tensors(), plan)
    unread = [key.removesuffix(".weight") for key, tensor in tensors.items() if tensor.is_meta]
    for name in (*plan.unpacked, *unread):
        tensors[f"{name}.weight"] = checkpoint.linear(name).dequantize(dtype)
    with _without_transformers_bar():
        model = shell.load_shell(skeleton, plan, tensors, dtype).to(device)
    del tensors
    model.name_or_path = model.config.name_or_path = str(path)
    folder = path if path.is_dir() else path.parent
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    builder = Builder(model, skeleton, checkpoint, request, device, dtype, ranks)
    builder.report.entries += left
    verbose = verbose and (ranks is None or ranks.rank == 0)
    total = sum(sizes[job.stored] for job in plan.jobs)
    with tqdm(total=total, desc="lowbit", unit="B", unit_scale=True, disable=not verbose) as bar:
        for layer, jobs in _by_decoder_layer(skeleton, plan.jobs).items():
            # f32 models keep their residual in f32, which a fused layer cannot add.
            builder.build(layer, jobs, sizes, fuse and dtype in _tensors.HALVES)
            bar.update(sum(sizes[job.stored] for job in jobs))
    builder.finish(plan.tied_heads)
    if verbose:
        print(builder.report, file=sys.stderr)
    _warn_of_what_is_left(model, builder.report, request)
    return model.eval()


def _model_dtype(dtype: torch.dtype | None, config: Any) -> torch.dtype:
    if dtype is None:
        return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    if dtype not in (*_tensors.HALVES, torch.float32):
        raise LowbitError(f"dtype is {dtype!r}, but must be torch.bfloat16, float16 or float32")
    return dtype


@contextlib.contextmanager
def _without_transformers_bar() -> Iterator[None]:
    """It would count the stand-ins, and end before the work begins."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda make, values, options: make(*values, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _by_decoder_layer(model: Any, jobs: list[Job]) -> dict[str, list[Job]]:
    """A job outside any that lowbit knows is alone, under its own name."""
    layers = {name for name, module in model.named_modules() if class_name(module) in FAMILIES}
    groups = defaultdict(list)
    for job in jobs:
        owner = job.module
        while owner and owner not in layers:
            owner = owner.rpartition(".")[0]
        groups[owner or job.module].append(job)
    return groups


class Builder:
    """Puts lowbit's modules in a shell. `skeleton` still has the modules that they replace."""

    def __init__(
        self,
        model: Any,
        skeleton: Any,
        checkpoint: Checkpoint,
        request: Request,
        device: torch.device,
        dtype: torch.dtype,
        ranks: parallel.Ranks | None,
    ) -> None:
        self.model, self.skeleton, self.device, self.ranks = model, skeleton, device, ranks
        self.dtype = dtype
        self.reader = Reader(checkpoint, skeleton, request)
        self.report = Report()
        self.is_split = False

    def build(self, owner: str, jobs: list[Job], sizes: dict[str, int], fuse: bool) -> None:
        """The weights live until this returns, so fusing does not read them again."""
        layer = self.model.get_submodule(owner)
        family = FAMILIES.get(class_name(layer))
        inner = {job: job.module.removeprefix(f"{owner}.") for job in jobs}
        cuts = {} if family is None else self._cuts(layer, family, inner)
        self.is_split |= bool(cuts)
        weights = {job: self._read(job, cuts.get(inner[job]), sizes[job.stored]) for job in jobs}
        modules = [self._place(job, weights[job], cuts.get(inner[job])) for job in jobs]

        joined = set()
        if family is not None:
            halves = decoder.fuse(layer).fused_halves() if fuse else []
            joined = {module for half in halves for module in half.owners}
            self.report.halves += 2
            self.report.fused_halves += len(halves)
        for job, module in zip(jobs, modules, strict=True):
            # A layer that runs only joined to others is packed if a hook ever needs it alone.
            with blaming(job):
                module._engine.ready(module not in joined)

    def _cuts(self, layer: Any, family: Family, inner: dict[Job, str]) -> dict[str, parallel.Cut]:
        if self.ranks is None:
            return {}
        layers = {name: self.reader.sizes(job) for job, name in inner.items() if not job.is_block}
        blocks = (
            self.reader.block_sizes(job, self.ranks.by_expert) for job in inner if job.is_block
        )
        return parallel.split(layer, family, layers, next(blocks, None), self.ranks)

    def _read(self, job: Job, cut: parallel.Cut | None, stored_bytes: int) -> Any:
        weights: Any
        if job.is_block:
            weights = self.reader.block(job, cut)
            first = cut.start if cut is not None and cut.axis == "n" else 0
            outcome = f"expert blocks in {weights.expert(first).down.format}"
        else:
            weights = self.reader.layer(job, cut)
            outcome = f"{'embeddings' if job.is_embedding else 'layers'} in {weights.format}"
        self.report.entries.append(Entry(job.module, True, outcome, stored_bytes))
        return weights

    def _place(self, job: Job, weights: Any, cut: parallel.Cut | None) -> Any:
        is_summed = cut is not None and cut.is_summed
        is_gathered = cut is not None and cut.is_gathered
        module: Any
        if job.is_block:
            with blaming(job):
                module = Block(weights, self.device)
            original = self.skeleton.get_submodule(job.module)
            module.gives_pair = BLOCKS[class_name(original)]
            module.absorb(original)
        elif job.is_embedding:
            module = embedding.Embedding._over(unpacked_engine(weights, self.device))
            module.imitate(self.skeleton.get_submodule(job.module), self.dtype)
            embedding.untie(self.model, job.module)
        else:
            kind = RowParallel if is_summed else ColumnParallel if is_gathered else Linear
            module = kind._over(unpacked_engine(weights, self.device))
        if is_summed or is_gathered:
            module.ranks = self.ranks
        self.model.set_submodule(job.module, module)
        return module

    def finish(self, tied_heads: dict[str, str]) -> None:
        model = self.model
        for head, table in tied_heads.items():
            model.set_submodule(head, embedding.TiedHead(model.get_submodule(table)))
        if self.ranks is not None:
            if not self.is_split:
                raise LowbitError(
                    f"lowbit can split no layer of this {type(model).__name__}; it needs quantised "
                    f"layers in one of {', '.join(FAMILIES)}"
                )
            model.save_pretrained = parallel.refuse_to_save
        if any(isinstance(module, Block) for module in model.modules()):
            model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
        model.lowbit_report = self.report


def _refuse_router_logits(model: Any, values: object, options: dict[str, Any]) -> None:
    asked = options.get("output_router_logits")
    if asked or (asked is None and getattr(model.config, "output_router_logits", False)):
        raise LowbitError(
            "lowbit's expert blocks give no router logits; set output_router_logits=False"
        )


def _warn_of_what_is_left(model: Any, report: Report, request: Request) -> None:
    experts = sum(
        value.numel()
        for name, value in model.named_parameters()
        if is_expert_stack(name, value) and not any(has_part(name, part) for part in request.skip)
    )
    if not report.replaced_bytes:
        cause = "the checkpoint is not quantised, so lowbit runs none of it; give quantize"
    elif experts:
        cause = (
            f"{experts:,} weights of experts stay unquantised, in PyTorch; see model.lowbit_report"
        )
    else:
        return
    warnings.warn(cause, stacklevel=4)
