"""Finding out, in a few microseconds, that nothing about some modules has changed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from corekernels.adapters.torch._internals import children_of, global_hooks

from ._methods import STATE
from ._watch import Watch, changed, unmet

_IRRELEVANT = re.compile(r"_parameters|_buffers|.*state_dict.*|.*hooks_(with_kwargs|always_called)")
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
"""These are never called, so only their children matter. They are half of a LoRA layer."""


class Snapshot:
    """Of a layer's submodules: their attributes, hooks and classes, but not their parameters.

    It does not refer to the layer, which holds it.
    """

    def __init__(self, layer: Any, watch: Iterable[Any]) -> None:
        self._children, self.modules = children_of(layer), list(layer.modules())[1:]
        self._containers = [module for module in self.modules if type(module) in CONTAINERS]
        self._contents = [dict(children_of(module)) for module in self._containers]
        live: list[Any] = [children_of(layer)]
        watched = list(watch)
        for module in (module for module in self.modules if type(module) not in CONTAINERS):
            attributes = vars(module)
            own = (item for name, item in attributes.items() if not _IRRELEVANT.fullmatch(name))
            live += [attributes, *(item for item in own if isinstance(item, (dict, list)))]
            watched += [
                (type(module), name, getattr(type(module), name))
                for name in ("forward", "__call__")
            ]
            watched += getattr(attributes.get(STATE), "watch", ())
        # Most are empty tables of hooks, which need no copy to compare with.
        self._live, self._empty = list(filter(None, live)), [item for item in live if not item]
        self._copies = [dict(item) if isinstance(item, dict) else list(item) for item in self._live]
        self._kinds = list(map(type, self.modules))
        self._watch: Watch = tuple({(id(item[0]), item[1]): item for item in watched}.values())
        self._hooked = global_hooks()
        # Settings that lie in a config are not among the attributes.
        fused = ((module, vars(module)[STATE]) for module in self.modules if STATE in vars(module))
        self._settings = [
            (module, fusion.settings, unmet(module, fusion.settings))
            for module, fusion in fused
            if any(len(path) > 1 for path, _ in fusion.settings)
        ]

    def holds(self, layer: Any) -> bool:
        try:
            same = children_of(layer) is self._children and self._live == self._copies
        except (RuntimeError, ValueError):  # an array has been replaced, and was compared
            return False
        same = same and not any(self._empty) and self._kinds == list(map(type, self.modules))
        same = same and self._contents == list(map(children_of, self._containers))
        same = same and all(unmet(module, own) == was for module, own, was in self._settings)
        return same and self._hooked == global_hooks() and not changed(self._watch)
