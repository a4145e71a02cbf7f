"""`sample`'s distribution and errors, and pages' and embeddings' errors."""

import numpy as np
import pytest
import torch
import transformers

import corekernels as ck
from tests.targets import TARGETS

LOGITS = np.float32([1.5, -np.inf, 0.2, 2.0, -0.7, 1.5, 0.9, -2.0, 0.0])
SETTINGS = [
    {},
    {"temperature": 0.5},
    {"top_k": 2},  # the second and third tie
    {"top_k": 6, "top_p": 0.85, "temperature": 1.7},
    {"top_p": 0.9},
    {"min_p": 0.2, "temperature": 0.8},
]


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.tensor(logits)[None].double() / temperature
    cuts = [
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
    ]
    for cut in (*cuts, transformers.MinPLogitsWarper(min_p)):
        scores = cut(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("place", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution_is_transformers(settings, place):
    target, draws = TARGETS[place], 3000 if place == "numpy" else 100_000
    tokens = target.get(ck.sample(target.put(np.tile(LOGITS, (draws, 1))), seed=5, **settings))
    expected, counts = draws * probabilities(LOGITS, **settings), np.bincount(tokens, minlength=9)
    assert not counts[expected == 0].any()
    # Chi-squared with 7 degrees of freedom passes 30 once in 10000 times.
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 30


def test_every_target_draws_the_hosts_tokens(target):
    rng = np.random.default_rng(0)
    arrays = {
        "logits": rng.normal(0, 2, (6, 5000)).astype("f"),
        "temperature": np.float32([1, 0.7, 2, 0, 1, 30]),
        "top_k": np.int32([0, 50, 3000, 9, 2, 700]),
        "top_p": np.float32([1, 0.9, 0.3, 1, 1, 0.5]),
        "min_p": np.float32([0, 0, 0.001, 0, 0, 0]),
        "seed": np.arange(6),
    }
    placed = {name: target.put(array) for name, array in arrays.items()}
    found = [target.get(ck.sample(**placed, step=step)).tolist() for step in range(3)]
    assert found == [ck.sample(**arrays, step=step).tolist() for step in range(3)]
    assert found[0] != found[1]
    alone = {name: target.put(array[2:3]) for name, array in arrays.items()}
    assert target.get(ck.sample(**alone)).tolist() == found[0][2:3]


@pytest.mark.parametrize("row", [[0, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_cannot_be_drawn_from_is_reported(target, row, temperature):
    with pytest.raises(ck.OutOfBoundsError, match="sample: the logits of row 1"):
        tokens = ck.sample(target.put(np.float32([[0, 50], row])), temperature=temperature)
        assert target.get(tokens).tolist() == [1, -1]
        ck.check_errors()


def test_bad_settings_and_ids(target):
    logits = target.put(np.zeros((2, 3), "f"))
    with pytest.raises(ValueError, match="sample: top_p must be"):
        ck.sample(logits, top_p=0)
    with pytest.raises(ck.OutOfBoundsError, match="out of range in row 1"):
        ck.sample(logits, temperature=target.put(np.float32([1, -1])))
        ck.check_errors()
    with pytest.raises(ck.OutOfBoundsError, match=r"embedding: ids must be .* got 2"):
        assert np.isnan(target.get(ck.embedding(target.put(np.array([0, 2])), logits))[1]).all()
        ck.check_errors()


def test_pages_are_written_where_they_are_read_and_a_bad_one_changes_nothing(target):
    q, k, v = map(target.put, np.random.default_rng(0).normal(size=(3, 2, 5, 1, 8)).astype("f"))
    pools = [target.put(np.zeros((4, 4, 1, 8), "f")) for _ in "kv"]
    lengths, bad = target.put(np.int32([0, 0])), target.put(np.int32([[3, 1], [0, 4]]))
    with pytest.raises(ck.OutOfBoundsError, match=r"page_table must name pages .* got 4"):
        ck.kv_cache_append(k, v, *pools, lengths, page_table=bad)
        ck.check_errors()
    assert not (target.get(pools[0]).any() or target.get(lengths).any())
    table = target.put(np.int32([[3, 1], [0, 2]]))
    ck.kv_cache_append(k, v, *pools, lengths, page_table=table)
    found = ck.attention(q, *pools, lengths=lengths, page_table=table)
    np.testing.assert_allclose(target.get(found), target.get(ck.attention(q, k, v)), 1e-5, 1e-6)
    with pytest.raises(ck.OutOfBoundsError, match="page_table must name"):
        assert np.isnan(
            target.get(ck.attention(q, *pools, lengths=lengths, page_table=bad))[1]
        ).all()
        ck.check_errors()
