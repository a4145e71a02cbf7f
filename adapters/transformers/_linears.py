"""Linear layers that an op may stand in for: torch's, and PEFT's with one plain LoRA adapter."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import corekernels as ck
from corekernels.adapters.torch._backend import NAMES
from corekernels.adapters.torch._internals import children_of
from corekernels.ops.linear.lora import LoraLinear
from corekernels.ops.shared.fp8 import KEPT

from ._binding import CalledOverlay, Fusion, Overlay, bare, supported
from ._chains import casts_of, may_chain, run_keeping_casts
from ._probes import numbers, passes, require_same
from ._watch import Watch, changed, originals

LINEAR = originals(nn.Linear, "forward") + originals(F, "linear")
_DROPOUT = originals(nn.Dropout, "forward") + originals(nn.Identity, "forward")
_PEFT = "peft.tuners.lora.layer"


class Linear(NamedTuple):
    """The modules that hold a layer's parameters."""

    base: Any
    a: Any = None
    b: Any = None
    scale: float = 1.0
    dropout: Any = None
    """If it drops anything now."""
    watch: Watch = LINEAR

    @property
    def joins(self) -> bool:
        """Whether it can be part of a larger op."""
        return self.dropout is None and (self.b is None or self.b.bias is None)

    def dtype(self, given: torch.dtype, autocast: torch.dtype | None) -> torch.dtype | None:
        """That of its product with an input of dtype `given`, or None if it must run itself."""
        if autocast is not None:
            return autocast
        same = all(t is None or t.dtype == given for t in (self.base.weight, self.base.bias))
        # PEFT multiplies float32 factors in float32, whose range float16 lacks.
        narrowed = given == torch.float16 and self.a is not None and self.a.weight.dtype != given
        return given if same and not narrowed else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def plain_linear(module: Any, usable: Callable[..., bool] = supported) -> bool:
    if type(module) is not nn.Linear or not bare(module) or changed(LINEAR):
        return False
    return usable(module.weight, module.bias)


def is_adapted(module: Any) -> bool:
    """Whether it is one of PEFT's LoRA layers, of any kind."""
    return isinstance(module, getattr(sys.modules.get(_PEFT), "LoraLayer", ()))


def _same_formula(module: Any) -> None:
    def layer(function: Any) -> Any:
        return {"one": CalledOverlay(nn.Identity(), function, weight=numbers(1))}

    parts = {
        "lora_A": layer(torch.cos),
        "lora_B": layer(torch.sinh),
        "lora_dropout": layer(torch.exp),
    }
    state = {
        "disable_adapters": False,
        "merged": False,
        "active_adapters": ["one"],
        "lora_variant": {},
    }
    stand_in = Overlay(
        module, {"base_layer": torch.atan, "scaling": {"one": 0.3}, **parts, **state}
    )
    x = numbers(3, 8)
    require_same(x.atan() + 0.3 * x.exp().cos().sinh(), type(module).forward(stand_in, x))


_KNOWN: dict[type, Watch | None] = {}
"""For PEFT's class, what must stay as it is, or None if it computes something else."""


def lora_of(module: Any, usable: Callable[..., bool] = supported) -> Linear | str:
    """One of PEFT's layers as it is now, or why PEFT's code must run."""
    kind = type(module)
    if kind is not sys.modules[_PEFT].Linear or type(module.base_layer) is not nn.Linear:
        return f"its base is a {type(module.base_layer).__name__}, not a plain Linear"
    if kind not in _KNOWN:
        watch = originals(kind, "forward") + LINEAR + _DROPOUT
        _KNOWN[kind] = watch if passes(_same_formula, module) else None
    if (known := _KNOWN[kind]) is None or changed(known):
        return "its forward is not the one we know"
    if not bare(module) or not plain_linear(module.base_layer, usable):
        return "it has a hook, a forward of its own, or a weight that no op takes"
    if module.disable_adapters and module.merged:
        return "PEFT is about to unmerge it"
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or not active:
        return Linear(module.base_layer, watch=known)
    if len(active) > 1:
        return "several adapters are active"
    if variant := getattr(module, "lora_variant", {}).get(name := active[0]):
        return f"its adapter is a {type(variant).__name__}"
    a, b, dropout = (each[name] for each in (module.lora_A, module.lora_B, module.lora_dropout))
    usual = type(dropout) in (nn.Dropout, nn.Identity) and bare(dropout)
    if not (usual and plain_linear(a, usable) and plain_linear(b, usable) and a.bias is None):
        return "its adapter has a hook, or parts that we don't know"
    if not isinstance(scale := module.scaling[name], (int, float)):
        return "its scaling is not a number"
    drops = type(dropout) is nn.Dropout and dropout.training and dropout.p
    return Linear(module.base_layer, a, b, float(scale), dropout if drops else None, known)


def linear_of(module: Any, skip: frozenset[str]) -> Linear | None:
    if plain_linear(module):
        return Linear(module)
    found = lora_of(module) if "LoRA" not in skip and is_adapted(module) else None
    return found if isinstance(found, Linear) else None


def _takes(module: Any, fusion: Fusion) -> bool:
    """Whether `run_linear` may do more than call it."""
    if fusion.fp8 and type(module) is nn.Linear:
        return True
    return not torch.compiler.is_compiling() and is_adapted(module)


def run_linear(module: Any, fusion: Fusion, x: Tensor) -> Tensor:
    """`module(x)`, as one op if it has a LoRA adapter or is to run in FP8."""
    layer = linear_of(module, fusion.skip) if _takes(module, fusion) and supported(x) else None
    dtype = layer and layer.dtype(x.dtype, autocast_dtype(x))
    if not (layer and dtype) or (layer.a is None and not fusion.fp8):
        return module(x)
    arrays = {"x": x, "weight": layer.base.weight, "bias": (bias := layer.base.bias)}
    arrays |= {"lora_a": layer.a and layer.a.weight, "lora_b": layer.b and layer.b.weight}
    if layer.b and layer.b.bias is not None:
        own = layer.scale * layer.b.bias
        arrays["bias"] = (own if bias is None else own + bias).to(layer.base.weight.dtype)
    if layer.dropout:  # in PEFT's dtype, which decides the numbers that are drawn
        dropped = layer.dropout(module._cast_input_dtype(x, layer.a.weight.dtype))
        arrays["lora_input"] = dropped.to(dtype)
    if not (fusion.keeps_casts and may_chain(x)):
        return ck.lora_linear(**arrays, scale=layer.scale, fp8=fusion.fp8)
    arrays["weight" + KEPT] = casts_of(layer.base)
    options = LoraLinear.options(scale=layer.scale, compute_dtype=NAMES[dtype], fp8=True)
    return run_keeping_casts(LoraLinear, options, arrays)


def linear_children(module: Any, fusion: Fusion) -> dict[str, Any]:
    """The attributes of an `Overlay` whose forward, and the methods under it, call `run_linear`."""
    if not fusion.fp8 and (torch.compiler.is_compiling() or _PEFT not in sys.modules):
        return {}
    taken = ((name, child) for name, child in children_of(module).items() if _takes(child, fusion))
    known = {n: CalledOverlay(c, functools.partial(run_linear, c, fusion)) for n, c in taken}
    methods = ((name, getattr(type(module), name)) for name in fusion.methods if known)
    return known | {name: functools.partial(f, Overlay(module, known)) for name, f in methods}
