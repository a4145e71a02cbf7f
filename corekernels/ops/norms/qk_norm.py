"""RMSNorm of the queries and the keys, in one launch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import f32, put, row_mean
from corekernels.ops.shared.rows import choose_layout
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, View, ceil_div

_kernel = kernels(__file__, "qk_norm.cu")


def _rows(view: View) -> View:
    """(tokens, heads, width) even if the first two merge, so one token needs no other kernel."""
    rows = view.merged(keep=1)
    return rows[None] if rows.ndim == 2 else rows


@dataclass(frozen=True)
class QkNorm(Op):
    eps: float

    name = "qk_norm"
    inputs = ("q", "k", "q_weight", "k_weight")
    results = ("q_out", "k_out")
    in_place = {"q_out": ("q",), "k_out": ("k",)}

    def check(self, t: Arrays) -> Outputs:
        checks.array("q", t.q, axes="..., width")
        checks.array("k", t.k, axes="..., width", dtypes=(t.q.dtype,))
        checks.per_column("q_weight", t.q_weight, t.q, "q")
        checks.per_column("k_weight", t.k_weight, t.k, "k")
        checks.number("eps", self.eps, least=0)
        return {"q_out": t.q, "k_out": t.k}

    def forward(self, p: Plan, t: Arrays) -> None:
        vec = VECTOR_BYTES // t.q.itemsize
        sides = {"q": (t.q, t.q_weight, t.q_out), "k": (t.k, t.k_weight, t.k_out)}
        layouts = {
            name: choose_layout(
                max(1, ceil_div(x.shape[-1], vec)), "hold", 4 + vec * w.itemsize // 4, False, 1
            )
            for name, (x, w, _) in sides.items()
        }
        threads = max(layout.threads for layout in layouts.values())
        resident = min(layout.threads * layout.occupancy for layout in layouts.values())
        arguments: dict[str, Any] = {}
        blocks = {}
        for name, (x, weight, y) in sides.items():
            layout, cols = layouts[name], x.shape[-1]
            rows = math.prod(x.shape[:-1]) if cols else 0
            blocks[name] = ceil_div(rows, threads // layout.lanes)
            if cols % vec or not (x.aligned and y.aligned):  # shifted loads need more registers
                resident = min(resident, 768)
            arguments |= {
                name: _rows(x),
                f"{name}_weight": weight,
                f"{name}_out": _rows(y),
                f"{name}_rows": rows,
                f"{name}_inverse": 1 / max(cols, 1),
                f"{name.upper()}_LANES": layout.lanes,
                f"{name.upper()}_ITEMS": layout.items,
                f"{name.upper()}_STREAM": layout.stream,
                f"{name.upper()}_WHOLE": cols % vec == 0,
            }
        total = sum(blocks.values())
        p.launch(
            _kernel("qk_norm"),
            total,
            threads,
            shared=2 * threads,
            occupancy=max(1, resident // threads),
            VEC=vec,
            eps=self.eps,
            k_share=ceil_div(blocks["k"] << 32, max(total, 1)),
            **arguments,
        )

    def forward_numpy(self, t: Arrays) -> None:
        for x, weight, y in ((f32(t.q), t.q_weight, t.q_out), (f32(t.k), t.k_weight, t.k_out)):
            put(y, x * (1 / np.sqrt(row_mean(x * x) + np.float32(self.eps))) * f32(weight))


def qk_norm(
    q: Array,
    k: Array,
    q_weight: Array,
    k_weight: Array,
    *,
    eps: float = 1e-6,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Apply `rms_norm` to the queries and to the keys, in one launch. It has no backward.

        rms_norm(q, q_weight), rms_norm(k, k_weight)

    Arrays of shape (tokens, heads, head_dim) are normalised head by head, and those of shape
    (tokens, heads * head_dim) across heads. They may be slices of one qkv buffer.

    Args:
        q, k: Of one dtype and any shapes. Each is normalised along its last axis.
        q_weight, k_weight: One value for each column of `q` and of `k`.
        eps: Keeps a row of zeros finite.
        out: Where to write the results. `(q, k)` normalises in place.

    Returns:
        Two arrays, with the shapes and dtype of `q` and `k`.

    Example:
        >>> q, k = np.float32([[1, 7]]), np.float32([[3]])
        >>> qk_norm(q, k, np.float32([5, 10]), np.float32([2]), eps=0)
        (array([[ 1., 14.]], dtype=float32), array([[2.]], dtype=float32))
    """
    found = call(QkNorm, (q, k, q_weight, k_weight), QkNorm.options(eps=eps), out)
    return found[0], found[1]
