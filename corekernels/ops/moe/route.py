"""Top-k routing: from a router's logits to each token's experts and their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, row_sum, sigmoid
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, ceil_div

_kernel = kernels(__file__, "route.cu")

MAX_EXPERTS = 8192
_WARPS = 4


@dataclass(frozen=True)
class MoeRoute(Op):
    top_k: int
    renormalize: bool
    scoring: str
    groups: int
    top_groups: int | None
    scale: float

    name = "moe_route"
    inputs = ("logits", "bias")
    optional = constants = ("bias",)
    row_wise = differentiable = ("logits",)
    results = ("weights", "ids")
    metrics = ("ids",)
    saves = ("logits", *results)

    def check(self, t: Arrays) -> Outputs:
        checks.array("logits", t.logits, axes="..., experts")
        experts = t.logits.shape[-1]
        checks.array("bias", t.bias, shape=(experts,), why="to match logits")
        checks.number("the number of experts", experts, most=MAX_EXPERTS)
        checks.one_of("scoring", self.scoring, ("softmax", "sigmoid"))
        checks.number("scale", self.scale, least=1e-30, most=1e30)
        checks.number("groups", self.groups, least=1, most=32)
        checks.number("top_groups", self.top_groups, least=1, most=self.groups)
        if self.scoring == "softmax" and (t.bias is not None or self.groups > 1):
            raise ValueError('bias and groups need scoring="sigmoid"')
        if self.groups > 1 and (experts % self.groups or experts < 2 * self.groups):
            raise ValueError(
                f"groups must cut {experts} experts into even parts of 2 or more, got {self.groups}"
            )
        allowed = experts // self.groups * (self.top_groups or self.groups)
        checks.number("top_k", self.top_k, least=1, most=allowed)
        shape = (*t.logits.shape[:-1], self.top_k)
        return {"weights": Spec(shape, "float32"), "ids": Spec(shape, "int32")}

    @property
    def _grouped(self) -> bool:
        return (self.top_groups or self.groups) < self.groups

    def _launch(self, p: Plan, name: str, t: Arrays, *more: str, **arguments: Any) -> None:
        tokens = math.prod(t.logits.shape[:-1])
        p.launch(
            _kernel(name),
            ceil_div(tokens, _WARPS),
            32 * _WARPS,
            tokens=tokens,
            experts=t.logits.shape[-1],
            top_k=self.top_k,
            scale=self.scale,
            RENORMALIZE=self.renormalize,
            SIGMOID=self.scoring == "sigmoid",
            **{each: getattr(t, each).merged(keep=1) for each in self.saves + more},
            **arguments,
        )

    def forward(self, p: Plan, t: Arrays) -> None:
        groups = {"groups": self.groups, "top_groups": self.top_groups, "GROUPED": self._grouped}
        self._launch(p, "moe_route", t, bias=t.bias, **groups)

    def backward(self, p: Plan, t: Arrays) -> None:
        self._launch(p, "moe_route_backward", t, "dweights", "dlogits")

    def _scores(self, logits: Floats) -> Floats:
        if self.scoring == "sigmoid":
            return sigmoid(logits)
        scores = np.exp(logits - logits.max(-1, keepdims=True))
        return scores / row_sum(scores)

    def _closed(self, keys: Floats) -> Floats:
        """Whether each expert is outside the token's groups."""
        size = keys.shape[-1] // self.groups
        sums = np.sort(keys.reshape(*keys.shape[:-1], self.groups, size))[..., -2:].sum(-1)
        places = np.argsort(np.argsort(-sums, kind="stable"))
        return np.repeat(places >= (self.top_groups or self.groups), size, -1)

    def forward_numpy(self, t: Arrays) -> None:
        logits, by_sigmoid = f32(t.logits), self.scoring == "sigmoid"
        scores = self._scores(logits)
        keys = scores + f32(t.bias) if by_sigmoid else logits
        ids = np.lexsort((-keys, ~np.isnan(keys), self._closed(keys)))[..., : self.top_k]
        chosen = np.take_along_axis(scores, ids, -1)
        total = row_sum(chosen) + np.float32(1e-20) if self.renormalize else 1
        put(t.weights, chosen / total * np.float32(self.scale))
        put(t.ids, ids)

    def backward_numpy(self, t: Arrays) -> None:
        logits, dot = f32(t.logits), row_sum(f32(t.dweights) * t.weights)
        own = t.weights * (t.dweights - (dot / np.float32(self.scale) if self.renormalize else 0))
        dlogits = np.zeros_like(logits)
        np.put_along_axis(dlogits, t.ids, own, -1)
        if self.scoring == "sigmoid":
            dlogits *= sigmoid(-logits)
        elif not self.renormalize:
            dlogits -= self._scores(logits) * dot
        put(t.dlogits, dlogits)


def moe_route(
    logits: Array,
    *,
    top_k: int,
    renormalize: bool = True,
    scoring: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Choose each token's experts from a router's logits.

        ids = the indices of the top_k largest logits;  weights = softmax(logits)[ids]

    Experts come in falling order, and among equal logits the lowest id first. A NaN ranks above
    every number and makes all its token's weights NaN.

    Args:
        logits: Shape (..., experts).
        top_k: How many experts each token gets.
        renormalize: Scale each token's weights to a sum of 1.
        scoring: With "sigmoid", as in DeepSeek-V3, the weights are `sigmoid(logits)[ids]`, and
            experts rank by that plus `bias`.
        bias: Shape (experts,). It only steers the choice, and gets no gradient.
        groups, top_groups: The experts form up to 32 even groups, and a token chooses within the
            `top_groups` whose best two sum highest.
        scale: Multiplies the weights last.
        out: Where to write (weights, ids).

    Returns:
        (weights, ids) of shape (..., top_k), in float32 and int32, as `moe` takes them.

    Example:
        >>> moe_route(np.float32([[0, 3, -1, 3]]), top_k=2)
        (array([[0.5, 0.5]], dtype=float32), array([[1, 3]], dtype=int32))
    """
    options = MoeRoute.options(
        top_k=top_k,
        renormalize=renormalize,
        scoring=scoring,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
    )
    found = call(MoeRoute, (logits, bias), options, out)
    return found[0], found[1]


moe_route_forward, moe_route_backward = explicit(MoeRoute, moe_route)
