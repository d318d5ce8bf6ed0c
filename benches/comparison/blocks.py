"""The launches of a decode block: lowbit's, and a peer's. Each block takes the last one's output."""

from collections.abc import Callable, Sequence

import torch

from lowbit import Linear

from .glue import Glue
from .models import Model
from .peers import Product

Attend = Callable[[int, torch.Tensor], torch.Tensor]


class Block:
    def __init__(self, model: Model, start: torch.Tensor, attend: Attend) -> None:
        self.start, self.attend, self.place = start, attend, 0
        self.outputs = [start.new_empty((len(start), n)) for n, _ in model.layers]
        # The latest block's. Attention reads only its queries, so the check reads all of it.
        self.qkv = self.outputs[0]

    def reset(self) -> None:
        """Makes the next block the first of a chain."""
        self.place = 0

    def launch(self, copy: int) -> torch.Tensor:
        raise NotImplementedError

    def hidden(self, result: torch.Tensor) -> torch.Tensor:
        """The hidden state that the last launch left, in f32."""
        return result.float()

    def _attention(self, qkv: torch.Tensor) -> torch.Tensor:
        self.qkv, self.place = qkv, self.place + 1
        return self.attend(self.place, qkv)


class FusedBlock(Block):
    """lowbit's layers hold the norms, the gate and the residual."""

    def __init__(
        self, model: Model, start: torch.Tensor, attend: Attend, copies: Sequence[Sequence[Linear]]
    ) -> None:
        super().__init__(model, start, attend)
        self.copies, self.gated = copies, start.new_empty((len(start), model.mlp))

    def reset(self) -> None:
        super().reset()
        self.outputs[3].copy_(self.start)

    def launch(self, copy: int) -> torch.Tensor:
        qkv, o, gate_up, down = self.copies[copy]
        projected, middle, _, hidden = self.outputs
        o(self._attention(qkv(hidden, out=projected)), c=hidden, out=middle)
        return down(gate_up(middle, out=self.gated), c=middle, out=hidden)


class PeerBlock(Block):
    """As in a server, each norm first adds the last product's output to the residual."""

    def __init__(
        self,
        model: Model,
        start: torch.Tensor,
        attend: Attend,
        products: Sequence[Product],
        glue: Glue,
        norms: Sequence[torch.Tensor],
    ) -> None:
        super().__init__(model, start, attend)
        self.products, self.glue, self.norms = products, glue, norms
        self.residual, self.first_addend = torch.empty_like(start), torch.empty_like(start)
        self.addend = self.first_addend

    def reset(self) -> None:
        super().reset()
        self.residual.copy_(self.start)
        self.addend = self.first_addend.zero_()

    def launch(self, copy: int) -> torch.Tensor:
        (qkv, o, gate_up, down), glue, outputs = self.products, self.glue, self.outputs
        x = glue.norm(self.addend, self.residual, self.norms[0])
        x = glue.quantise(self._attention(qkv(copy, x, outputs[0])))
        x = glue.norm(o(copy, x, outputs[1]), self.residual, self.norms[1])
        self.addend = down(copy, glue.gate(gate_up(copy, x, outputs[2])), outputs[3])
        return self.addend

    def hidden(self, result: torch.Tensor) -> torch.Tensor:
        return self.residual.float() + result
