"""Tables half a head wide: each function keeps its reading, warns once, and obeys rotary_dim."""

import pytest
import torch

import corekernels.adapters.torch as ck
from corekernels.adapters import liger, mnn
from corekernels.ops.shared import angles

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WHOLE, HALF = [-5, -6, -7, -8, 1, 2, 3, 4], [-3, -4, 1, 2, 5, 6, 7, 8]
DEFAULTS = [(ck.rope, WHOLE), (ck.qk_norm_rope, HALF), (liger.liger_rope, WHOLE)]


@pytest.fixture(autouse=True)
def unwarned(monkeypatch, forget_programs):
    monkeypatch.setattr(angles, "_warned", set())


def quarter_turn(function, table=(1, 4), batch=1, dim=8, device="cpu", **options):
    q, cos = torch.arange(1.0, dim + 1).repeat(batch, 1, 1, 1), torch.zeros(table)
    q, cos = q.to(device), cos.to(device)
    return function(q, q, cos, cos + 1, **options)[0][0].ravel().tolist()


@pytest.mark.parametrize(("function", "default"), DEFAULTS)
def test_an_ambiguous_table_warns_once_and_rotary_dim_settles_it(device, function, default):
    assert quarter_turn(function, device=device, rotary_dim=8) == WHOLE
    assert quarter_turn(function, device=device, rotary_dim=4) == HALF
    with pytest.warns(UserWarning, match="pass rotary_dim=8 or rotary_dim=4") as caught:
        for batch in (1, 1, 2):
            assert quarter_turn(function, batch=batch, device=device) == default
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("function", "default"), DEFAULTS[1:])
def test_the_warning_breaks_no_graph(function, default):
    compiled = torch.compile(function, fullgraph=True, backend="eager", dynamic=True)
    with pytest.warns(UserWarning, match="rotary_dim"):
        assert quarter_turn(compiled) == default


def test_tables_with_one_reading_do_not_warn():
    for function, _ in DEFAULTS:
        assert quarter_turn(function, (1, 8)) == WHOLE
    assert quarter_turn(ck.rope, (1, 3), dim=6) == [-4, -5, -6, 1, 2, 3]
    assert quarter_turn(liger.liger_rotary_pos_emb_gpt_oss) == WHOLE
    assert quarter_turn(mnn.FusedRoPE(4, "rope"), (1, 1, 1, 4)) == HALF
    with torch.no_grad():
        assert quarter_turn(ck.nn.QKNormRoPE(8, rotary_dim=8))[0] < 0


def test_liger_takes_any_other_width_for_the_rotated_part():
    assert quarter_turn(liger.liger_rope, (1, 2)) == [-2, 1, 3, 4, 5, 6, 7, 8]
    assert quarter_turn(liger.liger_rope, (1, 1, 1, 6)) == [-4, -5, -6, 1, 2, 3, 7, 8]
    assert quarter_turn(liger.liger_rope, (1, 6), rotary_dim=8) == WHOLE


def test_ligers_vision_form_has_tokens_first():
    q, k, (cos, sin) = torch.randn(5, 3, 8), torch.randn(5, 2, 8), torch.randn(2, 5, 1, 4).tile(2)
    expected = [x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin for x in (q, k)]
    found = liger.liger_rotary_pos_emb_vision(q, k, cos[:, 0], sin[:, 0])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("rotary_dim", "message"),
    [(6, "cos must be 3 or 6 wide"), (5, "must be even"), (10, "must be at most 8")],
)
def test_the_fused_rotation_refuses_a_rotary_dim_that_does_not_fit(rotary_dim, message):
    with pytest.raises(ValueError, match="qk_norm_rope: .*" + message):
        quarter_turn(ck.qk_norm_rope, rotary_dim=rotary_dim)
