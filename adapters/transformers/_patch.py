"""`patch` and `unpatch`, for a model or for all of a trainer's."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from corekernels.runtime import checks

from ._binding import unbind
from ._chains import forget_casts
from ._methods import TRL
from ._patcher import PARTS, Patcher, Report
from ._probes import leaving_no_cycles

_LOGITS = ("on_request", "eval", "always")
_PRECOMPUTED = "TRL has precomputed them with its own kernels, which round otherwise"


def _require_fp8(model: nn.Module) -> None:
    for device in {p.device for p in model.parameters() if p.is_cuda}:
        if torch.cuda.get_device_capability(device) != (9, 0):
            raise ValueError(
                f"patch: fp8 needs a Hopper GPU, got {torch.cuda.get_device_name(device)}"
            )


def _is_trainer(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def _models(function: str, given: Any) -> dict[str, nn.Module]:
    """A model, or a trainer's with its reference and teachers, by their prefixes in the report."""
    if _is_trainer(given):
        others = {f"{name}.": getattr(given, name, None) for name in ("ref_model", "teacher_model")}
        teachers = (getattr(given, "teacher_models", None) or {}).items()
        others |= {f"teacher_models.{name}.": teacher for name, teacher in teachers}
        return {"": given.model} | {n: m for n, m in others.items() if isinstance(m, nn.Module)}
    if not isinstance(given, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(given).__name__}")
    return {"": given}


def _patch_new_models(trainer: Any, **options: Any) -> None:
    """With `model_init`, each `train` starts from a new model."""

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        patch(model := type(trainer).call_model_init(trainer, *args, **kwargs), **options)
        return model

    trainer.call_model_init = call_model_init


def patch(
    model: Any,
    *,
    logits: str = "on_request",
    unpad: bool | None = None,
    skip: Collection[str] = (),
    fp8: bool = False,
    max_scratch_bytes: int | None = None,
) -> Report:
    """Fuse the parts of this model, and of no other, wherever they compute a form that we have.

    Parameters, buffers and `state_dict` keys stay as they are. Whatever can't be fused exactly is
    left alone. Patching again is harmless, and reports on the model as it is by then.

    A call with `labels` now returns `logits=None`. It also takes `return_logits`,
    `return_token_accuracy` and `return_predicted_tokens`; only the first forms the logits.
    `skip_logits` is its opposite. Trainer's `predict` and `compute_metrics` get their logits.

    Args:
        model: A transformers model, or a module that holds one, such as PEFT's or DDP's. Or a
            trainer, such as TRL's: then its model, and any reference model and teachers.
        logits: When a call with labels returns logits unless it says otherwise: "on_request",
            "eval" (after `model.eval()`) or "always".
        unpad: When the tokens that `attention_mask` marks as padding are dropped. By default, in
            calls that return a loss but neither logits nor hidden states. With True in the others
            too, and then the hidden states at padded positions are zeros. With False, never.
        skip: Parts to leave, with whatever builds on them: "norms", "RoPE", "MLP", "residual adds",
            "recomputed inputs", "masks", "attention", "padding", "loss", "LoRA",
            "log-probabilities", "experts", "routers", "expert blocks", "linear attention", and
            "FP8 casts", which `fp8` otherwise keeps of the weights.
        fp8: Round the operands of the attention's, the MLP's and the experts' linear layers to
            FP8, forward and backward. This changes the results. The weights and the head stay as
            they are. Of the GPUs only Hopper can.
        max_scratch_bytes: The most logits that the loss holds, as in `fused_linear_cross_entropy`.
            With room for all of a batch's it is a few percent faster.

    Returns:
        What was fused, what was left, and why. If nothing was fused, there is also a warning.
    """
    models = _models("patch", model)
    if logits not in _LOGITS:
        raise ValueError(f"patch: logits must be one of {_LOGITS}, got {logits!r}")
    if not (unpad is None or isinstance(unpad, bool)):
        raise TypeError(f"patch: unpad must be True, False or None, got {unpad!r}")
    parts = frozenset([skip] if isinstance(skip, str) else skip)
    if unknown := parts - set(PARTS):
        raise ValueError(
            f"patch: skip must name parts among {PARTS}, got {min(unknown, key=str)!r}"
        )
    if not isinstance(fp8, bool):
        raise TypeError(f"patch: fp8 must be True or False, got {fp8!r}")
    try:
        limit = checks.option("max_scratch_bytes", max_scratch_bytes, "int | None")
        checks.number("max_scratch_bytes", limit, least=1)
    except (TypeError, ValueError) as error:
        raise type(error)(f"patch: {error}") from None
    for each in models.values() if fp8 else ():
        _require_fp8(each)
    for each in models.values():
        for module in each.modules():
            vars(module).pop(TRL, None)
            forget_casts(module)
    with leaving_no_cycles():
        reports = {
            n: Patcher(each, logits, unpad, parts, fp8, limit).run() for n, each in models.items()
        }
    report = reports.pop("")
    for prefix, other in reports.items():
        for part, names in other.fused.items():
            report.fused.setdefault(part, []).extend(prefix + name for name in names)
        for part, reasons in other.left.items():
            report.left.setdefault(part, {}).update({prefix + n: why for n, why in reasons.items()})
    if _is_trainer(model) and model.model_init is not None:
        _patch_new_models(
            model, logits=logits, unpad=unpad, skip=parts, fp8=fp8, max_scratch_bytes=limit
        )
    if _is_trainer(model) and getattr(model.args, "precompute_ref_log_probs", False):
        report.left.setdefault("log-probabilities", {})["ref_model"] = _PRECOMPUTED
    if not report.fused:
        reason = next(why for reasons in report.left.values() for why in reasons.values())
        warnings.warn(f"patch: fused nothing in {type(model).__name__}: {reason}", stacklevel=2)
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    for each in _models("unpatch", model).values():
        for module in each.modules():
            unbind(module)
            forget_casts(module)
            vars(module).pop(TRL, None)
    vars(model).pop("call_model_init", None)
