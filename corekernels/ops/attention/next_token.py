"""All that lies between a generating model's projections, for one new token in each sequence."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array, Spec

from .attention import AXES, Attention
from .cache import kv_cache_append
from .launch import launch
from .qk_norm_rope import qk_norm_rope


def suits(heads: int, kv_heads: int, dim: int, dtype: str) -> bool:
    """Whether any card has room for four warps, with eight lanes for each head of a group."""
    return 0 < heads <= 14 * kv_heads and dim % 8 == 0 and dim <= 128 and dtype != "float32"


@dataclass(frozen=True)
class NextToken(Op):
    eps: float
    window: int | None

    name = "_attend_next_token"
    inputs = ("qkv", "rotary", "k_cache", "v_cache", "ends", "norms")
    optional = ("norms",)
    mutates = ("k_cache", "v_cache")
    results = ("out",)
    reads_indices = True

    @property
    def _attention(self) -> Attention:
        return Attention(
            causal=True,
            window=self.window,
            window_ahead=self.window,
            scale=None,
            softcap=None,
            splits=None,
            return_lse=False,
            cached=True,
        )

    def _attended(self, t: Arrays, q: Array, **outputs: Array) -> Arrays:
        given = {"q": q, "k": t.k_cache, "v": t.v_cache, "lengths": t.ends, "needs": ()}
        return Arrays(**dict.fromkeys((*Attention.inputs, "lse", "stats")) | given | outputs)

    def check(self, t: Arrays) -> Outputs:
        checks.array("qkv", t.qkv, axes="batch, heads, dim")
        checks.array("k_cache", t.k_cache, axes=AXES)
        checks.array("v_cache", t.v_cache, shape=t.k_cache.shape, why="like k_cache")
        (batch, heads, dim), why = t.qkv.shape, "to match qkv"
        checks.array("rotary", t.rotary, dtypes=("float32",), shape=(batch, 2, dim), why=why)
        checks.array("norms", t.norms, shape=(2, dim), why=why)
        q = Spec((batch, 1, heads - 2 * t.k_cache.shape[2], dim), t.qkv.dtype)
        if not suits(q.shape[2], t.k_cache.shape[2], dim, q.dtype):
            raise ValueError(f"qkv of shape {t.qkv.shape} in {q.dtype} needs the separate ops")
        return self._attention.check(self._attended(t, q))

    def forward(self, p: Plan, t: Arrays) -> None:
        if not (t.k_cache.aligned and t.v_cache.aligned):
            raise ValueError("the rows of the caches must start on 16 bytes")
        arrays = self._attended(t, t.out.read_only(), out=t.out)  # of q, only the shape is read
        more = {name: getattr(t, name) for name in self.inputs if name != "ends"}
        launch(p, arrays, self._attention.rules(arrays), None, eps=self.eps, **more)

    def forward_numpy(self, t: Arrays) -> None:
        heads = t.out.shape[2]
        q, k, v = np.split(t.qkv[:, None], [heads, heads + t.k_cache.shape[2]], 2)
        tables, norms = (t.rotary[:, :1], t.rotary[:, 1:]), () if t.norms is None else t.norms
        q, k = qk_norm_rope(q, k, *tables, *norms, q_eps=self.eps, k_eps=self.eps)
        kv_cache_append(k, v, t.k_cache, t.v_cache, t.ends - 1)
        self._attention.forward_numpy(self._attended(t, q, out=t.out))


def _attend_next_token(
    qkv: Array,
    rotary: Array,
    k_cache: Array,
    v_cache: Array,
    ends: Array,
    norms: Array | None = None,
    *,
    eps: float = 0.0,
    window: int | None = None,
) -> Array:
    """`qk_norm_rope`, `kv_cache_append` and `attention` in one launch.

    All but `qkv` may be read while earlier kernels run, so none of those may write them.

    Args:
        qkv: Shape (batch, heads + 2 kv_heads, dim).
        rotary: Shape (batch, 2, dim): the cosines, then the sines, each with two equal halves.
        ends: Each sequence's length with the new token.
        norms: Shape (2, dim): the weights for q and for k.
    """
    options = NextToken.options(eps=eps, window=window)
    return call(NextToken, (qkv, rotary, k_cache, v_cache, ends, norms), options)[0]
