"""Other libraries' functions at their best settings. Each is imported only when it is called."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

_LIGER = "liger_kernel.transformers.functional"

os.environ["FLA_FLASH_QLA"] = "0"  # or FLA would hand its work to that other peer


def liger(name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(_LIGER), "liger_" + name)


def liger_fused_loss(hidden: int, scratch_bytes: int = 512 << 20) -> Callable[..., Any]:
    """With about as much scratch as ours has. Its default chunks make it far slower."""
    share = scratch_bytes // 2**14 // hidden
    return functools.partial(liger("fused_linear_cross_entropy"), chunk_mem_const=share)


def liger_chunks(hidden: int) -> None:
    """Make the models that Liger patches in this process use `liger_fused_loss`."""
    module = vars(importlib.import_module(_LIGER))
    module["liger_fused_linear_cross_entropy"] = liger_fused_loss(hidden)
