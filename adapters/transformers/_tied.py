"""An embedding tied to the head, whose few rows of gradient go straight into the head's.

Autograd would spread those rows over an array of zeros as large as the head, and then add that.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from corekernels.ops.tokens.embedding import Embedding
from corekernels.runtime.gradients import run_stage

from ._binding import bare, fusion_of
from ._recompute import worthwhile
from ._watch import changed, originals

_CLASSES_PER_TOKEN = 4  # with fewer, the rows are not few
_EMBEDDING = originals(nn.Embedding, "forward") + originals(F, "embedding")


class _Embed(torch.autograd.Function):
    """Also returns the weight. That must go to the fused loss alone, whose gradient is ours."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, padding: int | None
    ) -> tuple[Tensor, Tensor]:
        ctx.padding = padding
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight).detach(), weight  # no view, so that hooks may write to it

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, drows: Tensor, dweight: Tensor) -> tuple[Tensor, None, None]:
        options = Embedding.options(padding_idx=ctx.padding)
        run_stage(Embedding.onto_stage, (drows, *ctx.saved_tensors, dweight), options, (None,))
        return dweight, None, None


def embed(model: Any, head: Any, ids: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The embedded ids and the weight for the loss, or None if the model must embed them."""
    if ids is None or not worthwhile([head]):
        return None
    stack = getattr(model, "model", None)
    if type(table := getattr(stack, "embed_tokens", None)) is not nn.Embedding:
        return None
    usual = table.max_norm is None and not (table.sparse or table.scale_grad_by_freq)
    if not (usual and table.weight is head.weight and bare(table)) or changed(_EMBEDDING):
        return None
    if not ((fusion := fusion_of(stack, "masks")) and fusion.detail.embeds):
        return None
    if not 0 < ids.numel() * _CLASSES_PER_TOKEN <= len(table.weight):
        return None
    padding = None if table.padding_idx is None else table.padding_idx % len(table.weight)
    return _Embed.apply(table.weight, ids, padding)
