"""The forwards of a decoder layer and its parts, shared by all families.

Each looks at its submodules at every call, since adapters, hooks and sharding may come after the
patch. Whatever is no longer plain is called as a module.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

import corekernels as ck

from ._binding import Forward, Overlay, bare, fusion_of, supported, with_global
from ._families import Family
from ._recompute import Recipe, project, worthwhile

ROPE = "apply_rotary_pos_emb"

# Newer transformers checkpoint inside the class's forward, which ours replaces.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


def _norm_options(norm: Any) -> dict[str, Any]:
    family = norm._corekernels.family
    eps, offset = getattr(norm, family.eps), family.offset
    return {"eps": eps, "offset": offset, "round_before_weight": not offset}


def _keeps_dtype(x: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    """Llama's norm returns the wider of the two dtypes, and Gemma's that of x."""
    return bool(options["offset"]) or x.dtype in (weight.dtype, torch.float32)


def _normalise(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    if _keeps_dtype(x, weight, options):
        return ck.rms_norm(x, weight, **options)
    return weight * ck.rms_norm(x, **options)


def norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    # Sequence parallel passes DTensors, which the op takes too.
    if not supported(*(getattr(t, "_local_tensor", t) for t in (hidden_states, self.weight))):
        return type(self).forward(self, hidden_states)
    return _normalise(hidden_states, self.weight, _norm_options(self))


def _add_and_normalise(
    norm: Any, residual: Tensor, branch: Tensor | None
) -> tuple[Tensor, Tensor, Recipe | None]:
    """The sum, its norm, and the recipe for that norm."""
    if fusion_of(norm) is None or not supported(residual, branch, norm.weight):
        total = residual if branch is None else residual + branch
        return total, norm(total), None
    weight, options = norm.weight, _norm_options(norm)
    fits = branch is not None and residual.dtype in (branch.dtype, torch.float32)
    if fits and _keeps_dtype(residual, weight, options):
        normed, total = ck.fused_add_rms_norm(residual, branch, weight, **options)
    else:
        total = residual if branch is None else residual + branch
        normed = _normalise(total, weight, options)
    return total, normed, Recipe(functools.partial(_normalise, options=options), (total, weight))


def mlp_forward(self: Any, x: Tensor, recipe: Recipe | None = None) -> Tensor:
    family, gated = self._corekernels.family, self._corekernels.gated
    found = project(x, recipe, [getattr(self, name) for name in family.mlp_inputs])
    gate, up = found if len(found) == 2 else found[0].chunk(2, dim=-1)
    activation = getattr(self, family.activation)
    if not (supported(gate, up) and gate.dtype == up.dtype and bare(activation)):
        return self.down_proj(activation(gate) * up)
    return project(gated(gate, up), Recipe(gated, (gate, up)), [self.down_proj])[0]


def fused_rope(stock: Forward) -> Forward:
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = not args and not kwargs and cos.ndim == 3
        if not (usual and supported(q, k, cos, sin)) or cos.requires_grad or sin.requires_grad:
            return stock(q, k, cos, sin, *args, **kwargs)
        width = None if cos.shape[-1] == q.shape[-1] else int(cos.shape[-1])
        return ck.rope(q, k, cos, sin, rotary_dim=width)

    return rope


@functools.cache
def attention_forward(stock: Forward, stock_rope: Forward) -> Forward:
    """The class's own forward around our RoPE, so that masks and caches stay its business."""
    attend = with_global(stock, ROPE, fused_rope(stock_rope))

    def forward(self: Any, *args: Any, _recipe: Recipe | None = None, **kwargs: Any) -> Any:
        names = self._corekernels.family.attention_inputs
        linears = [getattr(self, name) for name in names]
        if _recipe is None or not worthwhile(linears):
            return attend(self, *args, **kwargs)
        x = kwargs["hidden_states"]
        found = project(x, _recipe, linears)
        answers = [_answer(x, y, linear) for y, linear in zip(found, linears, strict=True)]
        return attend(Overlay(self, dict(zip(names, answers, strict=True))), *args, **kwargs)

    return forward


def _answer(x: Tensor, y: Tensor, linear: nn.Module) -> Forward:
    """A linear layer whose result for x is known."""
    return lambda given: y if given is x else linear(given)


def _branch(layer: Any, family: Family, x: Tensor, after: str | None) -> Tensor:
    x = getattr(layer, after)(x) if after else x
    return x * getattr(layer, family.branch_scale) if family.branch_scale else x


def _layer(self: Any, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    family = self._corekernels.family
    residual, x, recipe = _add_and_normalise(self.input_layernorm, hidden_states, None)
    if fusion_of(self.self_attn):
        kwargs["_recipe"] = recipe
    kwargs.setdefault("attention_mask", None)
    x = self.self_attn(hidden_states=x, **kwargs)[0]
    x = _branch(self, family, x, family.after_attention)
    residual, x, recipe = _add_and_normalise(getattr(self, family.mlp_norm), residual, x)
    x = mlp_forward(self.mlp, x, recipe) if fusion_of(self.mlp) else self.mlp(x)
    return residual + _branch(self, family, x, family.after_mlp)


def layer_forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1:  # the order of the other arguments depends on the family
        return type(self).forward(self, *args, **kwargs)
    checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
    if not (_CHECKPOINTS_IN_FORWARD and checkpointed):
        return _layer(self, *args, **kwargs)
    # The second pass would write to a cache again.
    no_cache = {"use_cache": False, "cache": None, "past_key_values": None}
    kwargs = {name: no_cache.get(name, value) for name, value in kwargs.items()}
    return self._gradient_checkpointing_func(functools.partial(_layer, self, **kwargs), *args)
