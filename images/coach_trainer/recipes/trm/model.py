"""One small network that refines an answer and a latent state, again and again."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from coach_pipeline.contract.recipes.trm import TrmParams
from coach_runtime.models.trm_graph import TokenShape

_HEAD_WIDTH = 16


def _normalise(hidden: Tensor) -> Tensor:
    return hidden * (hidden.square().mean(dim=-1, keepdim=True) + 1e-5).rsqrt()


class _SwiGlu(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.up(hidden).chunk(2, dim=-1)
        mixed: Tensor = self.down(functional.silu(gate) * value)
        return mixed


class _TokenMlp(_SwiGlu):
    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.mT).mT


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.project(hidden).unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value)
        mixed: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return mixed


class TinyRecursiveModel(nn.Module):
    def __init__(self, params: TrmParams, shape: TokenShape) -> None:
        super().__init__()
        self.params = params
        width = params.width
        length = shape.length
        ids = shape.vocabulary_size + 1
        self.tokens = nn.Embedding(ids, width)
        self.places = nn.Parameter(torch.randn(length, width) * (params.mixer == "attention"))
        self.blocks = nn.ModuleList()
        for _ in range(params.layers):
            mixer = _TokenMlp(length, 2 * length) if params.mixer == "mlp" else _Attention(width)
            self.blocks.extend([mixer, _SwiGlu(width, 2 * width)])
        self.head = nn.Linear(width, ids, bias=False)
        self.halting = nn.Linear(width, 1)
        nn.init.zeros_(self.halting.weight)
        nn.init.constant_(self.halting.bias, -3)  # An untrained model does not halt.

    def first_state(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        answer, latent = self.places.new_zeros(2, *input_ids.shape, self.params.width)
        return answer.clone(), latent.clone()

    def forward(self, input_ids: Tensor, answer: Tensor, latent: Tensor) -> tuple[Tensor, ...]:
        """Recurse once. Return token logits, the halting logit, and the next answer and latent."""
        question = self.tokens(input_ids) + self.places
        with torch.no_grad():  # Only the last cycle learns, so memory does not grow with them.
            for _ in range(self.params.cycles - 1):
                answer, latent = self._cycle(question, answer, latent)
        answer, latent = self._cycle(question, answer, latent)
        return self.head(answer), self.halting(answer.mean(dim=1))[:, 0], answer, latent

    def _cycle(self, question: Tensor, answer: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        context = question + answer
        for _ in range(self.params.latent_steps):
            latent = self._network(context + latent)
        return self._network(answer + latent), latent

    def _network(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = _normalise(hidden + block(hidden))
        return hidden
