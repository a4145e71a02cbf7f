"""Chooses and sizes the kernels of attention's forward."""

from __future__ import annotations

import math
from typing import Any

from corekernels.ops.shared.copy import aligned
from corekernels.ops.shared.turns import in_turns
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import View, ceil_div, next_power_of_two, round_up

from .host import Rules
from .spans import BAD_LENGTH, section, tiles_of

_prefill = kernels(__file__, "prefill.cu")
_decode = kernels(__file__, "decode.cu")
_hopper = kernels(__file__, "prefill_hopper.cu")
_next_token = kernels(__file__, "next_token.cu")

DECODE_ROWS = 64
"""The most rows (tokens times the heads that share keys) that the decode kernel takes."""

_DECODE_WARPS = 4
# Blocks on a multiprocessor, keys in a tile and tiles in a warp's ring. Few sequences are split
# finely, and then fewer, larger blocks leave less to join.
_DECODE, _DECODE_FEW = (2, 16, 3), (1, 32, 2)
_DECODE_CODED = (2, 16, 6)
_SPLIT_KEYS = 256  # the fewest that are worth a block


def common_arguments(p: Plan, t: Arrays, rules: Rules) -> dict[str, Any]:
    """What all kernels of both directions take."""
    (batch, tokens, heads, dim), (keys, kv_heads, v_dim) = t.q.shape, t.v.shape[1:]
    mask = t.mask and t.mask.broadcast_to((batch, heads, tokens, t.mask.shape[-1]))
    return {
        **{name: aligned(p, getattr(t, name)) for name in "qkv"},
        **rules._asdict(),
        "mask": mask and mask.permute(0, 2, 1, 3),
        "lengths": t.lengths,
        "flag": p.error_flag(BAD_LENGTH),
        "tokens": tokens,
        "keys": keys,
        "group": heads // kv_heads,
        "DIM": round_up(dim, 64),
        "V_DIM": round_up(v_dim, 64),
        "KEY_MASK": bool(mask and t.mask.shape[-2] == 1 and (heads == 1 or not mask.strides[1])),
        "CAPPED": bool(rules.cap),
    }


def suits_hopper(p: Plan, arguments: dict[str, Any]) -> bool:
    q, k = arguments["q"], arguments["k"]
    mapped = all(TensorMap.fits(arguments[name]) for name in "qkv")
    # Tasks are counted in 32 bits, and one must end well before a barrier's wait gives up.
    few = max(math.prod(q.shape[:3]), math.prod(k.shape[:3])) < 2**30
    return p.device.arch == 90 and q.itemsize == 2 and mapped and few and k.shape[1] <= 2**24


