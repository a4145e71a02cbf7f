"""What a forward from outside transformers may do that no probe would see.

A probe compares the values of a few small calls. It misses counting and logging, changes to
gradients, and any branch that those calls don't take.
"""

from __future__ import annotations

import ast
import builtins
import dis
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from ._watch import Unrecognised, names_in, package_of

_GRADIENTS = {"detach", "data", "no_grad", "inference_mode", "set_grad_enabled", "register_hook"}
_TRIED = {"self", "attention_mask", "position_embeddings", "cache", "past_key_values", "layer_past"}
_TRIED |= {"labels", "logits_to_keep", "return_dict", "outputs", "loss"}
_TRIED |= {"output_router_logits", "aux_loss", "expert_idx"}
"""The names on which stock forwards branch. The attributes of `self` become settings."""


def check_plain(function: Any, replaced: bool) -> None:
    """`replaced` says whether our code may run in place of some of the function's."""
    code, scope = (function := inspect.unwrap(function)).__code__, function.__globals__
    names, steps = names_in(function), dis.get_instructions(code)
    stores = any(each.opname in ("STORE_GLOBAL", "STORE_ATTR") for each in steps)
    read = (scope[name] for name in names if name in scope)
    known = all(callable(v) or inspect.ismodule(v) or package_of(v) == "transformers" for v in read)
    if stores or not known or "print" in names or set(code.co_freevars) - {"__class__"}:
        raise Unrecognised("its forward uses state outside its arguments")
    if replaced:
        harmless = {"no_grad"} if "one_hot" in names else set()  # experts sort their tokens so
        for name in sorted(_GRADIENTS.intersection(names) - harmless):
            raise Unrecognised(f"its forward uses {name}, which changes gradients")
        for name in _branches(function):
            if name not in _TRIED and name not in scope and not hasattr(builtins, name):
                raise Unrecognised(f"its forward branches on {name}")


def _branches(function: Any) -> Iterator[str]:
    """The variables in its conditions, and "training" unless that only switches dropout."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):  # as for code that `exec` has made
        return
    dropouts = [n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == "dropout"]
    for node in nodes:
        if isinstance(node, ast.If | ast.IfExp | ast.While) and node not in dropouts:
            for part in ast.walk(node.test):
                if isinstance(part, ast.Name):
                    yield part.id
                elif isinstance(part, ast.Attribute) and part.attr == "training":
                    yield part.attr
