"""Attention, its cache and the fused rotation: MNN's results, padding, state and bad input."""

import contextlib
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters.torch import nn
from corekernels.ops.attention.next_token import _attend_next_token
from corekernels.runtime.views import numpy_dtype
from tests.cases.attention import attention as formula
from tests.emulator import Emulator, emulating
from tests.harness import BF16, F32, STEP, assert_close, assert_same_bits, exact

GOLDEN = Path(__file__).parent / "golden"
both_dtypes = pytest.mark.parametrize("dtype", [F32, BF16])


@pytest.fixture(autouse=True)
def portable_kernels():
    """The emulator runs the kernels that every card has. test_hopper.py has the others."""
    with emulating(arch=80):
        yield


def random(*shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(numpy_dtype(dtype))


def qkv(tokens, keys=None, batch=1, dtype=BF16):
    shapes = [(batch, tokens, 4, 64)] + [(batch, keys or tokens, 2, 64)] * 2
    return [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def assert_attends(got, q, k, v, **options):
    expected = formula(None, *map(exact, (q, k, v)), **options)
    assert_close(got, expected, slack=STEP[got.dtype.name])


def assert_golden(got, expected):
    tolerance = 1e-5 if got.dtype == np.float32 else 3e-2  # the inputs are rounded too
    got = got.astype(np.float32).reshape(expected.shape)
    np.testing.assert_allclose(got, expected, tolerance, tolerance)


def golden(name, target, dtype):
    case = dict(np.load(GOLDEN / f"{name}.npz"))
    return case, lambda key, at=(): target.put(case[key][at].astype(numpy_dtype(dtype)))


@contextlib.contextmanager
def out_of_bounds(message):
    with pytest.raises(ck.OutOfBoundsError, match=message):
        yield
        ck.check_errors()
    ck.check_errors()


@both_dtypes
def test_an_additive_mask_matches_mnn(target, dtype):
    case, put = golden("attention_additive_mask", target, dtype)
    mask = target.put(case["attention_mask"])
    out = ck.attention(put("query"), put("key"), put("value"), mask=mask, causal=False)
    assert_golden(target.get(out), case["out"])


@both_dtypes
def test_a_shared_cache_matches_mnn(target, dtype):
    case, put = golden("attention_kv_cache_shared", target, dtype)
    cache, ends = ck.KVCache(11), case["chunks"].cumsum()
    for at in (np.s_[:, end - size : end] for end, size in zip(ends, case["chunks"], strict=True)):
        out = cache.attend(put("query", at), put("key", at), put("value", at))
        assert_golden(target.get(out), case["out"][at])
        assert_golden(target.get(cache.attend(put("query_shared", at))), case["out_shared"][at])


@both_dtypes
@pytest.mark.parametrize("name", ["rope_norm", "rope_partial"])
def test_the_fused_rotation_matches_mnn(target, name, dtype):
    case, put = golden(name, target, dtype)
    weights = [put(n) if case[n].size else None for n in ("q_norm_weight", "k_norm_weight")]
    tables = [put(n, np.s_[:, :, 0]) for n in ("cos", "sin")]
    eps = {f"{n}_eps": float(case[f"{n}_norm_eps"]) for n in "qk"}
    q, k = ck.qk_norm_rope(put("query"), put("key"), *tables, *weights, **eps)
    assert_golden(target.get(q), case["query_out"])
    assert_golden(target.get(k), case["key_out"])


@pytest.mark.parametrize("capacity", [None, 300])  # the first outgrows its 256 slots
def test_prefill_then_decode_equals_one_long_call(target, capacity):
    arrays, cache, outs = qkv(259), ck.KVCache(capacity), []
    for start, end in [(0, 200), (200, 255), (255, 256), (256, 257), (257, 259)]:
        outs.append(cache.attend(*(target.put(x[:, start:end]) for x in arrays), window=100))
    assert_attends(np.concatenate(list(map(target.get, outs)), 1), *arrays, window=100)
    assert target.get(cache.lengths).tolist() == [259]


def test_truncate_and_reset_forget_tokens(target):
    (q, k, v), cache = qkv(1, 9, batch=2), ck.KVCache(9)
    cache.truncate(-1)
    cache.append(target.put(k), target.put(v))
    for length, left in [(20, 9), (7, 7), (-2, 5)]:
        cache.truncate(length)
        assert_attends(target.get(cache.attend(target.put(q))), q, k[:, :left], v[:, :left])
    cache.truncate(-6)
    assert target.get(cache.lengths).tolist() == [0, 0]
    cache.append(target.put(v), target.put(k))
    cache.reset()
    assert_attends(target.get(cache.attend(*map(target.put, (q, k, v)))), q, k, v)


def test_a_growing_cache_follows_its_lengths_not_its_history(target):
    (_, k, v), cache = map(target.put, qkv(100)), ck.KVCache()
    cache.append(k, v)
    for _ in range(3):
        cache.append(k, v)
        cache.lengths -= 100
    assert cache.k.shape[1] == 256
    cache.truncate(0)
    cache.lengths = [200]  # rows that were written, taken back into use
    cache.append(k, v)
    assert (cache.k.shape[1], target.get(cache.lengths).tolist()) == (512, [300])


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize("rows", [[0, 1], [1]])  # the second drops a sequence
def test_assigned_lengths_are_copied(make, rows):
    (_, k, v), cache = map(make, qkv(3, batch=2, dtype=F32)), ck.KVCache(8)
    cache.append(k, v)
    own, mine = cache.lengths, make([2] * len(rows))
    cache.k, cache.v, cache.lengths = cache.k[rows], cache.v[rows], mine
    cache.append(k[rows], v[rows])
    assert (set(mine.tolist()), set(cache.lengths.tolist())) == ({2}, {5})
    assert (cache.lengths is own) == (len(rows) == 2)
    with pytest.raises(TypeError, match=r"KVCache: lengths must be int.*, got float"):
        cache.lengths = make([1.5, 2])


@pytest.mark.parametrize("causal", [True, False])
def test_the_host_scores_only_the_keys_near_a_window(causal, monkeypatch):
    sizes, exp2 = [], np.exp2
    monkeypatch.setattr(np, "exp2", lambda x: (sizes.append(x.size), exp2(x))[1])
    x = random(1, 2048, 1, 4, dtype=F32)
    ck.attention(x, x, x, window=16, causal=causal)
    assert 2048 * 16 <= sum(sizes) <= 2048 * 128


def test_a_windowed_step_on_the_host_copies_only_its_window():
    (q, k, v), cache = qkv(1, 4096), ck.KVCache(4100)
    cache.append(k, v)
    step = (q, k[:, :1], v[:, :1])
    cache.attend(*step, window=16)
    tracemalloc.start()
    cache.attend(*step, window=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.nbytes / 10


@pytest.mark.parametrize("width", [140, 170, 200])  # the queries', more, and every key's
@pytest.mark.parametrize("causal", [True, False])
def test_a_window_and_a_mask_line_up_in_every_run_of_queries_on_the_host(width, causal):
    arrays, mask = qkv(140, 200, batch=3, dtype=F32), random(140, width, dtype=F32)
    options = {"lengths": np.int32([200, 150, 30]), "window": 50, "causal": causal}
    out = ck.attention(*arrays, mask=mask, **options)
    assert_attends(out, *arrays, mask=exact(mask), **options)


def test_a_growing_cache_takes_another_batch_after_reset():
    cache = ck.KVCache()
    cache.attend(*qkv(3))
    with pytest.raises(ValueError, match=r"k must have shape \(1, 3, 2, 64\) to match the cache"):
        cache.attend(*qkv(3, batch=2))
    cache.reset()
    assert_attends(cache.attend(*qkv(3, batch=2)), *qkv(3, batch=2))


@pytest.mark.parametrize("tokens", [1, 40])  # decode and prefill
def test_slots_beyond_the_length_may_hold_nan(target, tokens):
    (q, k, v), outs = qkv(tokens, 128), []
    for filler in (0, np.nan):
        k[:, 48:] = v[:, 48:] = filler
        out = ck.attention(*map(target.put, (q, k, v)), lengths=target.put(np.int32([48])))
        outs.append(target.get(out))
    assert_same_bits(outs[:1], outs[1:])
    assert_attends(outs[1], q, k[:, :48], v[:, :48])


def test_a_full_cache_raises_and_stays_intact(target):
    (q, k, v), cache = qkv(2, batch=2), ck.KVCache(3)
    cache.append(target.put(k), target.put(v))
    cache.lengths[:1] = 1  # this sequence has room, and the other has none
    before, outs = [target.get(x) for x in (cache.k, cache.v, cache.lengths)], []
    with out_of_bounds("kv_cache_append: the cache must have room .* length is 2"):
        outs.append(target.get(cache.attend(*map(target.put, (q, v, k)))))
    assert target.on_host or np.isnan(outs[0]).all()
    assert_same_bits(before, [target.get(x) for x in (cache.k, cache.v, cache.lengths)])


def test_bad_queries_leave_the_cache_intact(target):
    (q, k, v), cache = map(target.put, qkv(2)), ck.KVCache(8)
    cache.append(k, v)
    with pytest.raises(ValueError, match="the heads of k must divide the 3 of q, got 2"):
        cache.attend(q[:, :, :3], k, v)
    with pytest.raises(ValueError, match="new tokens must be at most 1, got 2"):
        ck.KVCache(1).append(k, v)
    with pytest.raises(ValueError, match="nothing is stored yet"):
        ck.KVCache().attend(q)
    assert target.get(cache.lengths).tolist() == [2]


@pytest.mark.parametrize("length", [-2, 10])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_bad_length_spoils_only_its_own_sequence(target, tokens, length):
    (q, k, v), outs = qkv(tokens, 9, batch=2), []
    lengths = target.put(np.int32([length, 9]))
    with out_of_bounds(f"attention: lengths must be .* got {length}"):
        outs.append(target.get(ck.attention(*map(target.put, (q, k, v)), lengths=lengths)))
    for out in outs:
        assert np.isnan(out[0]).all()
        assert_attends(out[1:], q[1:], k[1:], v[1:])


@pytest.mark.parametrize("first_end", [3, 10, -2])
def test_the_next_tokens_key_and_value_go_to_their_slot_if_there_is_one(target, first_end):
    rows, caches = random(2, 8, 64, dtype=BF16), np.zeros((2, 2, 9, 2, 64), numpy_dtype(BF16))
    quarter_turn = np.float32([[[0] * 64, [1] * 64]] * 2)
    arrays = [*map(target.put, (rows, quarter_turn, *caches.copy(), np.int32([first_end, 9])))]
    outs, fits = [], first_end == 3
    with contextlib.nullcontext() if fits else out_of_bounds("_attend_next_token: "):
        outs.append(target.get(_attend_next_token(*arrays)))
    for out in outs:  # the host raises before it writes
        assert np.isnan(out[0].astype(F32)).all() != fits
        for row, slot in [(1, 8)] + [(0, 2)] * fits:
            low, high = np.split(rows[row, 4:6], 2, -1)
            caches[:, row, slot] = np.concatenate([-high, low], -1), rows[row, 6:]
    np.testing.assert_array_equal([target.get(each) for each in arrays[2:4]], caches)


def test_a_narrow_mask_covers_the_last_keys_of_a_cache(target):
    (q, k, v), cache, mask = qkv(2, 7), ck.KVCache(16), random(1, 1, 2, 7, dtype=F32)
    cache.append(target.put(k), target.put(v))
    out = cache.attend(target.put(q), mask=target.put(mask), causal=False)
    assert_attends(target.get(out), q, k, v, mask=exact(mask), causal=False)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_sequence_has_the_same_bits_in_any_batch(target, tokens):
    arrays = qkv(tokens, 100, batch=3)
    among = ck.attention(*map(target.put, arrays), splits=1)
    alone = ck.attention(*(target.put(x[2:]) for x in arrays), splits=1)
    assert_same_bits([target.get(among)[2:]], [target.get(alone)])


def test_one_sequence_is_spread_over_a_larger_card(target, monkeypatch, forget_programs):
    monkeypatch.setattr(Emulator, "multiprocessors", 16)
    arrays = qkv(1, 700)
    assert_attends(target.get(ck.attention(*map(target.put, arrays))), *arrays)


def test_out_may_be_strided(target):
    arrays, buffer = qkv(2), target.put(np.zeros((1, 2, 4, 128), numpy_dtype(BF16)))
    ck.attention(*map(target.put, arrays), out=buffer[..., 1::2])
    assert_attends(target.get(buffer)[..., 1::2], *arrays)
    assert not target.get(buffer)[..., ::2].any()


def test_the_fused_rotation_works_in_place_on_slices_of_qkv(target):
    values = random(2, 3, 9, 64)
    rest = [target.put(random(*shape)) for shape in [(2, 3, 64)] * 2 + [(64,)] * 2]
    packed = target.put(values)
    q, k = packed[:, :, :5], packed[:, :, 5:7]
    expected = [target.get(x) for x in ck.qk_norm_rope(q, k, *rest)]
    ck.qk_norm_rope(q, k, *rest, out=(q, k))
    assert_same_bits([target.get(packed)], [np.concatenate([*expected, values[:, :, 7:]], 2)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": random(1, 5, 2, 32)}, ValueError, r"k must have shape \(1, 5, 2, 64\)"),
        ({"v": random(1, 5, 2, 64, dtype=F32)}, TypeError, "v must be bfloat16, got float32"),
        (dict.fromkeys("qkv", random(1, 1, 1, 257)), ValueError, "head size must be at most 256"),
        ({"mask": np.ones((2, 5), int)}, TypeError, "mask must be float32"),
        ({"mask": random(3, 2, 5)}, ValueError, r"mask must broadcast to \(1, 4, 2, 5\)"),
        ({"mask": random(2, 4)}, ValueError, "a column for each of the 5 keys, or for the last 2"),
        ({"lengths": np.int32([1, 1])}, ValueError, r"lengths must have shape \(1,\)"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"scale": 0}, ValueError, "scale must be at least"),
        ({"softcap": -1}, ValueError, "softcap must be at least"),
        ({"splits": 0}, ValueError, "splits must be at least 1"),
    ],
)
def test_attention_names_what_is_wrong(change, error, message):
    with pytest.raises(error, match="attention: .*" + message):
        ck.attention(**dict(zip("qkv", qkv(2, 5), strict=True)) | change)


@pytest.mark.parametrize("table", [(2, 7), (2, 66), (3, 64), (2, 2, 64)])
def test_the_fused_rotation_refuses_a_table_that_does_not_fit(table):
    with pytest.raises(ValueError, match="qk_norm_rope: cos must have"):
        ck.qk_norm_rope(*qkv(2)[:2], random(*table), random(*table))


@torch.no_grad()
def test_the_modules_decode_with_a_cache(device):
    q, k, v = (torch.tensor(x, device=device) for x in qkv(6, dtype=F32))
    angles = torch.tensor(random(6, 64, dtype=F32), device=device)
    q, k = nn.QKNormRoPE(64, device=device)(q, k, angles.cos(), angles.sin())
    layer, cache = nn.Attention(window=3), ck.KVCache()
    steps = [layer(q[:, at], k[:, at], v[:, at], cache=cache) for at in (np.s_[:5], np.s_[5:])]
    torch.testing.assert_close(torch.cat(steps, 1), layer(q, k, v))
    cache.truncate(-1)
    torch.testing.assert_close(layer(q[:, 4:5], cache=cache), steps[0][:, 4:])


@pytest.mark.gpu
def test_a_decode_step_replays_in_a_cuda_graph():
    arrays = [torch.tensor(x, device="cuda") for x in qkv(600, batch=2, dtype=F32)]
    cache, graph = ck.KVCache(1024), torch.cuda.CUDAGraph()
    cache.append(*(x[:, :590] for x in arrays[1:]))
    step = [torch.empty_like(x[:, :1]) for x in arrays]
    with torch.cuda.graph(graph):
        out = cache.attend(*step)
    expected = ck.attention(*arrays)
    for token in range(590, 600):
        for buffer, x in zip(step, arrays, strict=True):
            buffer.copy_(x[:, token : token + 1])
        graph.replay()
        torch.testing.assert_close(out[:, 0], expected[:, token], rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 80])
def test_a_cache_past_2_to_the_31_elements_in_over_65535_heads(tokens):
    q = torch.randn(1, tokens, 8, 64, device="cuda").bfloat16().repeat(8200, 1, 1, 1)
    new, cache = q[:, :1], torch.empty(8200, 512, 8, 64, dtype=q.dtype, device="cuda")
    cache[:, :100], lengths = 0.5, torch.full((8200,), 100, device="cuda")
    ck.kv_cache_append(new, new, cache[:, :256], cache[:, 256:], lengths)
    out = ck.attention(q, cache, cache, lengths=lengths)
    first = cache[:1, :101]
    assert torch.equal(out[-1:], ck.attention(q[:1], first, first, splits=1))
