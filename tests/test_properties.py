"""Random shapes, layouts, dtypes and values give the formula's result, and change nothing else."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import corekernels as ck
from corekernels.runtime.op import OPS
from tests.cases import FIRST
from tests.emulator import emulating
from tests.harness import (
    BF16,
    F32,
    FLOATS,
    LAYOUTS,
    Placed,
    as_tuple,
    assert_same_bits,
    check_against_formula,
    integers,
    run,
)

# Ops whose first input is (..., width), and whose others are like it, per row or per column.
ROW_OPS = ["rms_norm", "fused_add_rms_norm", "swiglu", "geglu", "cross_entropy"]


def examples(target, most):
    """Most new examples cost the emulator and the GPU a build."""
    return settings(max_examples=most * 10 if target.on_host else most)


def resized(op, shape):
    case = FIRST[op]
    old = next(iter(case.inputs.values())).shape
    inputs = {}
    for name, given_input in case.inputs.items():
        if name == "target":
            inputs[name] = integers(*shape[:-1], below=shape[-1], padding=-100)
        else:
            new = {old[-1:]: shape[-1:], old: shape}.get(given_input.shape, given_input.shape)
            inputs[name] = replace(given_input, shape=new)
    return case.but(str(shape), inputs=inputs)


def check(case, dtype, target, order):
    values = case.values(dtype)
    with emulating(order=order):
        found = run(case, values, target)
    check_against_formula(case, dtype, values, *found)


@pytest.mark.parametrize("op", ROW_OPS)
def test_row_ops_take_any_shape(op, target):
    leading = st.lists(st.integers(0, 5), max_size=3)

    @examples(target, 3)
    @given(
        leading,
        st.integers(3, 700),
        st.sampled_from(FLOATS),
        st.sampled_from(LAYOUTS),
        st.integers(0, 99),
    )
    def example(rows, width, dtype, layout, order):
        case = resized(op, (*rows, width))
        check(case.laid_out(layout, next(iter(case.inputs))), dtype, target, order)

    example()


@pytest.mark.parametrize("op", sorted(FIRST))
def test_every_op_takes_any_layout(op, target):
    case = FIRST[op]
    names = [name for name in case.inputs if name not in OPS[op].mutates]

    @settings(max_examples=8 if target.on_host else 2)
    @given(
        st.sampled_from(LAYOUTS[:-1]),
        st.sets(st.sampled_from(names), min_size=1),
        st.integers(0, 99),
    )
    def example(layout, moved, order):
        check(case.laid_out(layout, *moved).but(case.name), case.dtypes[-1], target, order)

    example()


@pytest.mark.parametrize("op", ROW_OPS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_give_what_the_formula_does(op, dtype, target):
    case = FIRST[op]
    name, first = next(iter(case.inputs.items()))
    huge = 6e4 if dtype == "float16" else 1e15  # squares are summed in float32
    special = st.sampled_from([np.inf, -np.inf, np.nan, huge, -huge, 0.0])

    @settings(max_examples=15)
    @given(
        st.dictionaries(
            st.integers(0, int(np.prod(first.shape)) - 1), special, min_size=1, max_size=3
        )
    )
    def example(planted):
        values = case.values(dtype)
        values[name].flat[list(planted)] = list(planted.values())
        results = run(case, values, target)[0]
        check_against_formula(case, dtype, values, results)

    example()


@pytest.mark.parametrize("op", ROW_OPS)
@pytest.mark.parametrize(("width", "dtype"), [(4096, BF16), (127, BF16), (127, F32)])
def test_a_rows_bits_depend_on_neither_its_batch_nor_its_address(op, width, dtype, target):
    rows = 300 if target.name == "cupy" else 9
    case = resized(op, (rows, width))
    values, options = case.values(dtype), {"reduction": "none"} if "target" in case.inputs else {}

    def results(picked, layout):
        arrays = {n: v[picked] if v.shape[:1] == (rows,) else v for n, v in values.items()}
        placed = {name: Placed(target, value, layout).array for name, value in arrays.items()}
        return [target.get(r) for r in as_tuple(getattr(ck, op)(**placed, **options))]

    together = results(slice(None), "dense")
    for row, layout in ((3, "dense"), (5, "offset")):
        alone = results(slice(row, row + 1), layout)
        assert_same_bits(alone, [r[row : row + 1] for r in together])
