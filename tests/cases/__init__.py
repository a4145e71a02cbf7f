"""The sweep: each module here lists CASES, and each case runs on every target."""

import importlib
import pkgutil

CASES = [
    case
    # Those of FP8 come last, so that none is the first of an op that also has others.
    for module in sorted(pkgutil.iter_modules(__path__), key=lambda module: module.name == "fp8")
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]

FIRST = {case.op: case for case in reversed(CASES) if not case.op.startswith("_")}
"""The first case of each public op."""

NAMED = {str(case): case for case in CASES}
