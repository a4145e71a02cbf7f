"""The private names of torch that we rely on. Start here when a new torch breaks something."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as _all_modules
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only

Hook = Callable[..., Any]

# What may be watching torch's operators.
dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._is_torch_function_mode_enabled
transforms_active = torch._C._are_functorch_transforms_active
tracing = torch._C._is_tracing
never_compiled = torch._disable_dynamo

# Quicker than their public forms: torch.cuda.current_stream() costs 9 microseconds.
# A CPU build has neither getter.
TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", int)
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", int)
count_write = torch._C._increment_version

unwrap_if_dead = torch._C._functorch.unwrap_if_dead
map_tensors = tree_map_only


def wrapper_like(kind: Any, tensor: torch.Tensor) -> Any:
    """A contiguous instance of a subclass, with this shape, dtype and device but no memory."""
    with torch._C.DisableTorchFunctionSubclass():
        return kind._make_wrapper_subclass(
            kind, tensor.shape, dtype=tensor.dtype, device=tensor.device
        )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def writes_to(tensor: torch.Tensor) -> int:
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def stands_for_zeros(tensor: torch.Tensor) -> bool:
    """Autograd may pass such a gradient, which has no memory."""
    return tensor._is_zerotensor()


def shard_of(tensor: Any) -> Any:
    """A DTensor's local part, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def children_of(module: Any) -> dict[str, Any]:
    """The module's own table, which shows later changes and keeps repeats and None."""
    return module._modules


def parameters_of(module: Any) -> dict[str, Any]:
    """Likewise."""
    return module._parameters


def replica_of(module: Any) -> Any:
    """What `DataParallel` would get from the module's class."""
    return type(module)._replicate_for_data_parallel(module)


def is_replica(module: Any) -> bool:
    return getattr(module, "_is_replica", False)


def is_under_fsdp(module: Any) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_compiled(module: Any) -> bool:
    return module._compiled_call_impl is not None


def hooks(module: Any) -> list[Hook]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def pre_hooks(module: Any) -> list[Hook]:
    return [*module._forward_pre_hooks.values()]


def keyword_hooks(module: Any) -> list[Hook]:
    """Those that get a call's keyword arguments."""
    found = [module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs]
    return found + [module._forward_hooks[key] for key in module._forward_hooks_with_kwargs]


def global_hooks() -> bool:
    return bool(_all_modules._has_any_global_hook())


def result_is_seen(module: Any) -> bool:
    return bool(module._forward_hooks)


def inputs_are_seen(module: Any) -> bool:
    """Whether a hook observes a call's arguments, or their gradients."""
    if module._forward_pre_hooks or module._backward_pre_hooks or module._backward_hooks:
        return True
    return bool(module._forward_hooks_with_kwargs or _all_modules._has_any_global_hook())


def last_op_is_seen(module: Any) -> bool:
    """A hook from `register_backward_hook` gets the gradients of the forward's last operation."""
    if module._backward_hooks and not module._is_full_backward_hook:
        return True
    everywhere = _all_modules._global_backward_hooks
    return bool(everywhere) and not _all_modules._global_is_full_backward_hook