def decodes(t: Arrays) -> bool:
    return t.q.shape[1] * (t.q.shape[2] // t.k.shape[2]) <= DECODE_ROWS and t.cu_seqlens is None


def launch(p: Plan, t: Arrays, rules: Rules, splits: int | None, **new_token: Any) -> None:
    """`new_token` holds the further arguments of next_token.cu, which then runs."""
    arguments = common_arguments(p, t, rules)
    arguments.update(sinks=t.sinks, out=t.out, lse=t.lse, stats=t.stats)
    arguments.update(VECTORS=t.out.aligned and t.out.shape[3] % 8 == 0)
    rows, pairs = t.q.shape[1] * arguments["group"], t.k.shape[0] * t.k.shape[2]
    whole = arguments["DIM"] + arguments["V_DIM"] == t.q.shape[3] + t.v.shape[3]
    arguments.update(pages=t.page_table, PAGE=t.page_size if t.page_table else 0)
    arguments.update(k_scales=t.k_scales, v_scales=t.v_scales)
    if t.page_table:  # whose check has reported a bad length already
        arguments["flag"] = p.empty((2,), "int64")
    if decodes(t):
        _launch_decode(p, rows, pairs, splits, arguments | new_token | {"WHOLE": whole})
    elif suits_hopper(p, arguments) and not t.page_table:
        _launch_hopper(p, t, arguments)
    else:
        _launch_prefill(p, t, pairs, arguments | {"WHOLE": whole})


def _mask_map(t: Arrays, mask: View | None, rows: int) -> TensorMap | None:
    """For a mask that can come in tiles: one like q, with all its rows and columns."""
    whole = mask and mask.shape[3] == t.k.shape[1] and t.cu_seqlens is None
    if not (mask and whole and mask.dtype == t.q.dtype):
        return None
    stored = mask[: None if mask.strides[0] else 1, :, : None if mask.strides[2] else 1]
    return TensorMap(stored, (1, rows, 1, 64)) if TensorMap.fits(stored) else None


def _launch_hopper(p: Plan, t: Arrays, arguments: dict[str, Any]) -> None:
    (batch, _, heads, _), width, v_width = t.q.shape, arguments["DIM"], arguments["V_DIM"]
    plain = t.mask is None and not arguments["CAPPED"]
    narrow = width == v_width == 64
    groups = 3 if narrow and plain else 2  # narrow heads leave the tensor cores more idle
    rows, keys = 64 * groups, 128 if v_width <= 128 and width <= 192 else 64
    stages = 3 if narrow else 2
    q_bytes, shared = 2 * width * rows, 2 * (width + v_width) * stages * keys + 1024
    mask_map, mask_bytes = _mask_map(t, arguments["mask"], rows), 2 * stages * rows * keys
    if mask_map and q_bytes + shared + mask_bytes <= p.device.max_shared:
        shared, plain = shared + mask_bytes, not arguments["CAPPED"]
    else:
        mask_map = None
    hold_q = width == v_width == 128 and plain  # in registers, if they have room
    q_stages = 2 if not hold_q and 2 * q_bytes + shared <= p.device.max_shared else 1
    arguments.update(tiles_of(p, t, rows, arguments))
    together = section(2 * t.k.shape[1] * (width + v_width), arguments["group"], batch * heads)
    p.launch(
        _hopper("attention_prefill_hopper"),
        min(batch * heads * arguments["tiles"][0], p.device.multiprocessors),
        128 * (1 + groups),
        shared=q_stages * q_bytes + shared,
        q_map=TensorMap(arguments["q"], (1, rows, 1, 64)),
        k_map=TensorMap(arguments["k"], (1, keys, 1, 64)),
        v_map=TensorMap(arguments["v"], (1, keys, 1, 64)),
        mask_map=mask_map,
        GROUPS=groups,
        KEYS=keys,
        STAGES=stages,
        Q_STAGES=q_stages,
        HOLD_Q=hold_q,
        MASK_TILES=mask_map is not None,
        all_heads=batch * heads,
        section=together,
        sections=ceil_div(batch * heads, together),
        **arguments,
    )


def _launch_prefill(p: Plan, t: Arrays, pairs: int, arguments: dict[str, Any]) -> None:
    width = max(arguments["DIM"], arguments["V_DIM"])
    plain = t.mask is None and arguments["WHOLE"]  # the rest need more registers
    threads = 128
    if t.q.dtype == "float32":
        tile, keys = 64, 16 if width > 128 else 32
    elif width > 128 and plain and p.device.max_shared >= 512 * width:
        tile, keys, threads = 128, 64, 256
    elif width > 128:
        tile, keys = 64, 32
    else:
        tile, keys = 128 if plain or width == 64 else 64, 64
    arguments.update(tiles_of(p, t, tile, arguments, arguments["group"]))
    p.launch(
        _prefill("attention_prefill"),
        pairs * arguments["tiles"][0],
        threads,
        shared=((tile + keys) * arguments["DIM"] + keys * arguments["V_DIM"]) * t.q.itemsize,
        occupancy=1 if threads > 128 else 2,
        ROWS=tile,
        KEYS=keys,
        **arguments,
    )


def _launch_decode(
    p: Plan, rows: int, pairs: int, splits: int | None, arguments: dict[str, Any]
) -> None:
    out: View = arguments["out"]
    closing, tiles = {n: arguments[n] for n in ("sinks", "lse", "stats")}, ceil_div(rows, 16)
    q_bytes = 16 * arguments["DIM"] * out.itemsize
    pitch = (arguments["DIM"] + arguments["V_DIM"]) * out.itemsize  # of a key and its value
    blocks, keys, deepest = _DECODE
    if arguments["k_scales"] and out.itemsize == 2:  # as in coded_tiles.cuh
        pitch, (blocks, keys, deepest) = pitch // 2 + 2 * (16 + 4), _DECODE_CODED
    if splits is None:  # only then may the batch decide anything that orders the sums
        few = 8 * pairs * tiles <= p.device.multiprocessors and arguments["q"].itemsize == 2
        fits = q_bytes + _DECODE_WARPS * math.prod(_DECODE_FEW) * pitch <= p.device.max_shared
        if few and fits:
            blocks, keys, deepest = _DECODE_FEW
        seen = min(arguments["keys"], arguments["behind"] + arguments["tokens"])
        room = blocks * p.device.multiprocessors // (pairs * tiles)
        splits = max(1, min(room, seen // _SPLIT_KEYS))
    if splits > 1:
        shape = (splits * out.shape[0], *out.shape[1:3])
        parts = p.empty((*shape, round_up(out.shape[3], 8)), "float32")
        stats = p.empty((*shape, 2), "float32")
        arguments.update(out=parts, sinks=None, lse=None, stats=stats, VECTORS=True)

    # Blocks share a multiprocessor if that leaves each four buffers; it keeps 1 KiB for each.
    buffer = keys * pitch
    shared = (p.device.max_shared + 1024) // blocks - 1024
    buffers = ((shared if shared > 5 * buffer else p.device.max_shared) - q_bytes) // buffer
    warps = _DECODE_WARPS if buffers >= 2 * _DECODE_WARPS else 2 if buffers >= 4 else 1
    warps = _DECODE_WARPS if "qkv" in arguments else warps  # lanes for all of a group's heads
    stages = min(buffers // warps, deepest)
    kernel, shared = _decode("attention_decode"), q_bytes + warps * stages * buffer
    grid, shared = pairs * tiles * splits, max(shared, 64 * warps * (arguments["V_DIM"] + 8))
    if "qkv" in arguments:
        # One turn of twice the warps is quickest, if they leave room for the next kernel's block.
        if seen <= 2 * warps * keys * splits and 5 * warps * buffer < p.device.max_shared:
            warps, stages = 2 * warps, 1
        shares = 64 * warps * (arguments["V_DIM"] + 10)
        shared = arguments["SHARED"] = max(q_bytes + warps * stages * buffer, shares)
        kernel = _next_token("attention_next_token")
        grid, shared = in_turns(p.device, grid, shared)
    p.launch(
        kernel,
        grid,
        32 * warps,
        shared=shared,
        KEYS=keys,
        STAGES=stages,
        tiles=tiles,
        splits=splits,
        **arguments,
    )
    if splits > 1:
        count, lanes = math.prod(out.shape[:3]), min(next_power_of_two(splits), 32)
        p.launch(
            _decode("attention_join"),
            ceil_div(count * arguments["V_DIM"] // 4 * lanes, 128),
            128,
            parts=parts.reshape(splits, count, parts.shape[3])[..., : out.shape[3]].read_only(),
            part_stats=stats.reshape(splits, count, 2).read_only(),
            V_DIM=arguments["V_DIM"],
            out=out.merged(keep=1),
            sinks=closing["sinks"],
            lse=closing["lse"] and closing["lse"].merged(),
            stats=closing["stats"] and closing["stats"].reshape(count, 2),
            heads=out.shape[2],
            splits=splits,
            lanes=lanes,
        )
