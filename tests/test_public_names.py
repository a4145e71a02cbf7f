"""Released names keep working, and Liger's have Liger's signatures."""

import inspect

import pytest

import corekernels as ck
from corekernels.adapters import liger

MHC = "allow_fp32=False, tmax=20, rms_eps=1e-06, pre_eps=0.0, sinkhorn_eps=1e-06, post_mult=2.0"
ALPHAS = "phi, b, alpha_pre, alpha_post, alpha_res"
NORM = "eps, offset=0.0, casting_mode='llama', in_place=True"
METRICS = "return_token_accuracy=False, return_predicted_tokens=False"

# For each function: its autograd class, and its parameters.
LIGER = {
    "cross_entropy": (
        "CrossEntropy",
        "input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, "
        "reduction='mean', label_smoothing=0.0, lse_square_scale=0.0, softcap=None, "
        f"return_z_loss=False, {METRICS}, loss_dtype=None, in_place=False",
    ),
    "fused_linear_cross_entropy": (
        "FusedLinearCrossEntropy",
        "input, weight, target, bias=None, ce_weight=None, ignore_index=-100, "
        "lse_square_scale=0.0, label_smoothing=0.0, reduction='mean', softcap=None, "
        f"return_z_loss=False, accum_dtype=None, use_token_scaling=False, {METRICS}, "
        "chunk_mem_const=1",
    ),
    "jsd": ("JSD", "input, target, shift_labels=None, beta=0.5, ignore_index=-100"),
    "fused_linear_jsd": (
        "FusedLinearJSD",
        "student_input, student_weight, teacher_input, teacher_weight, shift_labels=None, "
        "jsd_beta=0.5, ignore_index=-100, temperature=1.0, accum_dtype=None",
    ),
    "kl_div": (
        "KLDivLoss",
        "input, target, size_average=True, reduce=True, reduction='mean', log_target=False, "
        "eps=1e-10",
    ),
    "tvd": ("TVDLoss", "input, target, shift_labels=None, reduction='mean', ignore_index=-100"),
    "rms_norm": ("RMSNorm", f"X, W, {NORM}"),
    "fused_add_rms_norm": ("FusedAddRMSNorm", f"X, R, W, {NORM}"),
    "layer_norm": ("LayerNorm", "X, W, B, eps"),
    "group_norm": (
        "GroupNorm",
        "X, affine_scaling_weight, affine_shifting_bias, num_channels, num_groups, eps",
    ),
    "poly_norm": ("PolyNorm", "X, W, B, eps=1e-06, in_place=True"),
    "dyt": ("DyT", "x, alpha, gamma, beta"),
    "swiglu": ("SiLUMul", "a, b"),
    "geglu": ("GELUMul", "a, b"),
    "softmax": ("Softmax", "x"),
    "sparsemax": ("Sparsemax", "input, dim=-1"),
    "rope": ("Rope", "q, k, cos, sin, position_ids=None, unsqueeze_dim=1, rotary_dim=None"),
    "qwen2vl_mrope": ("Qwen2VLMRope", "q, k, cos, sin, mrope_section, unsqueeze_dim=1"),
    "multi_token_attention": (
        "MultiTokenAttention",
        "scores, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, sparse=False",
    ),
    "fused_neighborhood_attention": (
        "FusedNeighborhoodAttention",
        "query, key, value, kernel_size=7, dilation=1, scale=None",
    ),
    "mhc_coeffs": ("MHCCoeffs", f"x, {ALPHAS}, *, {MHC}"),
    "mhc_pre": ("MHCPre", "x, h_pre"),
    "mhc_post_res": ("MHCPostRes", "x, f_out, h_post, h_res"),
    "mhc_apply": (None, "x, f_out, h_pre, h_post, h_res, *, return_x_in=False"),
    "mhc_forward": (None, f"x, layer, {ALPHAS}, *, {MHC}, return_coeffs=False"),
}


@pytest.mark.parametrize("name", LIGER)
def test_a_liger_function_has_its_exact_signature_and_its_class(name):
    function_class, parameters = LIGER[name]
    found = inspect.signature(getattr(liger, "liger_" + name)).parameters.values()
    assert (
        str(inspect.Signature([p.replace(annotation=p.empty) for p in found])) == f"({parameters})"
    )
    assert function_class is None or callable(
        getattr(liger, f"Liger{function_class}Function").apply
    )


def test_all_lists_each_public_function_and_class_with_a_docstring():
    public = {name for name, value in vars(ck).items() if name[0] != "_" and callable(value)}
    assert public == set(ck.__all__)
    assert [name for name in public if not getattr(ck, name).__doc__] == []
