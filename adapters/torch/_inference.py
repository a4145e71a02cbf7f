"""Lets kernels that write in place run outside `no_grad`, as inference engines call them."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ._internals import base_of


def read(tensor: Any) -> Any:
    """An argument that is only read, such as an `nn.Parameter`, as a constant."""
    return tensor.detach() if getattr(tensor, "requires_grad", False) else tensor


def overwritten(tensor: Any) -> Any:
    """An activation to overwrite unseen by autograd. A backward pass that reaches it raises.

    A leaf is left for the op to refuse, and so is anything under `torch.compile`.
    """
    if not getattr(tensor, "requires_grad", False) or torch.compiler.is_compiling():
        return tensor
    whole = base_of(tensor)
    if whole.is_leaf:
        return tensor
    whole.register_hook(_refuse)
    # Not detach(): once its version moved, torch would refuse any use of a view made by split().
    return tensor.data


def _refuse(gradient: torch.Tensor) -> NoReturn:
    raise NotImplementedError(
        "corekernels: this tensor was overwritten by an inference kernel, which has no backward; "
        "train with the functions of corekernels.adapters.torch"
    )
