"""What test_jax.py runs on four CPU devices: `python -m tests.jax_devices [PART OF A NAME]`.

Every scenario compares a sharded call's results and gradients with those on one device.
"""

import functools
import re
import sys
import traceback
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import corekernels.adapters.jax as cj
from corekernels.runtime.op import OPS
from tests.cases import FIRST
from tests.harness import F32, as_tuple

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)

SCENARIOS = {}
MOVES = re.compile("all-gather|all-to-all|collective-permute")
AUTO, EXPLICIT = (
    jax.make_mesh((2, 2), ("rows", "other"), (kind, kind))
    for kind in (AxisType.Auto, AxisType.Explicit)
)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def with_gradients(function, trained):
    def total(leaves, arrays):
        found = as_tuple(function(**arrays | leaves))
        floats = [r for r in found if r is not None and r.dtype != "int32"]
        return sum(jnp.sin(r).sum() for r in floats), found

    return lambda arrays: jax.grad(total, has_aux=True)({n: arrays[n] for n in trained}, arrays)


def same(got, expected):
    def close(a, b):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5 * np.abs(b).max(initial=1))

    jax.tree.map(close, jax.device_get(got), jax.device_get(expected))


def placed(mesh, arrays, specs):
    return {n: jax.device_put(a, NamedSharding(mesh, specs.get(n, P()))) for n, a in arrays.items()}


def compare(function, arrays, specs, trained, meshes=(AUTO, EXPLICIT), moves=False):
    """Under a sharded `jit`. Unless `moves`, no device may fetch another's rows."""
    both = jax.jit(with_gradients(function, trained))
    expected = both(arrays)
    for mesh in meshes:
        with jax.set_mesh(mesh if mesh.explicit_axes else None):
            sharded = placed(mesh, arrays, specs)
            compiled = both.lower(sharded).compile()
            same(compiled(sharded), expected)
        assert moves or not MOVES.findall(compiled.as_text()), mesh
    return expected


def in_four_parts(name):
    """An op's first case with four times the batch, and the inputs that have that batch."""
    case = FIRST[name]
    rows = [n for n in OPS[name].row_wise if n in case.inputs]
    doubled = {
        n: replace(i, shape=(4 * i.shape[0], *i.shape[1:])) if n in rows else i
        for n, i in case.inputs.items()
    }
    for table in {"cos", "sin"} & set(doubled):  # one for all sequences
        shape = doubled[table].shape
        doubled[table] = replace(doubled[table], shape=(*shape[:-3], 1, *shape[-2:]))
    return case, replace(case, inputs=doubled).values(F32), rows


def stays_sharded_by_rows(name):
    case, arrays, rows = in_four_parts(name)
    function = functools.partial(getattr(cj, name), **case.options)
    specs = dict.fromkeys(rows, P(("rows", "other")))
    expected = compare(function, arrays, specs, case.gradients)

    shapes = as_tuple(jax.eval_shape(function, **arrays))
    if not shapes[0].ndim:  # inside the caller's map, a loss is that of one device's rows
        local, function = function, lambda **arrays: as_tuple(local(**arrays))[0][None]

        def by_quarters(**arrays):
            parts = [{n: jnp.split(arrays[n], 4)[i] for n in rows} for i in range(4)]
            return jnp.concatenate([function(**arrays | part) for part in parts])

        expected = jax.jit(with_gradients(by_quarters, case.gradients))(arrays)
    mapped = jax.shard_map(
        lambda arrays: function(**arrays),
        mesh=AUTO,
        in_specs=({n: specs.get(n, P()) for n in arrays},),
        out_specs=P(("rows", "other")),
    )
    same(jax.jit(with_gradients(lambda **a: mapped(a), case.gradients))(arrays), expected)


for _name in cj.__all__:
    SCENARIOS[f"{_name}_stays_sharded_by_rows"] = functools.partial(stays_sharded_by_rows, _name)


def random(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


NORM = random(x=(4, 6, 8), weight=(8,))


@scenario
def any_axis_may_be_sharded():
    compare(cj.rms_norm, NORM, {"x": P("other", "rows")}, NORM)
    compare(cj.rms_norm, NORM, {}, NORM)
    compare(
        cj.rms_norm, NORM, {"x": P("rows", None, "other"), "weight": P("rows")}, NORM, moves=True
    )
    empty = NORM | {"x": NORM["x"][:0]}
    compare(cj.rms_norm, empty, {"x": P("rows")}, NORM, moves=True)


@scenario
def jit_may_be_given_the_shardings():
    both = with_gradients(cj.rms_norm, NORM)
    shardings = {"x": NamedSharding(AUTO, P("rows")), "weight": NamedSharding(AUTO, P())}
    compiled = jax.jit(both, in_shardings=(shardings,)).lower(NORM).compile()
    same(compiled(NORM), both(NORM))
    assert not MOVES.findall(compiled.as_text())


@scenario
def a_rotation_is_cut_with_its_tables():
    arrays = random(q=(2, 4, 6, 8), k=(2, 2, 6, 8), cos=(2, 6, 8), sin=(2, 6, 8))
    for heads, table in [(P("rows", "other"), P("rows")), (P(None, None, "rows"), P(None, "rows"))]:
        compare(cj.rope, arrays, {"q": heads, "k": heads, "cos": table, "sin": table}, "qk")


@scenario
def a_loss_is_that_of_the_whole_batch():
    arrays = random(logits=(8, 5)) | {"target": np.int32([-100, -100, -100, -100, 1, 4, -100, 0])}
    specs, weights = dict.fromkeys(arrays, P(("rows", "other"))), np.float32([1, 2, 3, 4, 5])
    metrics = dict.fromkeys(
        ("return_z_loss", "return_token_accuracy", "return_predicted_tokens"), True
    )
    for options, more, moves in [
        ({"lse_square_scale": 0.1, **metrics}, {}, False),
        ({"label_smoothing": 0.1}, {"class_weight": weights}, False),
        ({"reduction": "none"}, {"divisor": np.float32(3)}, False),
        ({"lse_square_scale": 0.1}, {"class_weight": weights}, False),
    ]:
        function = functools.partial(cj.cross_entropy, **options)
        compare(function, arrays | more, specs, ["logits"], moves=moves)


@scenario
def vmap_over_a_sharded_batch():
    def each(x, weight):
        return jax.vmap(cj.rms_norm, (0, None))(x, weight)

    compare(each, NORM, {"x": P("rows", "other")}, NORM, [AUTO])
    with pytest.raises(ValueError, match="axis_names"):  # JAX's own refusal
        compare(each, NORM, {"x": P("rows", "other")}, NORM, [EXPLICIT])


@scenario
def maps_of_every_kind():
    expected = with_gradients(cj.rms_norm, NORM)(NORM)
    mapping = functools.partial(jax.shard_map, cj.rms_norm, in_specs=(P("rows"), P()))
    for mapped in [
        jax.pmap(cj.rms_norm, in_axes=(0, None)),
        mapping(mesh=AUTO, out_specs=P("rows")),
        mapping(mesh=AUTO, out_specs=P("rows"), check_vma=False),
        jax.jit(mapping(mesh=AUTO, out_specs=P("rows"), axis_names={"rows"})),
    ]:
        same(with_gradients(lambda x, weight, f=mapped: f(x, weight), NORM)(NORM), expected)


def main(part=""):
    failed = []
    for name, run in SCENARIOS.items():
        try:
            if part in name:
                run()
        except Exception:
            failed.append(f"{name}: {traceback.format_exc()}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
