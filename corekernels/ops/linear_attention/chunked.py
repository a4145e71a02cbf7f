"""Plans linear attention on the tensor cores: one kernel within chunks, then one across them."""

from __future__ import annotations

from typing import Any

from corekernels.ops.shared.copy import aligned
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Spec, ceil_div, next_power_of_two, round_up

from .sequences import Sequences

_within = kernels(__file__, "within_chunks.cu")
_across = kernels(__file__, "across_chunks.cu")
_gradients = kernels(__file__, "chunk_gradients.cu")

CHUNK = COLUMNS = 64
WORKERS = COPIERS = 128
MAX_STAGES = 3
MAX_RECURRENT_TOKENS = 4
"""Longer sequences of 16-bit values go to the tensor cores."""
OCCUPANCY = {"head": 6, "channel": 3}
"""Blocks of each kernel within chunks that share a multiprocessor, for keys up to 128 wide."""

# The kernels assert that these sizes are those of their structs.
_TRIANGLE_BYTES, _FACTOR_BYTES, _SLAB_BYTES = 10 * 16 * 16 * 2, 4 * CHUNK, 4096 + 512
_SYSTEM_BYTES = 4 * CHUNK * (CHUNK + 4)


def _tile_bytes(cols: int) -> int:
    return CHUNK * max(cols, 64) * 2


def _width(t: Arrays) -> int:
    return max(next_power_of_two(t.k.shape[3]), 32)


def _has_channels(rule: dict[str, Any]) -> bool:
    return rule["RWKV"] or (rule["gate"] is not None and rule["gate"].ndim == 4)


def _head_record(rule: dict[str, Any]) -> int:
    return (1 + rule["DELTA"]) * (_TRIANGLE_BYTES + _FACTOR_BYTES) + _FACTOR_BYTES + 16


def kept_records(t: Arrays, sequences: Sequences, rule: dict[str, Any]) -> Spec | None:
    """Those that forward makes anyway and backward can use."""
    if not runs_chunked(t, sequences) or _has_channels(rule):
        return None
    return Spec((sequences.slots(CHUNK), t.v.shape[2], _head_record(rule)), "uint8")


def runs_chunked(t: Arrays, sequences: Sequences) -> bool:
    return t.v.dtype != "float32" and sequences.longest > MAX_RECURRENT_TOKENS


def _plan_within(p: Plan, t: Arrays, sequences: Sequences, rule: dict[str, Any]) -> dict[str, Any]:
    """Make the records, unless they are given. Returns the arguments that later kernels share."""
    q, k, v = (aligned(p, x) for x in (t.q, t.k, t.v))
    (batch, length, heads, dv), dk = v.shape, k.shape[3]
    width, gate, channels = _width(t), rule["gate"], _has_channels(rule)
    if channels:
        record = _TRIANGLE_BYTES + 4 * width
        shared = 2 * (_tile_bytes(width) + _FACTOR_BYTES + _SLAB_BYTES)
    else:
        record = _head_record(rule)
        shared = max(_tile_bytes(width), _SYSTEM_BYTES) + _tile_bytes(width) + 4 * _FACTOR_BYTES
    records = t.records or p.empty((sequences.slots(CHUNK), heads, record), "uint8")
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
        records.shape[0] * heads * records.writable,
        128,
        shared=shared,
        occupancy=OCCUPANCY[kind] if width <= 128 else 3,
        **arguments,
    )
    arrays = {"q": q.read_only(), "k": k.read_only(), "v": v, "records": records.read_only()}
    common["WGMMA"] = p.device.arch == 90 and width in (64, 128) and not channels
    return common | arrays | {"group": heads // k.shape[2], "DELTA": rule["DELTA"]}


def _plan_scans(p: Plan, name: str, count: int, common: dict[str, Any], **arrays: Any) -> None:
    """`count` scans of all heads. With few blocks, each hides its own latency. With many, two share
    a multiprocessor.
    """
    heads, dv = common["v"].shape[2:]
    parts = ceil_div(dv, COLUMNS)
    blocks = count * heads * parts
    stage = 2 * _tile_bytes(common["DK"]) + _tile_bytes(COLUMNS) + common["RECORD_BYTES"]
    stage = round_up(stage, 1024 if common["WGMMA"] else 16)
    alone = blocks <= p.device.multiprocessors or 4 * stage > p.device.max_shared
    stages = min(MAX_STAGES if alone else 2, p.device.max_shared // stage)
    # Warps that only copy pay off when the others have the delta rule's extra products to do.
    copiers = COPIERS if alone and common["DELTA"] else 0
    sizes: Any = {"shared": stages * stage, "SHARED": stages * stage, "STAGES": stages}
    p.launch(_across(name), blocks, WORKERS + copiers, parts=parts, **sizes, **common, **arrays)


def plan_chunked(p: Plan, t: Arrays, sequences: Sequences, rule: dict[str, Any]) -> None:
    """`rule` holds the arguments that `rule.cuh` reads."""
    arrays = {"state": t.state, "y": t.y, "final_state": t.final_state, "key_dim": t.k.shape[3]}
    common = _plan_within(p, t, sequences, rule)
    _plan_scans(p, "linear_attention_scan", sequences.count, common, **arrays)


def _gradient_bytes(t: Arrays, rule: dict[str, Any], stages: int) -> int:
    stage = 2 * (_tile_bytes(_width(t)) + _tile_bytes(COLUMNS))
    tiles = 2 * _tile_bytes(_width(t)) + 8 * CHUNK * COLUMNS + _TRIANGLE_BYTES
    return stages * stage + tiles + _head_record(rule) + 12 * _FACTOR_BYTES


def gradient_stages(p: Plan, t: Arrays, rule: dict[str, Any]) -> int:
    """The buffers that `plan_chunked_backward` has room for, or 0 if it can't be used."""
    if t.v.dtype == "float32" or _has_channels(rule):
        return 0
    return next((n for n in (2, 1) if _gradient_bytes(t, rule, n) <= p.device.max_shared), 0)


def plan_chunked_backward(
    p: Plan,
    t: Arrays,
    sequences: Sequences,
    rule: dict[str, Any],
    outs: dict[str, Any],
    stages: int,
) -> None:
    common, dy = _plan_within(p, t, sequences, rule), aligned(p, t.dy).read_only()
    (slots, heads, _), parts = common["records"].shape, ceil_div(dy.shape[3], COLUMNS)
    states = p.empty((2, slots, heads, parts, COLUMNS * common["DK"]), dy.dtype)
    ends = {name: getattr(t, name) for name in ("state", "dstate", "dfinal_state")}
    arrays = {"dy": dy, "states": states, "key_dim": t.k.shape[3], **ends}
    _plan_scans(p, "linear_attention_both_scans", 2 * sequences.count, common, **arrays)
    shared = _gradient_bytes(t, rule, stages)
    p.launch(
        _gradients("linear_attention_chunk_gradients"),
        slots * heads,
        256,
        shared=shared,
        SHARED=shared,
        STAGES=stages,
        REFILLS=parts > stages,
        wave=p.device.multiprocessors,
        dy=dy,
        states=states.read_only(),
        **common | rule | outs,
    )
