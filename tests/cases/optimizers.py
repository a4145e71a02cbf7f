"""Ops on lists have tests of their own. These calls take them to the compilers and sanitizers."""

import corekernels as ck

CASES = []


def _adamw(zeros):
    shapes = ((), (7,), (2, 2048), (33, 131))
    for dtype, stochastic in (("bfloat16", False), ("bfloat16", True), ("float32", False)):
        *lists, maxima = ([zeros(shape, dtype) for shape in shapes] for _ in range(5))
        steps = zeros((len(shapes),), "float32")
        ck.adamw(*lists, steps, max_grad_norm=1.0, stochastic_rounding=stochastic)
        ck.adamw(*lists, 1, max_exp_avg_sqs=maxima, stochastic_rounding=stochastic)


LIST_CALLS = {"adamw": _adamw}
"""By op, a function that calls it on arrays from `zeros(shape, dtype)`."""
