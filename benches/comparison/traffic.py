"""Which experts a block's tokens take."""

import torch

from .models import ExpertModel

Choices = tuple[torch.Tensor, torch.Tensor]


def drawn(model: ExpertModel, m: int, routing: str) -> Choices:
    """Distinct int32 ids for each token, and weights. On the host, so every card draws the same."""
    ranks = torch.randperm(model.experts) + 1
    chances = {"even": torch.ones(model.experts), "skewed": 1 / ranks}[routing]
    ids = torch.multinomial(chances.expand(m, -1), model.top_k)
    return ids.int(), torch.randn(m, model.top_k).softmax(-1)


def moved(ids: torch.Tensor, experts: int) -> list[torch.Tensor]:
    """The same loads on other experts, as often as they fit with no expert in two of them."""
    counts = ids.flatten().bincount(minlength=experts)
    used_first, used = (counts == 0).int().argsort(stable=True), int(counts.count_nonzero())
    places = used_first.argsort()[ids]
    return [used_first[places + turn * used].int() for turn in range(experts // used)]


def routed(
    model: ExpertModel, logits: torch.Tensor, correction: torch.Tensor | None
) -> tuple[Choices, torch.Tensor]:
    """What the model's router chooses, and for each token the least gap that decided it."""
    scores, ranks = logits.softmax(-1), logits
    gap = torch.full_like(logits[:, 0], torch.inf)
    if correction is not None:
        scores = logits.sigmoid()
        grouped = (scores + correction).unflatten(1, (model.groups, -1))
        sums = grouped.topk(2).values.sum(-1)
        last_kept, first_dropped = sums.topk(model.kept_groups + 1).values.T[-2:]
        gap = last_kept - first_dropped
        ranks = grouped.masked_fill((sums < last_kept[:, None])[..., None], -torch.inf).flatten(1)
    best, ids = ranks.topk(model.top_k + 1)
    weights = scores.gather(1, ids[:, :-1])
    weights *= model.scale / weights.sum(1, keepdim=True)
    return (ids[:, :-1].int(), weights), gap.minimum(best[:, -2] - best[:, -1])


def by_expert(choices: Choices, experts: int) -> torch.Tensor:
    """`[M, E]` weights, which do not depend on the order of a token's choices."""
    ids, weights = choices
    # A wrong id must fail the check, and not the GPU.
    matches = ids[..., None] == torch.arange(experts, device=ids.device)
    return (matches * weights[..., None]).sum(1)
