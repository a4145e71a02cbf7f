"""Ops on lists have tests of their own. These calls take them to the compilers and sanitizers."""

import corekernels as ck
from corekernels.ops.moe.deferred import DeferredAdamW, DeferringBackward, DeferringMoe, operands
from corekernels.ops.optimizers.adamw import clipping
from corekernels.runtime.gradients import run_stage
from corekernels.runtime.lists import call_with_lists

CASES = []


def _adamw(zeros):
    shapes = ((), (7,), (2, 2048), (33, 131))
    for dtype, stochastic in (("bfloat16", False), ("bfloat16", True), ("float32", False)):
        *lists, maxima = ([zeros(shape, dtype) for shape in shapes] for _ in range(5))
        steps = zeros((len(shapes),), "float32")
        ck.adamw(*lists, steps, max_grad_norm=1.0, stochastic_rounding=stochastic)
        ck.adamw(*lists, 1, max_exp_avg_sqs=maxima, stochastic_rounding=stochastic)


def _deferred_adamw(zeros):
    """One expert gets all tokens, and the tiles are ragged both ways."""
    x, ids = zeros((150, 320), "bfloat16"), zeros((150, 2), "int32")
    lists = [[zeros(s, "bfloat16") for s in ((3, 384, 320), (3, 320, 192))] for _ in range(3)]
    inputs = (x, zeros((150, 2), "float32"), ids, lists[0][0], None, lists[0][1], *[None] * 3)
    options = DeferringMoe.options(
        activation="silu", interleaved=False, transposed=False, fp8=False
    )
    _, *extras = run_stage(DeferringMoe.forward_stage, inputs, options, ("x",))
    found = run_stage(DeferringBackward.forward_stage, (x, *inputs, *extras), options, ("x",))
    _, both = zip(*operands(extras, found, transposed=False))
    same = {"lr": 0.1, "rate1": 0.1, "rate2": 0.1, "eps": 0.1, "weight_decay": 0.1, "step": 1}
    same |= {"maximize": False, "seed": 0, "amsgrad": (), "groups": None, "places": None}
    for stochastic in ((), (0,)):
        options = DeferredAdamW.options(**same, stochastic=stochastic, **clipping(None))
        call_with_lists(
            DeferredAdamW, (lists[0], [], *lists[1:], *[None] * 7, *zip(*both)), options
        )


HOPPER_LIST_CALLS = {"deferred_adamw": _deferred_adamw}
LIST_CALLS = {"adamw": _adamw, **HOPPER_LIST_CALLS}
"""By op, a function that calls it on arrays from `zeros(shape, dtype)`."""
