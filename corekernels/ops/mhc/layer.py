"""A whole hyper-connection, from its three ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from corekernels.runtime.views import Array

from .coeffs import mhc_coeffs
from .mix import mhc_post_res, mhc_pre


def mhc_apply(
    x: Array, f_out: Array, h_pre: Array, h_post: Array, h_res: Array, *, return_x_in: bool = False
) -> Any:
    """`mhc_post_res(x, f_out, h_post, h_res)`, then `mhc_pre(x, h_pre)` if `return_x_in` is set.

    Example:
        >>> x, one = np.float32([[2]]), np.float32([1])
        >>> mhc_apply(x, 10 * one, 3 * one, one, one[None], return_x_in=True)
        (array([[12.]], dtype=float32), array([6.], dtype=float32))
    """
    y = mhc_post_res(x, f_out, h_post, h_res)
    return (y, mhc_pre(x, h_pre)) if return_x_in else y


def mhc_forward(
    x: Array,
    layer: Callable[[Array], Array],
    phi: Array,
    b: Array,
    alpha_pre: Array,
    alpha_post: Array,
    alpha_res: Array,
    *,
    return_coeffs: bool = False,
    **options: Any,
) -> Any:
    """Run `layer` inside a hyper-connection, which takes the place of `x + layer(x)`.

        h_pre, h_post, h_res = mhc_coeffs(x, phi, b, alpha_pre, alpha_post, alpha_res, **options)
        y = mhc_post_res(x, layer(mhc_pre(x, h_pre)), h_post, h_res)

    It has no `mhc_backward`: use autograd, or the three ops' own backward functions.

    Args:
        x: Shape (..., streams, hidden).
        layer: Maps an array of shape (..., hidden), in x's dtype, to one of that shape.
        return_coeffs: Return (y, (h_pre, h_post, h_res)), and not y alone.

    Example:
        >>> x, phi, one = np.ones((2, 1), "f"), np.zeros((2, 8), "f"), np.ones((), "f")
        >>> mhc_forward(x, lambda v: 10 * v, phi, np.zeros(8, "f"), one, one, one).round(3)
        array([[11.],
               [11.]], dtype=float32)
    """
    h_pre, h_post, h_res = mhc_coeffs(x, phi, b, alpha_pre, alpha_post, alpha_res, **options)
    y = mhc_post_res(x, layer(mhc_pre(x, h_pre)), h_post, h_res)
    return (y, (h_pre, h_post, h_res)) if return_coeffs else y
