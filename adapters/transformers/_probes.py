"""Checks that the installed transformers computes what our forwards do.

Each runs the class's forward and ours on a tiny stand-in for the module. The stand-in has only the
attributes that we know of, so a forward that has gained an option fails too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

import corekernels as ck

from . import _layers, _rotary
from ._attention import Visibility
from ._binding import Fusion, Overlay
from ._watch import Forward, Unrecognised


def _numbers(*shape: int) -> Tensor:
    """Irregular values that leave the random generator alone."""
    return torch.arange(1.0, torch.Size(shape).numel() + 1).float().square().sin().view(shape)


def _stand_in(kind: type, **attributes: Any) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


def _require_same(stock: Callable[[], Any], ours: Callable[[], Any]) -> None:
    try:
        with torch.no_grad():
            torch.testing.assert_close(ours(), stock(), rtol=2e-5, atol=2e-5)
    except Exception as error:
        detail = (
            "gives another result" if isinstance(error, AssertionError) else f"raised {error!r}"
        )
        raise Unrecognised(f"its forward is not the one we know: a trial {detail}") from error


def _compare(stand_in: Any, fusion: Fusion, *args: Any, **kwargs: Any) -> None:
    _require_same(
        lambda: fusion.stock(stand_in, *args, **kwargs),
        lambda: fusion.forward(fusion, stand_in, *args, **kwargs),
    )


def norm(kind: type, fusion: Fusion) -> None:
    attributes = {"weight": _numbers(8), fusion.family.eps: 0.25}
    _compare(_stand_in(kind, **attributes), fusion, _numbers(3, 8))


def mlp(kind: type, fusion: Fusion, activation: nn.Module) -> None:
    family = fusion.family
    parts = dict(zip(family.mlp_inputs, (torch.sinh, torch.cos), strict=False))
    parts |= {"down_proj": torch.atan, family.activation: activation}
    _compare(_stand_in(kind, **parts), fusion, _numbers(3, 8))


def rope(stock: Forward) -> None:
    angles = _numbers(1, 3, 4).repeat(1, 1, 2)
    tables = _rotary.mark(angles.cos()), _rotary.mark(angles.sin())
    arguments = (_numbers(1, 2, 3, 8), _numbers(1, 1, 3, 8), *tables)
    _require_same(lambda: stock(*arguments), lambda: _rotary.fused_rope(stock)(*arguments))


def heads(module: Any, fusion: Fusion) -> None:
    """An attention's input reaches it only through projections, a norm of each head, and RoPE."""

    try:
        width, groups = module.head_dim, module.num_key_value_groups
        weights = _numbers((groups + 2) * width, 4).split([groups * width, width, width])
        names = dict(zip(fusion.family.attention_inputs, weights, strict=True))
    except (AttributeError, TypeError, ValueError) as error:
        raise Unrecognised("it has no three projections to heads") from error
    x, (q_gain, k_gain) = _numbers(1, 3, 4) / 2, _numbers(2, width) / 2
    angles = _numbers(1, 3, width // 2).repeat(1, 1, 2)
    tables = angles.cos(), angles.sin()
    parts: dict[str, Any] = {n: functools.partial(F.linear, weight=w) for n, w in names.items()}
    for name, gain in zip(_layers.HEAD_NORMS, (q_gain, k_gain), strict=True):
        parts[name] = lambda y, gain=gain: y * (y.square().mean(-1, True) + 0.25).rsqrt() * gain
    config = Overlay(module.config, {"_attn_implementation": "eager"})
    stand_in = Overlay(module, {**parts, "o_proj": torch.atan, "config": config, "training": False})
    given = {"position_embeddings": tables, "attention_mask": None}

    def ours() -> Tensor:
        gains = (q_gain, k_gain) if fusion.detail.normed else (None, None)
        arrays: Any = (x, *weights, *tables, None, None, None, *gains)
        made = ck.qkv_projection(*arrays, head_dim=width, eps=0.25)
        unread = torch.full_like(x, torch.nan)
        return fusion.forward(fusion, stand_in, hidden_states=unread, _heads=made, **given)[0]

    _require_same(lambda: fusion.stock(stand_in, hidden_states=x, **given)[0], ours)


def attention(module: Any, fusion: Fusion) -> None:
    """An attention's mask goes to the attention interface alone, which gets all that matters."""

    def run(forward: Forward, mask: Any) -> Tensor:
        sizes = {n: getattr(module, n).out_features for n in fusion.family.attention_inputs}
        parts: dict[str, Any] = {n: lambda _, s=s: _numbers(1, 3, s) for n, s in sizes.items()}
        parts |= dict.fromkeys((*_layers.HEAD_NORMS, "o_proj"), torch.atan)
        config = Overlay(module.config, {"_attn_implementation": "eager"})
        stand_in = Overlay(module, {**parts, "config": config, "training": False})
        tables = (
            torch.ones(1, 3, module.head_dim).float(),
            torch.zeros(1, 3, module.head_dim).float(),
        )
        given = {"position_embeddings": tables, "attention_mask": mask}
        return forward(stand_in, hidden_states=_numbers(1, 3, 4), **given)[0]

    causal = torch.full((1, 1, 3, 3), -torch.inf).float().triu(1)
    ours = functools.partial(fusion.forward, fusion)
    _require_same(lambda: run(fusion.stock, causal), lambda: run(ours, Visibility()))


def layer(kind: type, fusion: Fusion) -> None:
    def attention(hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        passed = kwargs["attention_mask"] * kwargs["position_embeddings"] + kwargs["other"]
        return (hidden_states * passed).sin(), None

    family = fusion.family
    names = ("input_layernorm", "mlp", family.mlp_norm, family.after_attention, family.after_mlp)
    functions = (torch.cos, torch.sinh, torch.atan, torch.exp, torch.erf)
    parts: dict[str, Any] = {n: f for n, f in zip(names, functions, strict=True) if n}
    if family.branch_scale:
        parts[family.branch_scale] = 0.3
    stand_in = _stand_in(kind, self_attn=attention, **parts)
    passed = {"attention_mask": 2, "position_embeddings": 3, "other": 1}
    _compare(stand_in, fusion, _numbers(1, 3, 8), **passed)


class _Hidden(SimpleNamespace):
    """The output of a base model: the last hidden state, and None for all else."""

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def model(kind: type, fusion: Fusion, config: Any) -> None:
    head = nn.Linear(8, 5, bias=False, device="meta")
    head.weight = nn.Parameter(20 * _numbers(5, 8))  # large, to meet a soft cap
    hidden = _Hidden(last_hidden_state=_numbers(2, 3, 8).flip(1))
    small = {"vocab_size": 5, "text_config": SimpleNamespace(vocab_size=5)}
    stand_in = _stand_in(
        kind,
        config=Overlay(config, small),
        vocab_size=5,
        training=True,
        model=lambda *args, **kwargs: hidden,
        lm_head=head,
        _loss_function=ForCausalLMLoss,
    )
    labels = torch.tensor([[0, 4, 1], [2, -100, 3]])
    given = {"labels": labels, "num_items_in_batch": 7, "return_dict": True}
    _require_same(
        lambda: fusion.stock(stand_in, **given).loss,
        lambda: fusion.forward(fusion, stand_in, return_logits=False, **given).loss,
    )
