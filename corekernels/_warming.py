"""Compiles kernels ahead of their first call."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from .ops import activations, norms
from .runtime import checks, driver
from .runtime.phantom import Phantom
from .runtime.views import FLOATS, dtype_name

Recipe = Callable[[Phantom, Phantom], Any]
"""Makes the calls of an op on rows `x`, and a `weight` of their width."""


def _packed(function: Callable[..., Any]) -> Recipe:
    return lambda x, weight: function(replace(x, shape=(x.shape[0], 2 * x.shape[1])))


def _add_norm(x: Phantom, weight: Phantom) -> None:
    for rounding in (True, False):
        norms.fused_add_rms_norm(x, x, weight, round_before_mean=rounding)


def _quantize(x: Phantom, weight: Phantom) -> None:
    experts = replace(x, shape=(2, x.shape[0], 2 * x.shape[1]))
    scale, counts = (Phantom(x.device, (2,), dtype) for dtype in ("float32", "int32"))
    for zero in (True, False):
        activations.silu_and_mul_nvfp4(experts, scale, counts, zero_masked_rows=zero)


RECIPES: dict[str, Recipe] = {
    "rms_norm": norms.rms_norm,
    "fused_add_rms_norm": _add_norm,
    "qk_norm": lambda x, weight: norms.qk_norm(x, x, weight, weight),
    "silu_and_mul": _packed(activations.silu_and_mul),
    "gelu_and_mul": _packed(activations.gelu_and_mul),
    "gelu_tanh_and_mul": _packed(activations.gelu_tanh_and_mul),
    "silu_and_mul_nvfp4": _quantize,
}


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def warm_up(
    ops: str | Iterable[str],
    widths: int | Iterable[int],
    dtypes: Any = "bfloat16",
    *,
    device: int = 0,
    jobs: int | None = None,
    progress: bool = False,
) -> None:
    """Compile and load the serving kernels for a model's sizes, so that no request waits for it.

    They serve any number of tokens, in place or not, and stay in the disk cache for later
    processes. No array is allocated and no kernel runs.

    Args:
        ops: Any of rms_norm, fused_add_rms_norm, qk_norm, silu_and_mul, gelu_and_mul,
            gelu_tanh_and_mul and silu_and_mul_nvfp4.
        widths: The row widths to compile each op for. A gated op's is that of one half.
        dtypes: Names or dtypes. Weights are taken to have the same one.
        device: The GPU's index.
        jobs: How many kernels compile at once. By default, one for each core.
        progress: Show a progress bar on standard error.

    Raises:
        SetupError: If this machine can't compile or load kernels.

    Example:
        >>> warm_up(["rms_norm", "silu_and_mul"], [4096, 14336])  # doctest: +SKIP
    """
    from tqdm import tqdm

    try:
        ops, dtypes = _several(ops), [dtype_name(dtype) for dtype in _several(dtypes)]
        widths = [checks.option("widths", width, "int") for width in _several(widths)]
        for op, width, dtype in (wanted := list(itertools.product(ops, widths, dtypes))):
            checks.one_of("ops", op, RECIPES)
            checks.number("widths", width, least=1)
            checks.one_of("dtypes", dtype, FLOATS)
            if op == "silu_and_mul_nvfp4" and width % 16:
                raise ValueError(f"widths must be multiples of 16 for {op}, got {width}")
        checks.number("device", checks.option("device", device, "int"), least=0)
        checks.number("jobs", checks.option("jobs", jobs, "int | None"), least=1)
    except (TypeError, ValueError) as error:
        raise type(error)(f"warm_up: {error}") from None
    gpu = driver.cuda_device(device)

    def compile_one(op: str, width: int, dtype: str) -> None:
        for rows in (2, 1):  # at an odd width, only a single row is aligned
            RECIPES[op](Phantom(gpu, (rows, width), dtype), Phantom(gpu, (width,), dtype))

    # Threads are enough: NVRTC runs without the interpreter's lock.
    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        pending = [pool.submit(compile_one, *job) for job in dict.fromkeys(wanted)]
        for done in tqdm(as_completed(pending), "compiling", len(pending), disable=not progress):
            done.result()
