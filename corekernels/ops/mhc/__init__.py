"""Manifold-constrained hyper-connections (mHC)."""

from .coeffs import mhc_coeffs, mhc_coeffs_backward, mhc_coeffs_forward
from .layer import mhc_apply, mhc_forward
from .mix import (
    mhc_post_res,
    mhc_post_res_backward,
    mhc_post_res_forward,
    mhc_pre,
    mhc_pre_backward,
    mhc_pre_forward,
)

__all__ = [
    "mhc_apply",
    "mhc_coeffs",
    "mhc_coeffs_backward",
    "mhc_coeffs_forward",
    "mhc_forward",
    "mhc_post_res",
    "mhc_post_res_backward",
    "mhc_post_res_forward",
    "mhc_pre",
    "mhc_pre_backward",
    "mhc_pre_forward",
]
