"""The forwards of a decoder layer and its parts, shared by all families.

Each looks at its submodules at every call, since adapters, hooks and sharding may come after the
patch. Whatever is no longer plain is called as a module.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import corekernels as ck
from corekernels.ops.linear.gated_mlp import GatedMlp
from corekernels.ops.linear.qkv_projection import QkvProjection

from ._attention import Visibility, choosing_ours
from ._binding import CHECKPOINTS_IN_FORWARD, Fusion, Overlay, fusion_of, supported
from ._dense import Layers, normalise_then, product_dtype
from ._families import Family
from ._recompute import gate_and_project, normalise_and_project, replaceable, worthwhile
from ._watch import Forward, package_of

HEAD_NORMS = ("q_norm", "k_norm")


def _norm_options(
    family: Family, norm: Any, row: Sequence[int], weight: Any
) -> dict[str, Any] | None:
    """The op's options, or None if it does not take this norm's weight or epsilon."""
    eps, offset = getattr(norm, family.eps), family.offset
    if weight is None or weight.shape != row:
        return None
    if not isinstance(eps, (float, int)) or eps < 0:
        return None
    return {"eps": eps, "offset": offset, "round_before_weight": not offset}


def _keeps_dtype(x: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    """Llama's norm returns the wider of the two dtypes, and Gemma's that of x."""
    return bool(options["offset"]) or x.dtype in (weight.dtype, torch.float32)


def _normalise(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    if _keeps_dtype(x, weight, options):
        return ck.rms_norm(x, weight, **options)
    return weight * ck.rms_norm(x, **options)


def norm_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and not kwargs:
        x, weight = args[0], self.weight
        # Sequence parallel passes DTensors, which the op takes too.
        plain = supported(getattr(x, "_local_tensor", x), getattr(weight, "_local_tensor", weight))
        if plain and (options := _norm_options(fusion.family, self, x.shape[-1:], weight)):
            return _normalise(x, weight, options)
    return fusion.stock(self, *args, **kwargs)


def _add(x: Tensor, branch: Tensor | None) -> Tensor:
    return x if branch is None else x + branch


def _plain_norm(
    norm: Any, x: Tensor, row: Sequence[int] | None = None
) -> tuple[Tensor, dict[str, Any]] | None:
    """The weight and options of a norm of x, or of its parts of shape `row`, if we may run it."""
    fusion = fusion_of(norm, "norms")
    if fusion is None or not supported(x, weight := norm.weight):
        return None
    options = _norm_options(fusion.family, norm, row or x.shape[-1:], weight)
    return None if options is None else (weight, options)


def _before_layers(
    norm: Any, x: Tensor, branch: Tensor | None, linears: Sequence[Any]
) -> tuple[Tensor, dict[str, Any], torch.dtype] | None:
    """The same and the products' dtype, if `normalise_then` can run the norm and these layers."""
    if not (replaceable(linears) and (branch is None or _joins(x, branch))):
        return None
    known, dtype = _plain_norm(norm, x), product_dtype(x, linears)
    return (*known, dtype) if known and dtype and _keeps_dtype(x, *known) else None


