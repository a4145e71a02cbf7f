"""Every case of every op, on the NumPy path, the emulator and the GPU."""

import pytest

from corekernels.runtime.op import OPS
from tests.cases import CASES, FIRST
from tests.cases.optimizers import HOPPER_LIST_CALLS, LIST_CALLS
from tests.emulator import emulating
from tests.harness import assert_same_bits, check_against_formula, run

SWEEP = [pytest.param(case, dtype, id=f"{case}-{dtype}") for case in CASES for dtype in case.dtypes]


@pytest.mark.parametrize(("case", "dtype"), SWEEP)
def test_matches_its_formula_and_repeats_to_the_bit(case, dtype, target):
    values = case.values(dtype)
    with emulating(case.arch, order=0):
        results, grads, gradients = run(case, values, target)
    check_against_formula(case, dtype, values, results, grads, gradients)

    for order in (1, 2) if case is FIRST.get(case.op) else (1,):
        with emulating(case.arch, order):
            again, _, gradients_again = run(case, values, target)
        assert_same_bits([*results, *gradients.values()], [*again, *gradients_again.values()])


def test_every_op_is_in_the_sweep():
    public = {name for name in OPS if not name.startswith("_")}
    assert {*FIRST, *LIST_CALLS} == {*public, *HOPPER_LIST_CALLS}
