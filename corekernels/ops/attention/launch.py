"""Chooses and sizes the attention kernels."""

from __future__ import annotations

import math
from typing import Any

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import View, ceil_div, next_power_of_two, round_up

_prefill = kernels(__file__, "prefill.cu")
_decode = kernels(__file__, "decode.cu")
_hopper = kernels(__file__, "prefill_hopper.cu")

DECODE_ROWS = 64
"""The most rows (tokens times the heads that share keys) that the decode kernel takes."""

_DECODE_WARPS = 4
# Blocks on a multiprocessor, keys in a tile and tiles in a warp's ring. Few sequences are split
# finely, and then fewer, larger blocks leave less to join.
_DECODE, _DECODE_FEW = (2, 16, 3), (1, 32, 2)
_SPLIT_KEYS = 256  # the fewest that are worth a block
_SECTION_BYTES = 16 * 2**20  # of keys and values, which stay in L2 while their heads are served


def launch(p: Plan, splits: int | None, **arguments: Any) -> None:
    """Plan attention. `arguments` are those that all kernels have (softmax.cuh)."""
    q, k, out = arguments["q"], arguments["k"], arguments["out"]
    _, tokens, heads, dim = q.shape
    width = max(64, next_power_of_two(dim))
    arguments.update(tokens=tokens, keys=k.shape[1], group=heads // k.shape[2])
    arguments.update(DIM=width, SPLIT=False, VECTORS=out.aligned and dim % 8 == 0)
    rows, pairs = tokens * arguments["group"], k.shape[0] * k.shape[2]
    pitch = width * q.itemsize
    if rows <= DECODE_ROWS:
        _launch_decode(p, rows, pairs, pitch, splits, arguments | {"WHOLE": dim == width})
    elif _suits_hopper(p, arguments):
        _launch_hopper(p, arguments)
    else:
        _launch_prefill(p, rows, pairs, pitch, arguments | {"WHOLE": dim == width})


def _suits_hopper(p: Plan, arguments: dict[str, Any]) -> bool:
    q, mapped = arguments["q"], all(TensorMap.fits(arguments[name]) for name in "qkv")
    # Tasks are counted in 32 bits, and one must end well before a barrier's wait gives up.
    modest = math.prod(q.shape[:3]) < 2**31 and arguments["keys"] <= 2**24
    return p.device.arch == 90 and q.itemsize == 2 and mapped and modest


def _launch_hopper(p: Plan, arguments: dict[str, Any]) -> None:
    (batch, tokens, heads, _), width = arguments["q"].shape, arguments["DIM"]
    plain = arguments["mask"] is None and not arguments["CAPPED"]
    groups = 3 if width == 64 and plain else 2  # narrow heads leave the tensor cores more idle
    rows, keys = 64 * groups, 64 if width == 256 else 128
    hold_q = width == 128 and plain  # in registers, if they have room
    q_stages, stages = 1 if hold_q or width == 256 else 2, 3 if width == 64 else 2
    tiles = ceil_div(tokens, rows)
    section = max(1, _SECTION_BYTES // (4 * arguments["keys"] * width)) * arguments["group"]
    section = min(section, batch * heads)
    p.launch(
        _hopper("attention_prefill_hopper"),
        min(batch * heads * tiles, p.device.multiprocessors),
        128 * (1 + groups),
        shared=2 * width * (q_stages * rows + 2 * stages * keys) + 1024,
        q_map=TensorMap(arguments["q"], (1, rows, 1, 64)),
        k_map=TensorMap(arguments["k"], (1, keys, 1, 64)),
        v_map=TensorMap(arguments["v"], (1, keys, 1, 64)),
        GROUPS=groups,
        KEYS=keys,
        STAGES=stages,
        Q_STAGES=q_stages,
        HOLD_Q=hold_q,
        TURNS=True,
        tiles=tiles,
        all_heads=batch * heads,
        section=section,
        sections=ceil_div(batch * heads, section),
        **arguments,
    )


def _launch_prefill(p: Plan, rows: int, pairs: int, pitch: int, arguments: dict[str, Any]) -> None:
    width = arguments["DIM"]
    plain = arguments["mask"] is None and arguments["WHOLE"]  # the rest need more registers
    threads = 128
    if arguments["q"].dtype == "float32":
        tile, keys = 64, 16 if width == 256 else 32
    elif width == 256 and plain and p.device.max_shared >= 256 * pitch:
        tile, keys, threads = 128, 64, 256
    elif width == 256:
        tile, keys = 64, 32
    else:
        tile, keys = 128 if plain or width == 64 else 64, 64
    tiles = ceil_div(rows, tile)
    p.launch(
        _prefill("attention_prefill"),
        pairs * tiles,
        threads,
        shared=(tile + 2 * keys) * pitch,
        occupancy=1 if threads > 128 else 2,
        ROWS=tile,
        KEYS=keys,
        tiles=tiles,
        **arguments,
    )


def _launch_decode(
    p: Plan, rows: int, pairs: int, pitch: int, splits: int | None, arguments: dict[str, Any]
) -> None:
    out: View = arguments["out"]
    lse, tiles = arguments["lse"], ceil_div(rows, 16)
    blocks, keys, deepest = _DECODE
    if splits is None:  # only then may the batch decide anything that orders the sums
        few = 8 * pairs * tiles <= p.device.multiprocessors and arguments["q"].itemsize == 2
        fits = (16 + _DECODE_WARPS * 2 * math.prod(_DECODE_FEW)) * pitch <= p.device.max_shared
        if few and fits:
            blocks, keys, deepest = _DECODE_FEW
        seen = min(arguments["keys"], arguments["behind"] + arguments["tokens"])
        room = blocks * p.device.multiprocessors // (pairs * tiles)
        splits = max(1, min(room, seen // _SPLIT_KEYS))
    if splits > 1:
        shape = (splits * out.shape[0], *out.shape[1:3])
        parts = p.empty((*shape, round_up(out.shape[3], 8)), "float32")
        stats = p.empty((*shape, 2), "float32")
        arguments.update(out=parts, lse=stats, SPLIT=True, VECTORS=True)

    # Blocks share a multiprocessor if that leaves each four buffers; it keeps 1 KiB for each.
    buffer = 2 * keys * pitch
    shared = (p.device.max_shared + 1024) // blocks - 1024
    buffers = ((shared if shared > 5 * buffer else p.device.max_shared) - 16 * pitch) // buffer
    warps = _DECODE_WARPS if buffers >= 2 * _DECODE_WARPS else 2 if buffers >= 4 else 1
    stages = min(buffers // warps, deepest)
    p.launch(
        _decode("attention_decode"),
        pairs * tiles * splits,
        32 * warps,
        shared=16 * pitch + warps * stages * buffer,
        ROWS=16,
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
            ceil_div(count * arguments["DIM"] // 4 * lanes, 128),
            128,
            parts=parts.reshape(splits, count, parts.shape[3])[..., : out.shape[3]].read_only(),
            stats=stats.reshape(splits, count, 2).read_only(),
            DIM=arguments["DIM"],
            out=out.merged(keep=1),
            lse=lse and lse.merged(),
            splits=splits,
            lanes=lanes,
        )
