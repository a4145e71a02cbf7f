"""The router of a mixture of experts."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import corekernels as ck

from ._binding import Fusion, supported
from ._probes import Operators, Probe, first_form, numbers, require_same

_OPERATORS = ["mm", "addmm", "_softmax", "sigmoid", "topk", "gather", "sum", "add", "mul", "div"]
_OPERATORS += ["div_", "zeros_like", "scatter_", "masked_fill", "bitwise_not", "eq"]
_TOKENS, _WIDTH = 256, 64


class Router(NamedTuple):
    options: dict[str, Any]
    """Those of `moe_route`."""
    biased: bool
    steering: str | None
    """The name of the bias that only steers the choice."""
    wide_product: bool = False
    wide_logits: bool = False
    wide_weights: bool = False
    """Whether these are float32 for any input. Autocast still narrows the product."""
    stops_autocast: bool = False


def _router_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    form: Router = fusion.detail
    bias = self.bias if form.biased else None
    steering = getattr(self, form.steering) if form.steering else None
    usual = len(args) == 1 and not kwargs and supported(*args, self.weight, bias, steering)
    if not usual or (form.biased and args[0].ndim != 2):
        return fusion.stock(self, *args, **kwargs)
    arrays: Any = (args[0].reshape(-1, args[0].shape[-1]), self.weight, bias)
    arrays = [t.float() if form.wide_product and t is not None else t for t in arrays]
    if form.stops_autocast:
        with torch.autocast(args[0].device.type, enabled=False):
            logits = F.linear(*arrays)
    else:
        logits = F.linear(*arrays)
    logits = logits.float() if form.wide_logits and not form.wide_product else logits
    steering = steering if steering is None else steering.detach()
    weights, ids = ck.moe_route(logits, bias=steering, **form.options)
    narrow = args[0].dtype if form.wide_logits else logits.dtype
    return logits, weights if form.wide_weights else weights.to(narrow), ids.long()


def _routings(probe: Probe, operators: Operators, top_k: int) -> list[dict[str, Any]]:
    """The options that its operators, and the attributes which it read, could stand for.

    A limit on groups may change the experts of too few tokens to show, so its `topk` decides.
    """
    choices = [given[:2] for name, given, _ in operators.calls if name == "topk"]
    limits = [(x.shape[1], k) for x, k in choices[:-1] if x.ndim == 2 and k < x.shape[1]]
    scorings: list[dict[str, Any]] = [{"scoring": "softmax"}, {"scoring": "sigmoid"}]
    if limits:
        scorings = [{"scoring": "sigmoid", "groups": limits[0][0], "top_groups": limits[0][1]}]
    scales = {1.0, *(probe.reads[name,] for name in probe.floats())}
    forms = itertools.product(scorings, (True, False), scales)
    return [{"top_k": top_k, "renormalize": r, "scale": s, **each} for each, r, s in forms]


def _tokens(hidden: int) -> Tensor:
    """Their logits stay near 1 at any width. A saturated softmax would hide a renormalisation."""
    width = min(hidden, _WIDTH)
    x = numbers(_TOKENS, width).flip(0, 1) * 3 * width**-0.5
    return F.pad(x, (0, hidden - width))


def _widths(probe: Probe, spy: Any, x: Tensor) -> list[bool]:
    """Whether the product, the logits and the weights are float32."""
    with Operators() as operators:
        logits, weights, _ = probe.bare(spy, x)
    (product,) = (made for name, _, made in operators.calls if name in ("mm", "addmm"))
    return [each.dtype == torch.float32 for each in (product, logits, weights)]


def recognise(probe: Probe) -> Fusion:
    x, spy = _tokens(probe.module.weight.shape[1]), probe.spy()
    with Operators() as operators:
        stock = probe.bare(spy, x)
    operators.require_only(*_OPERATORS)
    steering = min(probe.tensors.keys() - {"weight", "bias"}, default=None)

    def fusion(form: Router) -> Fusion:
        return probe.fusion("routers", _router_forward, form, settings=probe.settings())

    def spread(logits: Tensor, weights: Tensor, ids: Tensor) -> Any:
        return logits, torch.zeros_like(logits).scatter(1, ids, weights)

    def same(form: Router) -> None:
        require_same(spread(*_router_forward(fusion(form), spy, x)), spread(*stock))

    routings = _routings(probe, operators, stock[2].shape[-1])
    form = first_form([Router(each, "bias" in probe.tensors, steering) for each in routings], same)
    narrow = {n: t.bfloat16() for n, t in probe.tensors.items() if n != steering}
    spy = probe.spy(**narrow, training=False)
    product, logits, weights = _widths(probe, spy, x[:2].bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        stops = _widths(probe, probe.spy(), x[:2])[0]
    return fusion(
        form._replace(
            wide_product=product, wide_logits=logits, wide_weights=weights, stops_autocast=stops
        )
    )
