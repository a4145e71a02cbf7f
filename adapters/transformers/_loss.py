"""The language model's own forward, with its head and loss replaced by one fused op."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss import loss_utils
from transformers.loss.loss_utils import ForCausalLMLoss

import corekernels as ck
from corekernels.adapters.torch._internals import (
    children_of,
    global_hooks,
    hooks,
    is_replica,
    pre_hooks,
)

from . import _embedding
from ._ahead import compile_ahead
from ._attention import FSDP
from ._binding import CalledOverlay, Fusion, Overlay, bare, inserted_by, supported, wrapped
from ._chains import may_chain
from ._linears import LINEAR, autocast_dtype
from ._probes import Operators, Probe, Spy, numbers, require_same
from ._reading import Hidden, reading
from ._watch import Forward, Unrecognised, changed, original, originals, unmet
from ._watch import Settings as Expected

_METRICS = ("token_accuracy", "predicted_tokens")
_TENSOR_PARALLEL = ("torch.distributed.tensor", "transformers.distributed.tensor_parallel")
_CROSS_ENTROPY = originals(loss_utils, "fixed_cross_entropy") + originals(F, "cross_entropy")
_STOCK_LOSS = ForCausalLMLoss if original(ForCausalLMLoss) else None


class Settings(NamedTuple):
    logits: str
    """As given to `patch`."""
    labels_at: int
    """The place of `labels` among the forward's arguments."""
    bending: dict[str, Any]
    """The `logit_scale` and `softcap` between the head and the loss."""
    resting_on: Expected
    """The attributes from which those come."""
    max_scratch_bytes: int | None = None


def active_head(model: Any) -> Any:
    """The head, or the copy of it that PEFT's `modules_to_save` trains."""
    head = model.lm_head
    if type(head).__name__ != "ModulesToSaveWrapper" or not bare(head):
        return head
    active = [] if head.disable_adapters else head.active_adapters
    if len(active) == 1 and active[0] in head.modules_to_save:
        return head.modules_to_save[active[0]]
    return head


def _only_meddler(head: Any, packages: str | tuple[str, ...]) -> bool:
    """Whether these packages, and nothing else, have hooked or wrapped the head."""
    added = hooks(head) + ([head.forward] if wrapped(head) else [])
    return bool(added) and inserted_by(added, packages)


def _split_by_vocabulary(weight: Any) -> bool:
    placements: Any = getattr(weight, "placements", ())
    return len(placements) == 1 and placements[0].is_shard(0)


def head_obstacle(head: Any, usable: Callable[..., bool] = supported) -> str | None:
    """Why the head can't be folded into the loss."""
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"lm_head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if name := changed(LINEAR):
        return f"something else has replaced torch's {name}"
    if global_hooks():
        return "there is a hook on all modules"
    if bare(head):
        plain = usable(head.weight, head.bias)
        return None if plain else "lm_head's weight has a type, dtype or device that no op takes"
    if _only_meddler(head, FSDP):
        return None
    if _only_meddler(head, _TENSOR_PARALLEL) and _split_by_vocabulary(head.weight):
        return None
    return "lm_head has a hook, or a forward of its own"


def loss_obstacle(model: Any) -> str | None:
    if model.loss_function is not _STOCK_LOSS:
        return "the model has its own loss_function"
    name = changed(_CROSS_ENTROPY)
    return name and f"something else has replaced {name}"


@torch.compiler.disable
def _call_sharded(head: Any, x: Tensor, loss: Forward) -> Any:
    """FSDP gathers the weight, and reduces its gradient, only around a call of the module."""
    head.forward = lambda x: loss(x, head.weight, bias=head.bias)
    try:
        return head(x)
    finally:
        del head.forward


