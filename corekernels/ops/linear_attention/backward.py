"""Plans the backward of linear attention."""

from __future__ import annotations

from typing import Any

from corekernels.ops.shared.copy import copy
from corekernels.ops.shared.rows import column_sum
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View, ceil_div

from .chunked import CHUNK, gradient_stages, plan_chunked_backward
from .sequences import Sequences

_kernel = kernels(__file__, "recurrent_backward.cu")

_SHARED = 12 << 10


def _recurrent(p: Plan, t: Arrays, sequences: Sequences, arguments: dict[str, Any]) -> None:
    (heads, dv), dk = t.v.shape[2:], t.k.shape[3]
    blocks = min(sequences.count * heads, p.device.multiprocessors)
    shares = t.dbonus and p.empty((sequences.count, heads * dk), "float32")
    p.launch(
        _kernel("linear_attention_recurrent_backward"),
        blocks,
        512,
        shared=_SHARED,
        SHARED=_SHARED,
        kept=p.empty((sequences.slots(CHUNK), heads, dk * dv), "float32"),
        recent=p.empty((blocks, min(CHUNK, sequences.length + 1), dk * dv), "float32"),
        dbonus=shares,
        sequences=sequences.count,
        **{
            name: getattr(t, name)
            for name in ("q", "k", "v", "dy", "state", "dfinal_state", "dstate")
        },
        **sequences.arguments,
        **arguments,
    )
    if shares:
        column_sum(p, shares, t.dbonus)


def _sum_over_group(p: Plan, parts: View, out: View) -> None:
    rows, width = out.size // out.shape[3], out.shape[3]
    parts = parts.reshape(rows, parts.shape[2] // out.shape[2], width).read_only()
    blocks = ceil_div(rows * ceil_div(width, 8), 256)
    p.launch(_kernel("sum_over_group"), blocks, 256, parts=parts, out=out.reshape(rows, width))


def plan_backward(p: Plan, t: Arrays, rule: dict[str, Any]) -> None:
    if not t.v.size:
        for out in filter(None, (t.dq, t.dk, t.dgate, t.dbeta, t.dbonus)):
            copy(p, None, out)
        if t.dstate:
            copy(p, t.dfinal_state, t.dstate)
        return
    if t.dy is None:
        t.dy = p.empty(t.v.shape, t.v.dtype)
        copy(p, None, t.dy)
    if t.dbeta and not rule["beta"]:
        copy(p, None, t.dbeta)
    shared, shape = rule["group"] > 1, (*t.v.shape[:3], t.k.shape[3])
    dq, dk = (out if out and not shared else p.empty(shape, t.q.dtype) for out in (t.dq, t.dk))
    outs = {"dq": dq, "dk": dk, "dv": t.dv or p.empty(t.v.shape, t.v.dtype), "dgate": t.dgate}
    outs["dbeta"] = rule["beta"] and t.dbeta
    sequences = Sequences.checked(p, t.cu_seqlens, *outs.values())
    if stages := gradient_stages(p, t, rule):
        plan_chunked_backward(p, t, sequences, rule, outs, stages)
    else:
        _recurrent(p, t, sequences, rule | outs)
    for parts, out in ((dq, t.dq), (dk, t.dk)):
        if out and shared:
            _sum_over_group(p, parts, out)
