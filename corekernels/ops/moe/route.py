"""Top-k routing: from a router's logits to each token's experts and their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from corekernels.ops.shared.host import f32, put, row_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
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

    name = "moe_route"
    inputs = row_wise = ("logits",)
    results = ("weights", "ids")
    metrics = ("ids",)

    def check(self, t: Arrays) -> Outputs:
        checks.array("logits", t.logits, axes="..., experts")
        checks.number("the number of experts", t.logits.shape[-1], most=MAX_EXPERTS)
        checks.number("top_k", self.top_k, least=1, most=t.logits.shape[-1])
        shape = (*t.logits.shape[:-1], self.top_k)
        return {"weights": Spec(shape, "float32"), "ids": Spec(shape, "int32")}

    def forward(self, p: Plan, t: Arrays) -> None:
        tokens = math.prod(t.logits.shape[:-1])
        p.launch(
            _kernel("moe_route"),
            ceil_div(tokens, _WARPS),
            32 * _WARPS,
            logits=t.logits.merged(keep=1),
            weights=t.weights.merged(keep=1),
            ids=t.ids.merged(keep=1),
            tokens=tokens,
            experts=t.logits.shape[-1],
            top_k=self.top_k,
            RENORMALIZE=self.renormalize,
        )

    def forward_numpy(self, t: Arrays) -> None:
        logits = f32(t.logits)
        ids = np.lexsort((-logits, ~np.isnan(logits)))[..., : self.top_k]
        scores = np.exp(logits - logits.max(-1, keepdims=True))
        chosen = np.take_along_axis(scores, ids, -1)
        put(t.weights, chosen / row_sum(chosen if self.renormalize else scores))
        put(t.ids, ids)


def moe_route(
    logits: Array,
    *,
    top_k: int,
    renormalize: bool = True,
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
        out: Where to write (weights, ids).

    Returns:
        (weights, ids) of shape (..., top_k), in float32 and int32, as `moe` takes them.

    Example:
        >>> moe_route(np.float32([[0, 3, -1, 3]]), top_k=2)
        (array([[0.5, 0.5]], dtype=float32), array([[1, 3]], dtype=int32))
    """
    found = call(MoeRoute, (logits,), (top_k, renormalize), out)
    return found[0], found[1]