def _enter(
    norm: Any, x: Tensor, branch: Tensor | None, linears: Sequence[Any]
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """x + branch, its norm, and if backward can recompute that, each linear layer's result."""
    if branch is not None and not _joins(x, branch):
        x, branch = x + branch, None
    if (known := _plain_norm(norm, x)) is None:
        x = _add(x, branch)
        return x, norm(x), ()
    weight, options = known
    if _keeps_dtype(x, weight, options):
        if worthwhile(linears):
            x, y, *projected = normalise_and_project(x, branch, weight, options, linears)
            return x, y, projected
        if branch is not None:
            y, x = ck.fused_add_rms_norm(x, branch, weight, **options)
            return x, y, ()
    x = _add(x, branch)
    return x, _normalise(x, weight, options), ()


def _joins(x: Tensor, branch: Tensor) -> bool:
    """Whether the norm's kernel can add these."""
    return (
        supported(branch) and branch.shape == x.shape and x.dtype in (branch.dtype, torch.float32)
    )


def _gate_fits(fusion: Fusion, mlp: Any) -> bool:
    return fusion.detail.fits(getattr(mlp, fusion.family.activation))


def mlp_inputs(mlp: Any) -> list[Any]:
    """The projections of an MLP's input, if we may run them in place of a call of the MLP."""
    fusion = fusion_of(mlp, "MLP")
    if fusion is None or not _gate_fits(fusion, mlp):
        return []
    return [getattr(mlp, name) for name in fusion.family.mlp_inputs]


def mlp_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs or not _gate_fits(fusion, self):
        return fusion.stock(self, *args, **kwargs)
    return _gate(fusion, self, [getattr(self, name)(*args) for name in fusion.family.mlp_inputs])


def _whole_mlp(
    family: Family, layer: Any, x: Tensor, branch: Tensor, inputs: Sequence[Any]
) -> Tensor | None:
    """The layer's result from x + branch, if one op can run its MLP, whose `inputs` are given."""
    if len(inputs) != 2:
        return None
    norm, mlp = getattr(layer, family.mlp_norm), layer.mlp
    linears = [*inputs, mlp.down_proj]
    found = _before_layers(norm, x, branch, linears)
    if found is None or any(linear.bias is not None for linear in linears):
        return None
    gain, options, dtype = found
    weights = [linear.weight for linear in linears]
    if weights[0].shape != weights[1].shape:  # the stock product would broadcast
        return None
    adds = not (family.after_mlp or family.branch_scale)
    adds = adds and x.dtype in (dtype, torch.float32) and len(weights[2]) == x.shape[-1]
    layers = Layers(GatedMlp, weights, (mlp._corekernels.detail.activation,), adds)
    y, *total = normalise_then(x, branch, gain, options, layers, dtype)
    return y if adds else total[0] + _branch(layer, family, y, family.after_mlp)


def _gate(fusion: Fusion, mlp: Any, projected: Sequence[Tensor]) -> Tensor:
    """The rest of an MLP, after the projections of its input."""
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
    down = mlp.down_proj
    if not (supported(gate, up) and gate.dtype == up.dtype and gate.shape == up.shape):
        return down(getattr(mlp, fusion.family.activation)(gate) * up)
    if worthwhile([down]):
        return gate_and_project(fusion.detail.op, gate, up, down)
    return down(fusion.detail.op(gate, up))


def attention_inputs(attention: Any) -> list[Any]:
    """The projections of an attention's input, if we may run them and pass it their results."""
    fusion = fusion_of(attention, "RoPE", called=True)
    if fusion is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return []
    # The attention function would get an Overlay for the module, which others' code could notice.
    name = attention.config._attn_implementation
    attend = ALL_ATTENTION_FUNCTIONS.get(name) or fusion.detail.eager
    if package_of(attend) not in ("transformers", "corekernels"):
        return []
    return [getattr(attention, name) for name in fusion.family.attention_inputs]


def _head_norms(fusion: Fusion, attention: Any, x: Tensor) -> tuple[Any, Any, float] | None:
    """The weights of the q and k norms and their epsilon, if `qkv_projection` can run them."""
    if not fusion.detail.normed:
        return None, None, 0.0
    q, k = (_plain_norm(getattr(attention, name), x, (attention.head_dim,)) for name in HEAD_NORMS)
    if not (q and k and q[1] == k[1]):
        return None
    weights, offset = (q[0], k[0]), q[1]["offset"]
    if offset:
        return offset + weights[0].float(), offset + weights[1].float(), q[1]["eps"]
    keeps = torch.is_autocast_enabled(x.device.type) or q[0].dtype == k[0].dtype == x.dtype
    return (*weights, q[1]["eps"]) if keeps else None


def _whole_heads(
    norm: Any, x: Tensor, attention: Any, linears: Sequence[Any], tables: Any
) -> Sequence[Tensor] | None:
    """The rotated q and k, v, and x, if one op can make them from the norm of x."""
    fusion = attention._corekernels if len(linears) == 3 else None
    found = fusion and fusion.detail.rotated and _before_layers(norm, x, None, linears)
    if not (fusion and found and x.ndim == 3 and type(tables) is tuple and len(tables) == 2):
        return None
    width = attention.head_dim
    if not fusion.detail.turns_whole_heads(*tables, (*x.shape[:2], width)):
        return None
    norms = _head_norms(fusion, attention, x)
    if norms is None or any(len(linear.weight) % width for linear in linears):
        return None
    weights, biases = zip(*((linear.weight, linear.bias) for linear in linears), strict=True)
    arrays = (*weights, *tables, *biases, *norms[:2])
    layers = Layers(QkvProjection, arrays, (width, float(norms[2]), None))
    return normalise_then(x, None, *found[:2], layers, found[2])


def attention_forward(
    fusion: Fusion,
    self: Any,
    *args: Any,
    _projected: Sequence[Tensor] = (),
    _heads: Sequence[Tensor] = (),
    **kwargs: Any,
) -> Any:
    """The class's own forward around our RoPE and attention, so that caches stay its business.

    It may get the projections of its input, or even the finished `_heads`.
    """
    names, forward = fusion.family.attention_inputs, fusion.detail.forward
    known = choosing_ours(self) if type(kwargs.get("attention_mask")) is Visibility else {}
    if _heads:
        known |= {name: lambda _, y=y: y for name, y in zip(names, _heads, strict=True)}
        known |= dict.fromkeys(HEAD_NORMS if fusion.detail.normed else (), lambda y: y)
        forward = fusion.detail.rotated
    elif _projected:
        x, pairs = kwargs["hidden_states"], zip(names, _projected, strict=True)
        known |= {name: _answer(x, y, getattr(self, name)) for name, y in pairs}
    return forward(Overlay(self, known) if known else self, *args, **kwargs)


def _answer(x: Tensor, y: Tensor, linear: nn.Module) -> Forward:
    """A linear layer whose result for x is known."""
    return lambda given: y if given is x else linear(given)


def _branch(layer: Any, family: Family, x: Tensor, after: str | None) -> Tensor:
    x = getattr(layer, after)(x) if after else x
    return x * getattr(layer, family.branch_scale) if family.branch_scale else x


def _layer(family: Family, self: Any, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    attention, mlp = self.self_attn, self.mlp
    linears = attention_inputs(attention)
    norm, tables = self.input_layernorm, kwargs.get("position_embeddings")
    if heads := _whole_heads(norm, hidden_states, attention, linears, tables):
        *kwargs["_heads"], residual = heads
        x = residual  # only its shape is read
    else:
        residual, x, projected = _enter(norm, hidden_states, None, linears)
        if projected:
            kwargs["_projected"] = projected
    x, _ = attention(hidden_states=x, **kwargs)
    x = _branch(self, family, x, family.after_attention)

    linears = mlp_inputs(mlp) if torch.is_grad_enabled() else []
    if (whole := _whole_mlp(family, self, residual, x, linears)) is not None:
        return whole
    residual, x, projected = _enter(getattr(self, family.mlp_norm), residual, x, linears)
    x = _gate(mlp._corekernels, mlp, projected) if projected else mlp(x)
    return residual + _branch(self, family, x, family.after_mlp)


def layer_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    defaults = fusion.detail
    renamed = "past_key_values" in kwargs and "past_key_values" not in defaults
    # The order of the other arguments depends on the family.
    if len(args) != 1 or renamed or getattr(self, "_can_checkpoint_with_cache", False):
        return type(self).forward(self, *args, **kwargs)
    kwargs = {**defaults, **kwargs}
    checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
    if not (CHECKPOINTS_IN_FORWARD and checkpointed):
        return _layer(fusion.family, self, *args, **kwargs)
    # The second pass would write to a cache again.
    no_cache = {"use_cache": False, "cache": None, "past_key_values": None}
    kwargs = {name: no_cache.get(name, value) for name, value in kwargs.items()}
    layer = functools.partial(_layer, fusion.family, self, **kwargs)
    return self._gradient_checkpointing_func(layer, *args)
