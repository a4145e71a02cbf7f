"""The embedding's backward. If it is tied, its few rows of gradient go straight into the head's.

Autograd would spread those rows over an array of zeros as large as the head, and then add that.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from corekernels.ops.tokens.embedding import Embedding
from corekernels.runtime.gradients import run_stage, spec_of
from corekernels.runtime.views import Spec

from ._ahead import compile_ahead
from ._binding import bare, fusion_of, supported
from ._recompute import worthwhile
from ._watch import changed, originals

_CLASSES_PER_TOKEN = 4  # with fewer, the rows are not few
_EMBEDDING = originals(nn.Embedding, "forward") + originals(F, "embedding")


def _gradient(drows: Any, ids: Any, onto: Any, weight: Spec, padding: int | None) -> Any:
    options = Embedding.options(padding_idx=padding)
    if onto is None:
        return run_stage(Embedding.backward_stage, (drows, ids), options, (weight,))[0]
    run_stage(Embedding.onto_stage, (drows, ids, onto), options, (None,))
    return onto


class _Embed(torch.autograd.Function):
    """Also returns the weight. That may go only to the fused loss, whose gradient is ours."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, padding: int | None, tied: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.given = given = spec_of(weight), padding
        rows = F.embedding(ids, weight).detach()  # no view, so that hooks may write to it
        ctx.compiling = compile_ahead(
            (_Embed, given[0], weight.device, tied),
            lambda drows, ids, onto: _gradient(drows, ids, onto, *given),
            (rows, ids, weight if tied else None),
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        return rows, weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, drows: Any, dweight: Any) -> tuple[Tensor, None, None, None]:
        ctx.compiling.close()
        if drows is not None:
            dweight = _gradient(drows, ctx.saved_tensors[0], dweight, *ctx.given)
        return dweight, None, None, None


def embed(model: Any, head: Any, ids: Tensor | None) -> tuple[Tensor, Tensor | None] | None:
    """The embedded ids and a tied weight for the loss, or None if the model must embed them."""
    if ids is None or not worthwhile([head]):
        return None
    stack = getattr(model, "model", None)
    if type(table := getattr(stack, "embed_tokens", None)) is not nn.Embedding:
        return None
    usual = table.max_norm is None and not (table.sparse or table.scale_grad_by_freq)
    trained = bare(table) and supported(table.weight) and table.weight.requires_grad
    if not (usual and trained) or changed(_EMBEDDING):
        return None
    if not ((fusion := fusion_of(stack, "masks")) and fusion.detail.embeds):
        return None
    if not 0 < ids.numel() * _CLASSES_PER_TOKEN <= len(table.weight):
        return None
    padding = None if table.padding_idx is None else table.padding_idx % len(table.weight)
    rows, weight = _Embed.apply(table.weight, ids, padding, tied := table.weight is head.weight)
    return rows, weight if tied else None
