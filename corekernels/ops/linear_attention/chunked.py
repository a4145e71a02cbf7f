"""Plans linear attention on the tensor cores: one kernel within chunks, then one across them."""

from __future__ import annotations

from typing import Any

from corekernels.ops.shared.copy import aligned
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import ceil_div, next_power_of_two

from .sequences import Sequences

_within = kernels(__file__, "within_chunks.cu")
_across = kernels(__file__, "across_chunks.cu")

CHUNK = COLUMNS = 64
WORKERS = COPIERS = 128
MAX_STAGES = 3
OCCUPANCY = {"head": 6, "channel": 3}
"""Blocks of each kernel within chunks that share a multiprocessor, for keys up to 128 wide."""

# The kernels assert that these sizes are those of their structs.
_TRIANGLE_BYTES, _FACTOR_BYTES, _SLAB_BYTES = 10 * 16 * 16 * 2, 4 * CHUNK, 4096 + 512


def _tile_bytes(cols: int) -> int:
    return CHUNK * (cols + 8) * 2


def plan_chunked(p: Plan, t: Arrays, sequences: Sequences, rule: dict[str, Any]) -> None:
    """`rule` holds the arguments that `rule.cuh` reads."""
    q, k, v = (aligned(p, x) for x in (t.q, t.k, t.v))
    (batch, length, heads, dv), dk = v.shape, k.shape[3]
    width, gate = max(next_power_of_two(dk), 32), rule["gate"]
    channels = rule["RWKV"] or (gate is not None and gate.ndim == 4)
    if channels:
        record = _TRIANGLE_BYTES + 4 * width
        shared = 2 * (_tile_bytes(width) + _FACTOR_BYTES + _SLAB_BYTES)
    else:
        record = (1 + rule["DELTA"]) * (_TRIANGLE_BYTES + _FACTOR_BYTES) + _FACTOR_BYTES + 16
        shared = _tile_bytes(max(width, 2 * CHUNK)) + _tile_bytes(width) + 4 * _FACTOR_BYTES
    records = p.empty((sequences.slots(CHUNK), heads, record), "uint8")
    common = {"DK": width, "CHANNELS": channels, "RECORD_BYTES": record, **sequences.arguments}
    common["WHOLE"] = dk == width and dv % 16 == 0

    arguments = {"q": q, "k": k, "records": records, "SHARED": shared, **rule, **common}
    if channels:
        q, k = (p.empty((batch, length, heads, width), v.dtype) for _ in "qk")
        arguments |= {"decayed_q": q, "decayed_k": k}
        if gate is not None and gate.ndim == 3:
            arguments["gate"] = gate[..., None].broadcast_to((*gate.shape, dk))
    kind = "channel" if channels else "head"
    p.launch(
        _within(f"linear_attention_{kind}_gates"),
        records.shape[0] * heads,
        128,
        shared=shared,
        occupancy=OCCUPANCY[kind] if width <= 128 else 3,
        **arguments,
    )

    # With few blocks, each hides its own latency. With many, two share a multiprocessor.
    parts = ceil_div(dv, COLUMNS)
    blocks = sequences.count * heads * parts
    stage = 2 * _tile_bytes(width) + _tile_bytes(COLUMNS) + record
    alone = blocks <= p.device.multiprocessors or 4 * stage > p.device.max_shared
    stages = min(MAX_STAGES if alone else 2, p.device.max_shared // stage)
    # Warps that only copy pay off when the others have the delta rule's extra products to do.
    copiers = COPIERS if alone and rule["DELTA"] else 0
    p.launch(
        _across("linear_attention_scan"),
        blocks,
        WORKERS + copiers,
        shared=stages * stage,
        q=q.read_only(),
        k=k.read_only(),
        v=v,
        records=records.read_only(),
        state=t.state,
        y=t.y,
        final_state=t.final_state,
        group=heads // k.shape[2],
        parts=parts,
        DELTA=rule["DELTA"],
        STAGES=stages,
        SHARED=stages * stage,
        **common,
    )
