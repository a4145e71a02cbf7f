"""Delta-rule layers: the class's own forward around our convolution and recurrence."""

from __future__ import annotations

import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import corekernels as ck

from ._binding import Fusion, Overlay, supported
from ._linears import linear_children
from ._probes import Operators, Probe, Submodules, numbers, passes, require_same
from ._watch import (
    Forward,
    Unrecognised,
    function_of,
    globals_of,
    home_of,
    names_in,
    original,
    with_globals,
)

_CONVOLUTION, _AROUND_IT = "causal_conv1d_fn", "causal_conv1d_forward"
_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
OFFSETS = "cu_seq_lens_q"


class Form(NamedTuple):
    forward: Forward
    """The class's, around our ops."""
    token_wise: bool
    """Whether only those ops mix tokens, and it hands them the offsets of packed sequences."""


def _convolution(stock: Forward) -> Forward:
    def convolve(
        x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **more: Any
    ) -> Tensor:
        offsets = more.get(OFFSETS)
        packed = offsets is None and more.get("seq_idx") is not None
        usual = activation in (None, "silu", "swish") and more.get("dilation", 1) == 1
        if packed or not (usual and supported(x, weight, bias) and weight.shape[-1] <= 32):
            return stock(x, weight, bias, activation=activation, **more)
        y, _ = ck.causal_conv(
            x.transpose(1, 2), weight, bias, cu_seqlens=offsets, activation=activation and "silu"
        )
        return y.transpose(1, 2)

    return convolve


def _rule(stock: Forward) -> Forward:
    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **more: Any) -> Any:
        state = more.get("initial_state")
        if not (
            supported(q, k, v, g, beta, state)
            and q.dtype == k.dtype == v.dtype
            and q.shape[-1] <= 256
        ):
            return stock(q, k, v, g=g, beta=beta, **more)
        y, state = ck.linear_attention(
            q,
            k,
            v,
            g,
            beta,
            state=state if state is None else state.float(),
            cu_seqlens=more.get("cu_seqlens"),
            qk_l2norm=bool(more.get("use_qk_l2norm_in_kernel")),
            scale=more.get("scale"),
        )
        return y, state if more.get("output_final_state") else None

    return run


def _forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    known = linear_children(self, fusion)
    return fusion.detail.forward(Overlay(self, known) if known else self, *args, **kwargs)


def _checked(home: Any, name: str, make: Any, *args: Any, **kwargs: Any) -> Forward:
    """Our stand-in for a function, whose own code is transformers' version in plain torch."""
    stock = getattr(home, name)
    if not original(stock):
        raise Unrecognised(f"something else has replaced {name}")
    require_same(
        make(stock)(*args, **kwargs), inspect.unwrap(function_of(stock))(*args, **kwargs), 1e-4
    )
    return make(stock)


def _check_apart(probe: Probe, forward: Forward) -> None:
    """A token's result depends on no later token, and on no other sequence."""
    parts: dict[str, Any] = Submodules(probe.module, Operators()).stand_ins
    parts["conv1d"] = SimpleNamespace(weight=numbers(*probe.module.conv1d.weight.shape), bias=None)
    spy, x = probe.spy(**parts | {"norm": lambda y, z: y * z.cos()}, layer_idx=0), numbers(1, 5, 8)
    apart = [forward(spy, each) for each in x.split([2, 3], 1)]
    require_same(forward(spy, x, **{OFFSETS: torch.tensor([0, 2, 5])}), torch.cat(apart, 1), 1e-3)
    require_same(forward(spy, x)[:, :2], apart[0], 1e-3)


def recognise(probe: Probe) -> Fusion:
    home, used = home_of(probe.bare), names_in(probe.bare)
    if _RULES[0] not in used:
        raise Unrecognised(f"its forward does not call {_RULES[0]}")
    (q, k, v), (g, beta) = numbers(3, 1, 5, 2, 4), numbers(2, 1, 5, 2).sigmoid()
    options = {"initial_state": numbers(1, 2, 4, 4), "use_qk_l2norm_in_kernel": True}
    options |= {"g": -g, "beta": beta, "output_final_state": True}
    ours = {
        name: _checked(home, name, _rule, q, k, v, **options) for name in _RULES if name in used
    }
    arrays = numbers(1, 3, 5), numbers(3, 4), numbers(3)
    convolution = {
        _CONVOLUTION: _checked(home, _CONVOLUTION, _convolution, *arrays, activation="silu")
    }
    watch = globals_of(probe.bare)
    if _CONVOLUTION in used:
        ours |= convolution
    elif _AROUND_IT in used:
        around = function_of(getattr(home, _AROUND_IT))
        ours[_AROUND_IT], watch = with_globals(around, convolution), watch + globals_of(around)
    apart = passes(_check_apart, probe, with_globals(probe.bare, ours))
    form = Form(with_globals(probe.kind.forward, ours), apart)
    return probe.fusion("linear attention", _forward, form, watch, probe.settings())
