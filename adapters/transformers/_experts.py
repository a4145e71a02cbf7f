"""Mixtures of experts: the experts, and the block that joins them to their router."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import corekernels as ck
from corekernels.adapters.torch._deferred import DEFERRING, op_for
from corekernels.adapters.torch._internals import children_of
from corekernels.ops.moe.experts import Moe
from corekernels.ops.shared.fp8 import KEPT

from ._activation import Gate, gate_for
from ._ahead import compile_backward, compile_forward, is_new
from ._binding import Fusion, fusion_of, supported
from ._chains import casts_of, may_chain, needs_of, run_keeping_casts
from ._linears import autocast_dtype
from ._probes import Operators, Probe, Submodules, first_form, numbers, require_same

_STOCK = (None, "auto", "eager", "grouped_mm", "batched_mm")
_WEIGHTS, _BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_IN_OP = ("w_gate", "w_down", "gate_bias", "down_bias")
_TOKENS = 256  # any count has the same kernels


class Experts(NamedTuple):
    gate: Gate | None
    """That of `act_fn`, or None for gpt-oss's."""
    biased: bool
    interleaved: bool
    transposed: bool

    def fits(self, experts: Any) -> bool:
        return self.gate is None or self.gate.fits(experts.act_fn)

    def options(self, fp8: bool) -> dict[str, Any]:
        activation = self.gate.activation if self.gate else "clamped_silu"
        layout = {"interleaved": self.interleaved, "transposed": self.transposed}
        return {"activation": activation, "fp8": fp8, **layout}

    def parameters(self, experts: Any) -> dict[str, Any]:
        """By their names in `moe`."""
        names = zip(_IN_OP, _WEIGHTS + _BIASES * self.biased)
        return {own: getattr(experts, name) for own, name in names}


def experts_obstacle(experts: Any) -> str | None:
    if getattr(experts, "_is_expert_parallel", False) or hasattr(experts, "_hf_tp_plan"):
        return "the experts are split over devices"
    name = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    return None if name in _STOCK else f"experts_implementation is {name!r}"


def _mix(
    form: Experts,
    experts: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    fusion: Fusion | None = None,
) -> Tensor | None:
    parameters = form.parameters(experts)
    arrays = list(parameters.values())
    if not supported(x, weights, *arrays) or not form.fits(experts) or ids.shape != weights.shape:
        return None
    given = x
    if dtype := autocast_dtype(x):
        x, *arrays = (each.to(dtype) for each in (x, *arrays))
    if any(each.dtype != x.dtype for each in arrays):
        return None
    named: Any = {"x": x, "routing_weights": weights, "expert_ids": ids, "w_up": None}
    named |= dict(zip(parameters, arrays, strict=True))
    options = form.options(bool(fusion and fusion.fp8))
    if fusion and may_chain(x):
        if fusion.keeps_casts:
            for own, name in zip(_IN_OP, _WEIGHTS):
                named[own + KEPT] = casts_of(experts, name)
            return run_keeping_casts(Moe, Moe.options(**options), named).to(given.dtype)
        if needs := needs_of(Moe, named):
            inputs, packed = [named.get(name) for name in Moe.inputs], Moe.options(**options)
            with compile_backward(op := op_for(packed, named), packed, needs, inputs):
                if op is DEFERRING.op:
                    return DEFERRING.apply(packed, needs, inputs)[0].to(given.dtype)
                return ck.moe(**named, **options).to(given.dtype)
    return ck.moe(**named, **options).to(given.dtype)


def compile_experts(stack: Any) -> contextlib.ExitStack:
    """Start on the last layer's experts, which would otherwise wait for attention's kernels."""
    compiling = contextlib.ExitStack()
    if not (torch.is_grad_enabled() and is_new((Experts, type(stack)))):
        return compiling
    for experts in (module for layer in stack.layers[-1:] for module in layer.modules()):
        if not (fusion := fusion_of(experts, "experts")) or fusion.fp8:
            continue
        form, named = fusion.detail, fusion.detail.parameters(experts)
        if not (supported(*named.values()) and may_chain(weight := named["w_gate"])):
            continue
        x = weight.new_empty(_TOKENS, weight.shape[2 - form.transposed], requires_grad=True)
        ids = weight.new_empty(_TOKENS, 2, dtype=torch.int64)
        named |= {"x": x, "routing_weights": x[:, :2].clone(), "expert_ids": ids}
        options, needs = Moe.options(**form.options(False)), needs_of(Moe, named)
        inputs = [named.get(name) for name in Moe.inputs]
        op = op_for(options, named)
        compiling.enter_context(compile_forward(op, options, needs, inputs))
        compiling.enter_context(compile_backward(op, options, needs, inputs))
    return compiling


def _experts_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    usual = len(args) == 3 and not kwargs and not experts_obstacle(self)
    y = _mix(fusion.detail, self, args[0], args[1], args[2], fusion) if usual else None
    return fusion.stock(self, *args, **kwargs) if y is None else y


def recognise_experts(probe: Probe) -> Fusion:
    module, count = probe.module, len(probe.module.gate_up_proj)
    gate = gate_for(module.act_fn) if "act_fn" in children_of(module) else None
    biased = getattr(module, _BIASES[0], None) is not None
    # Its rows run from small to so large that they meet any clamp.
    x = numbers(4, 8) * torch.tensor([[0.1], [1.0], [10.0], [1000.0]])
    given = x, torch.tensor([[0, 1], [1, 0], [0, 1], [1, 0]]) * (count - 1), numbers(4, 2)
    sizes = {"hidden_size": 8, "hidden_dim": 8, "intermediate_size": 3, "intermediate_dim": 3}

    def same(form: Experts) -> None:
        order = -1 if form.transposed else 1
        shapes = ((6, 8)[::order], (8, 3)[::order], (6,), (8,))
        small = {
            n: numbers(count, *shape) for n, shape in zip(_WEIGHTS + _BIASES, shapes, strict=True)
        }
        spy = probe.spy(**small, **sizes, act_fn=getattr(module, "act_fn", None))
        with Operators():
            stock = probe.bare(spy, *given)
        size = stock.abs().amax(1, True)
        require_same(_mix(form, spy, *given) / size, stock / size, 1e-4)

    layouts = itertools.product((False, True), repeat=2)
    form = first_form([Experts(gate, biased, *layout) for layout in layouts], same)
    return probe.fusion("experts", _experts_forward, form, settings=probe.settings())


def _block_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    return fusion.stock(self, *args, **kwargs)


def recognise_block(probe: Probe) -> Fusion:
    """It keeps its own forward. The fusion only vouches that this treats each token alone."""
    operators, x = Operators(), numbers(2, 3, 8)
    parts = Submodules(probe.module, operators).stand_ins
    parts["experts"] = operators.unseen(lambda x, ids, weights: x.cos() * weights.sum(-1, True))
    for name in {"gate", "router"} & parts.keys():
        parts[name] = operators.unseen(lambda x: (x.reshape(-1, 8).sin(),) * 3)
    with operators:
        found = [probe.bare(probe.spy(**parts), each) for each in (x, x.flip(0).view(1, 6, 8))]
    operators.require_only("add", "mul", "sigmoid", "flip")
    first, second = (y[0] if isinstance(y, tuple) else y for y in found)
    require_same(first.flip(0).reshape(1, 6, 8), second)
    return probe.fusion("expert blocks", _block_forward, None, settings=probe.settings())