class _Loss:
    """Stands in for `lm_head` and `loss_function` during one call of the model."""

    def __init__(self, model: Any, settings: Settings, options: dict[str, bool]) -> None:
        self.model, self.options = model, options
        self.fused: Any = settings.bending | {"max_scratch_bytes": settings.max_scratch_bytes}
        self.hidden: Any = None
        self.tied_weight: Tensor | None = None
        self.metrics: dict[str, Tensor] = {}
        self.compiling: contextlib.ExitStack | None = None

    def compile_beside_layers(self, head: Any, labels: Tensor) -> None:
        """For a call that trains, with a hidden state in the head's dtype."""
        if not (may_chain(head.weight) and bare(head) and torch.is_grad_enabled()):
            return
        wrt = ("x", "weight", "bias") if head.weight.requires_grad else ("x",)
        options = {"wrt": wrt, "compute_dtype": autocast_dtype(head.weight), **self.fused}

        def plan(weight: Any, target: Any, bias: Any) -> None:
            x = dataclasses.replace(weight, shape=(*target.shape, weight.shape[1]), strides=None)
            ck.fused_linear_cross_entropy_forward(
                x, weight, target, bias, **options, **self.options
            )

        if type(labels) is Tensor:
            key = head.weight.shape, head.weight.dtype, head.weight.device, *options.values()
            self.compiling = compile_ahead(key, plan, (head.weight, labels, head.bias))

    def lm_head(self, hidden: Tensor) -> Tensor:
        """Keep the input, and give the model no logits to scale or cap."""
        self.hidden = hidden
        if self.compiling:
            self.compiling.close()
        return hidden.new_empty(0)

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        if self.hidden is None and not supported(logits):
            rest = (num_items_in_batch, ignore_index, shift_labels)
            return ForCausalLMLoss(logits, labels, vocab_size, *rest)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        device = (logits if self.hidden is None else self.hidden).device
        divisor = num_items_in_batch
        divisor = divisor.to(device) if isinstance(divisor, Tensor) else divisor
        options: Any = {"ignore_index": ignore_index, "divisor": divisor, **self.options}
        target = shift_labels.to(device)
        if self.hidden is None:
            found = ck.cross_entropy(logits, target.reshape(logits.shape[:-1]), **options)
        else:
            found = self._fused(target, options)
        if not self.options:
            return found
        self.metrics = {name: getattr(found, name) for name in _METRICS}
        return found.loss

    def _fused(self, target: Tensor, options: dict[str, Any]) -> Any:
        def loss(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            rows = target.reshape(x.shape[:-1])
            return ck.fused_linear_cross_entropy(x, weight, rows, bias, **options, **self.fused)

        head, x = active_head(self.model), self.hidden
        if _only_meddler(head, FSDP):
            return _call_sharded(head, x, loss)
        for lay_out in pre_hooks(head):  # tensor parallel may gather the tokens
            x = lay_out(head, (x,))
            x = x[0] if isinstance(x, tuple) else x
        found = loss(x, head.weight if self.tied_weight is None else self.tied_weight, head.bias)
        if self.options:
            return type(found)(*map(_whole, found))
        return _whole(found)


def _whole(t: Any) -> Any:
    return t.full_tensor() if hasattr(t, "full_tensor") else t


@functools.cache
def _with_metrics(output: type) -> type:
    """The output class with more fields: DDP and FSDP rebuild an output from its items."""
    fields = [(name, Any, dataclasses.field(default=None)) for name in _METRICS]
    # Pickle could not find this class by its name.
    methods = {"__reduce__": lambda self: (_output_with_metrics, (output, dict(self)))}
    return dataclasses.make_dataclass(output.__name__, fields, bases=(output,), namespace=methods)


def _output_with_metrics(output: type, items: dict[str, Any]) -> Any:
    return _with_metrics(output)(**items)


def _trainer_predicts(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether Trainer will take predictions from this call. It tells the model nothing of that."""
    if model.training or torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling() or is_replica(model):
        # The caller is out of sight, so any call that may be Trainer's counts.
        return "num_items_in_batch" in kwargs or not getattr(model, "accepts_loss_kwargs", True)
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "prediction_step":
        frame = frame.f_back
    return frame is not None and not frame.f_locals.get("prediction_loss_only")


def _wants_logits(when: str, model: Any, kwargs: dict[str, Any]) -> bool:
    always = when == "always" or (when == "eval" and not model.training)
    return always or _trainer_predicts(model, kwargs)


def _forward(
    fusion: Fusion,
    self: Any,
    *args: Any,
    return_logits: bool | None = None,
    skip_logits: bool | None = None,
    **kwargs: Any,
) -> Any:
    options = {f"return_{name}": True for name in _METRICS if kwargs.pop(f"return_{name}", 0)}
    at = fusion.detail.labels_at
    labels = args[at] if len(args) > at else kwargs.get("labels")
    if labels is None or loss_obstacle(self):
        if options:
            raise ValueError(f"{', '.join(options)} needs labels and the stock loss_function")
        if labels is None:
            return fusion.stock(self, *args, **kwargs)
        with reading(None, labels, kwargs, unseen=False):
            return fusion.stock(self, *args, **kwargs)
    if return_logits is None and skip_logits is not None:
        return_logits = not skip_logits
    if return_logits is None:
        return_logits = _wants_logits(fusion.detail.logits, self, kwargs)
    loss, head = _Loss(self, fusion.detail, options), active_head(self)
    replaced: dict[str, Any] = {"loss_function": loss.loss_function}
    foldable = head_obstacle(head) is None and not unmet(self, fusion.detail.resting_on)
    if foldable and not return_logits:
        replaced["lm_head"] = loss.lm_head
        loss.compile_beside_layers(head, labels)
        only_ids = not args and kwargs.get("inputs_embeds") is None
        if only_ids and (embedded := _embedding.embed(self, head, kwargs.get("input_ids"))):
            kwargs["input_ids"], (kwargs["inputs_embeds"], loss.tied_weight) = None, embedded
    with reading(getattr(self, "model", None), labels, kwargs, unseen="lm_head" in replaced):
        output = fusion.stock(Overlay(self, replaced), *args, **kwargs)
    if options and not loss.metrics:
        raise TypeError(f"{', '.join(options)} needs logits that are a plain 16 or 32-bit tensor")
    return _finished(output, loss)


def _finished(output: Any, loss: _Loss) -> Any:
    skipped = loss.hidden is not None
    if isinstance(output, tuple):
        metrics = [metric for metric in loss.metrics.values() if metric is not None]
        # A balancing loss may come before the empty stand-in for the logits.
        at = 1 + (output[1].ndim == 0)
        return *output[:at], None if skipped else output[at], *output[at + 1 :], *metrics
    items = {name: item for name, item in output.items() if not (skipped and name == "logits")}
    kind: Any = type(output)
    return (_with_metrics(kind) if loss.metrics else kind)(**items, **loss.metrics)


def _bending(probe: Probe, parts: dict[str, Any], given: dict[str, Any]) -> dict[str, float]:
    """From what the logits 2**-40 and 2**40 become, in a row as wide as the real ones."""
    operators, seen = Operators(), []
    model = probe.module
    width = getattr(model.lm_head, "out_features", 0) or model.config.get_text_config().vocab_size
    row = torch.full((1, 1, width), 2.0**40, dtype=torch.float64)
    row[..., 0] = 2.0**-40

    def head(x: Tensor) -> Tensor:
        probe.reads.clear()  # only what it reads from here on can change the loss
        return row

    def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if logits.shape != row.shape:
            raise Unrecognised("its loss takes only some of the logits")
        seen.extend(logits[0, 0, :2].tolist())
        return logits.sum()

    own = {"lm_head": head, "loss_function": operators.unseen(loss_function)}
    with operators:
        probe.bare(probe.spy(**parts | own), **given)
    operators.require_only("mul", "div", "tanh")
    tiny, huge = seen
    scale = tiny * 2.0**40
    assert scale > 0
    return {"logit_scale": scale} | ({"softcap": huge} if huge < scale * 2.0**39 else {})


def recognise(probe: Probe, logits: str, max_scratch_bytes: int | None) -> Fusion:
    names = list(inspect.signature(probe.kind.forward).parameters)
    if "labels" not in names or "loss_function" not in probe.bare.__code__.co_names:
        raise Unrecognised("its forward does not hand labels to loss_function")
    hidden = Hidden(last_hidden_state=numbers(2, 3, 8).flip(1))
    inner = {
        name: Spy(probe, child, (name,), {}) for name, child in children_of(probe.module).items()
    }
    parts: dict[str, Any] = {
        n: CalledOverlay(spy, lambda *_, **__: hidden) for n, spy in inner.items()
    }
    parts |= {"config__output_router_logits": False, "loss_function": ForCausalLMLoss}
    given: Any = {"labels": torch.tensor([[0, 4, 1], [2, -100, 3]]), "num_items_in_batch": 7}
    given["input_ids"] = torch.ones(2, 3, dtype=torch.int64)
    bending = _bending(probe, parts, given)
    resting_on = tuple(
        (path, value)
        for path, value in probe.settings()
        if type(value) is not bool and path[-1] != "vocab_size"
    )
    detail = Settings(logits, names.index("labels") - 1, bending, resting_on, max_scratch_bytes)

    sizes = ("vocab_size", "config__vocab_size", "config__text_config__vocab_size")
    parts |= dict.fromkeys(sizes, 5)
    parts["lm_head"] = linear = nn.Linear(8, 5, bias=False, device="meta")
    linear.weight = nn.Parameter(20 * numbers(5, 8))  # large, to meet a soft cap
    spy, fusion = probe.spy(**parts), probe.fusion("loss", _forward, detail)
    trying = dataclasses.replace(
        fusion, stock=probe.bare, detail=detail._replace(resting_on=(), max_scratch_bytes=None)
    )
    require_same(
        _forward(trying, spy, return_logits=False, **given).loss, probe.bare(spy, **given).loss
    )
    return fusion
