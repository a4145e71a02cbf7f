"""Attention beside FlashAttention-4 and torch's SDPA, and the fused QK norm with RoPE."""

from __future__ import annotations

import functools
import importlib
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.op_benchmark import OpBenchmark, Tensors, randn
from bench.suites.training import rms_norm

_HEADS, _KV_HEADS = 32, 8
_GROUP = _HEADS // _KV_HEADS
_CUDNN, _FLASH, _EFFICIENT = "cuDNN", "FlashAttention-2", "SDPA efficient"
_FLASH_4, _FLASH_4_SAME_BITS = "FlashAttention-4", "FlashAttention-4 deterministic"
_DOCUMENTS = (3000, 64, 1500, 200, 2048, 777, 128, 1024, 333, 2500, 90, 640, 1800, 450, 1230, 600)
_OFFSETS = tuple(accumulate(_DOCUMENTS, initial=0))


def _formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        mask = q.new_full((q.shape[1], k.shape[1]), -torch.inf).triu(k.shape[1] - q.shape[1] + 1)
    heads, group = [], q.shape[2] // k.shape[2]
    for h in range(q.shape[2]):  # one at a time, to bound the scores' memory
        scores = q[:, :, h] @ k[:, :, h // group].mT * q.shape[3] ** -0.5
        heads.append((scores + mask).softmax(-1) @ v[:, :, h // group])
    return torch.stack(heads, 2)


def _sdpa(
    backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    batch, tokens, _, dim = q.shape
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    causal = mask is None and tokens > 1
    attend = functools.partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=causal)
    with sdpa_kernel(backend):
        if backend != SDPBackend.EFFICIENT_ATTENTION:
            return attend(q, k, v, enable_gqa=True).transpose(1, 2)
        # It has no grouped heads. These views give it them without a copy.
        if tokens == 1:
            return attend(q.view(batch, _KV_HEADS, _GROUP, dim), k, v)
        k, v = (x.flatten(0, 1)[:, None].expand(-1, _GROUP, -1, -1) for x in (k, v))
        out = attend(q.view(-1, _GROUP, tokens, dim), k, v)
        return out.unflatten(0, (batch, _KV_HEADS)).permute(0, 3, 1, 2, 4)


def _attention(
    name: str,
    batch: int,
    tokens: int,
    keys: int,
    dim: int,
    limits: dict[str, float],
    mask: bool = False,
) -> OpBenchmark:
    def inputs() -> Tensors:
        sizes = {"q": (_HEADS, tokens), "k": (_KV_HEADS, keys), "v": (_KV_HEADS, keys)}
        arrays = {n: randn(batch, *size, dim).transpose(1, 2) for n, size in sizes.items()}
        return arrays | ({"mask": randn(tokens, keys)} if mask else {})

    backends = {
        _CUDNN: SDPBackend.CUDNN_ATTENTION,
        _FLASH: SDPBackend.FLASH_ATTENTION,
        _EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
    }
    decode = tokens == 1
    size = f"batch {batch}, {keys} cached" if decode else f"{batch} x {tokens}"
    kind = "" if decode else ", additive mask" if mask else ", causal"
    return OpBenchmark(
        name=name,
        op="attention",
        section="Bound by memory" if decode else "Bound by arithmetic",
        shape=f"{size}, {_HEADS}/{_KV_HEADS} heads of {dim}{kind}",
        inputs=inputs,
        options={"causal": not mask},
        formula=_formula,
        formula_peers=(),
        peers={peer: functools.partial(_sdpa, backend) for peer, backend in backends.items()},
        forward_bytes=2 * 2 * batch * (keys * _KV_HEADS + _HEADS) * dim * decode,
        limits=limits,
        backward=False,
        beat_peers=decode,
    )


def _flash_4(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Any = None, **options: Any) -> Tensor:
    flash = importlib.import_module("flash_attn.cute")
    if cu_seqlens is None:
        return flash.flash_attn_func(q, k, v, causal=True, **options)[0]
    options.update(cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    options.update(max_seqlen_q=max(_DOCUMENTS), max_seqlen_k=max(_DOCUMENTS))
    rows = (x.squeeze(0) for x in (q, k, v))
    return flash.flash_attn_varlen_func(*rows, causal=True, **options)[0].unsqueeze(0)


def _each_document(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    documents = ([x[:, start:end] for x in (q, k, v)] for start, end in pairwise(_OFFSETS))
    return torch.cat([_formula(*document) for document in documents], 1)


def _training(
    name: str,
    shape: tuple[int, int, int, int],
    kv_heads: int,
    limits: dict[str, float],
    packed: bool = False,
) -> OpBenchmark:
    batch, tokens, heads, dim = shape

    def inputs() -> Tensors:
        arrays = {"q": randn(*shape)} | {n: randn(batch, tokens, kv_heads, dim) for n in "kv"}
        return arrays | ({"cu_seqlens": torch.tensor(_OFFSETS).int()} if packed else {})

    peers: Any = {
        _FLASH_4: _flash_4,
        _FLASH_4_SAME_BITS: functools.partial(_flash_4, deterministic=True),
        _CUDNN: functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    }
    size = f"{tokens} in {len(_DOCUMENTS)} documents" if packed else f"{batch} x {tokens}"
    return OpBenchmark(
        name=name,
        op="attention",
        section="Bound by arithmetic",
        shape=f"{size}, {heads}/{kv_heads} heads of {dim}, causal",
        inputs=inputs,
        formula=_each_document if packed else _formula,
        formula_peers=(),
        peers={peer: peers[peer] for peer in limits},
        limits=limits,
        beat_peers=False,
        hot=True,
    )


def _qk_norm_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor
) -> tuple[Tensor, ...]:
    return tuple(
        n * cos[:, None] + torch.cat([-n[..., 64:], n[..., :64]], -1) * sin[:, None]
        for n in (rms_norm(q, q_weight), rms_norm(k, k_weight))
    )


def _rotary_inputs() -> Tensors:
    angles = randn(4096, 64, std=3).tile(2)
    arrays = {"q": randn(4, 4096, 24, 128), "k": randn(4, 4096, 8, 128)}
    weights = {"q_weight": randn(128), "k_weight": randn(128)}
    return arrays | {"cos": angles.cos(), "sin": angles.sin()} | weights


_BEST = {_FLASH_4: 1.0, _CUDNN: 1.0}

BENCHMARKS = [
    _attention("attention_decode", 32, 1, 4096, 128, {"copy": 1.05}),
    _attention("attention_decode_long", 1, 1, 32768, 128, {"copy": 1.15}),
    _attention("attention_prefill", 4, 4096, 4096, 128, {_FLASH: 1.0, _CUDNN: 1.05}),
    _attention("attention_prefill_mask", 4, 4096, 4096, 128, {_CUDNN: 1, _EFFICIENT: 1}, mask=True),
    _attention("attention_prefill_64", 4, 4096, 4096, 64, {_FLASH: 1.0, _EFFICIENT: 1.0}),
    _attention("attention_prefill_256", 4, 4096, 4096, 256, {_FLASH: 1.0, _EFFICIENT: 1.0}),
    _training("attention", (4, 4096, 32, 128), 8, _BEST | {_FLASH_4_SAME_BITS: 0.92}),
    _training("attention_64", (4, 2048, 32, 64), 8, _BEST),
    _training("attention_256", (2, 4096, 8, 256), 2, _BEST),
    _training("attention_packed", (1, _OFFSETS[-1], 32, 128), 32, {_FLASH_4: 1.0}, packed=True),
    OpBenchmark(
        name="qk_norm_rope",
        op="qk_norm_rope",
        shape="16384 x 4096, as 24 + 8 heads of 128",
        inputs=_rotary_inputs,
        formula=_qk_norm_rope,
        forward_bytes=2 * 2 * 16384 * 4096,
        limits={"copy": 1.05},
        backward=False,
    ),
]
