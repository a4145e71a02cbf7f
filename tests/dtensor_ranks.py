"""What each process of test_dtensor.py runs: `python -m tests.dtensor_ranks FOLDER DEVICE RANK OF`.

Every scenario compares a call on DTensors with the same call on the whole plain tensors.
"""

import datetime
import functools
import inspect
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import corekernels.adapters.torch as ck
from corekernels.adapters import liger
from corekernels.runtime.op import OPS
from tests.cases import FIRST
from tests.harness import F32, as_tuple
from tests.targets import to_torch

SCENARIOS = {}
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def spread(whole, mesh, placements):
    if placements is None:
        return whole.clone()
    if placements == P and whole.is_floating_point():  # unequal parts, none of them the whole
        part = whole * (2 if mesh.get_rank() == 0 else -1 / (mesh.size() - 1))
        return DTensor.from_local(part if mesh.size() > 1 else whole.clone(), mesh, [P])
    return distribute_tensor(whole.clone(), mesh, as_tuple(R if placements == P else placements))


def full(t):
    return t.full_tensor() if isinstance(t, DTensor) else t


def compare(mesh, function, tensors, placed, trained, on_shards=None):
    """Check the results and gradients, and return the results of the sharded call."""
    tensors = {name: t.detach().to(mesh.device_type) for name, t in tensors.items()}
    sharded = {name: spread(t, mesh, placed.get(name)) for name, t in tensors.items()}
    both = []
    for inputs, run in ((tensors, function), (sharded, on_shards or function)):
        leaves = [inputs[name].requires_grad_() for name in trained]
        results = as_tuple(run(**inputs))
        carried = [r for r in results if r is not None and r.requires_grad]
        torch.manual_seed(1)
        grads = [torch.randn(r.shape).to(r.device, r.dtype) for r in carried]
        gradients = torch.autograd.grad(carried, leaves, grads) if leaves else ()
        for leaf, gradient in zip(leaves, gradients, strict=True):
            assert isinstance(gradient, DTensor) == isinstance(leaf, DTensor)
            if isinstance(leaf, DTensor) and P not in leaf.placements:
                assert gradient.placements == leaf.placements
        both.append([t if t is None else full(t.detach()) for t in (*results, *gradients)])
    for got, want in zip(both[1], both[0], strict=True):
        assert (got is None) == (want is None)
        if got is not None:
            torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5, equal_nan=True)
    return results


def first_case(name):
    case = FIRST[name]
    values = case.values(F32 if F32 in case.dtypes else case.dtypes[0])
    tensors = {n: to_torch(value) for n, value in values.items()}
    return functools.partial(getattr(ck, name), **case.options), tensors, case.gradients


def keeps_rows_and_gathers_the_rest(mesh, name):
    function, tensors, trained = first_case(name)
    op = OPS[name]
    rows = [n for n in op.row_wise if n in tensors]
    ndim = tensors[rows[0]].ndim
    options = {n: p.default for n, p in inspect.signature(function).parameters.items()}
    axes = op(*map(options.get, op.option_types())).row_axes(ndim)
    for placement in (R, P, *map(Shard, range(ndim))):
        fits = [n for n in rows if not placement.is_shard() or placement.dim < tensors[n].ndim]
        result = compare(mesh, function, tensors, dict.fromkeys(fits, placement), trained)[0]
        if result.ndim:
            kept = placement.is_shard() and placement.dim in axes
            assert result.placements == (placement if kept else R,)
    everything = {n: S0 if t.ndim else R for n, t in tensors.items()}
    compare(mesh, function, tensors, everything, trained)


def refuses(mesh, name):
    function, tensors, _ = first_case(name)
    first = next(iter(tensors))
    tensors = {n: t.to(mesh.device_type) for n, t in tensors.items()}
    tensors[first] = DTensor.from_local(tensors[first], mesh, [S0])
    with pytest.raises(TypeError, match=f"{name}: this op takes no DTensor"):
        function(**tensors)


for _name in FIRST:
    _check = keeps_rows_and_gathers_the_rest if OPS[_name].row_wise else refuses
    SCENARIOS[f"{_name}_{_check.__name__}"] = functools.partial(_check, name=_name)


def random(**shapes):
    torch.manual_seed(0)
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@scenario
def ligers_swiglu_takes_the_placements_of_its_first_dtensor(mesh):
    pairs = [(S0, S1, S0), (S1, None, S1), (None, S0, S0), (P, S0, R), (S1, P, S1), (R, S1, R)]
    for a, b, placement in pairs:
        placed = {"a": a, "b": b}
        (y,) = compare(mesh, liger.liger_swiglu, random(a=(3, 5), b=(3, 5)), placed, "ab")
        assert (y.placements, y.shape) == ((placement,), (3, 5))


@scenario
def ligers_rms_norm_gathers_and_takes_a_sharded_gradient(mesh):
    function = functools.partial(liger.liger_rms_norm, eps=1e-6)
    for placement in (S0, S1, P):
        (y,) = compare(mesh, function, random(X=(3, 5), W=(5,)), {"X": placement}, "XW")
        assert type(y) is torch.Tensor
    x, g = (t.to(mesh.device_type) for t in random(x=(3, 5), g=(3, 5)).values())
    sharded = spread(x, mesh, S1).requires_grad_()
    function(sharded, None).backward(spread(g, mesh, S0))
    function(x.requires_grad_(), None).backward(g)
    torch.testing.assert_close(sharded.grad.full_tensor(), x.grad)


@scenario
def a_rank_may_hold_no_rows(mesh):
    compare(mesh, ck.rms_norm, random(x=(1, 5), weight=(5,)), {"x": S0}, ("x", "weight"))
    head_loss(mesh, {"x": S0}, rows=(1,))


@scenario
def a_sharded_weight_beside_plain_rows_gives_a_plain_result(mesh):
    (y,) = compare(
        mesh, ck.rms_norm, random(x=(3, 5), weight=(5,)), {"weight": S0}, ("x", "weight")
    )
    assert type(y) is torch.Tensor


class Collectives(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the number of elements that each collective sends."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if operator.namespace == "_c10d_functional" and "all" in operator.__name__:
            self.sizes.append(args[0].numel())
        return operator(*args, **kwargs or {})


@scenario
def row_shards_move_no_rows(mesh):
    x, weight = (t.to(mesh.device_type) for t in random(x=(6, 5), weight=(5,)).values())
    x, weight = spread(x, mesh, S0).requires_grad_(), weight.requires_grad_()
    with Collectives() as seen:
        y = ck.swiglu(x, ck.rms_norm(x, weight))
        y.backward(y.detach())
    assert seen.sizes == [5] or mesh.size() == 1  # the weight's gradient


@scenario
def a_sharded_head_is_never_sent(mesh):
    x, weight = (t.to(mesh.device_type) for t in random(x=(3, 8), weight=(101, 8)).values())
    x, weight = x.requires_grad_(), spread(weight, mesh, S0).requires_grad_()
    with Collectives() as seen:
        ck.fused_linear_cross_entropy(x, weight, x.new_tensor([0, 50, 100]).long()).backward()
    assert seen.sizes == [6 * 3, 3 * 8] or mesh.size() == 1  # row statistics, and x's gradient


METRICS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
ALL = METRICS | {"label_smoothing": 0.1, "lse_square_scale": 0.01, "softcap": 9, "logit_scale": 0.7}


def head_loss(mesh, placed, rows=(3, 5), classes=11, change=None, on_shards=None, **options):
    tensors = random(x=(*rows, 8), weight=(classes, 8), bias=(classes,))
    tensors["target"] = torch.randint(classes, rows)
    tensors["target"].view(-1)[1::3] = -100
    tensors["target"].view(-1)[0] = (tensors["x"] @ tensors["weight"].T).argmax(-1).view(-1)[0]
    if options.pop("weighted", False):
        tensors["class_weight"] = torch.rand(classes) + 0.5
    tensors |= change or {}
    function = functools.partial(ck.fused_linear_cross_entropy, **options)
    trained = ("x", "weight", "bias")
    return compare(mesh, function, tensors, placed, trained, on_shards and on_shards(function))


HEADS = {
    "head": {"weight": S0, "bias": S0},
    "head_and_sequence": {"weight": S0, "x": S1},
    "rows": {"x": S0, "target": S0},
    "hidden": {"weight": S1, "x": Shard(2)},
}
IGNORED = {"target": torch.full((3, 5), -100)}
OPTIONS = {
    "mean": {},
    "everything": ALL | {"weighted": True, "token_scaling": True},
    "sum": ALL | {"reduction": "sum"},
    "none": ALL | {"reduction": "none"},
    "divisor": {"divisor": 17, "lse_square_scale": 0.01},
    "device_divisor": {"change": {"divisor": torch.tensor([17])}},
    "all_ignored": METRICS | {"change": IGNORED},
    "ties": METRICS | {"change": {"weight": torch.zeros(11, 8), "bias": torch.zeros(11)}},
}
for _layout, _placed in HEADS.items():
    for _name, _options in OPTIONS.items():
        _check = functools.partial(head_loss, placed=_placed, **_options)
        SCENARIOS[f"fused_loss_sharded_by_{_layout}_{_name}"] = _check


@scenario
def a_label_belongs_to_one_shard_only(mesh):
    change = {"target": torch.tensor([7, 4, 5, 0])}
    (loss,) = head_loss(mesh, {"weight": S0}, rows=(4,), classes=10, change=change)
    assert type(loss) is torch.Tensor


@scenario
def a_shard_may_have_all_its_classes_masked(mesh):
    bias = torch.zeros(10).masked_fill(torch.arange(10) >= 5, -torch.inf)
    change = {"target": torch.tensor([1, 4]), "bias": bias}
    head_loss(mesh, {"weight": S0}, rows=(2,), classes=10, change=change)


@scenario
def a_sharded_head_follows_autocast(mesh):
    def logits_in_bfloat16(placement):
        x, weight = (t.to(mesh.device_type) for t in random(x=(4, 8), weight=(10, 8)).values())
        with torch.autocast(mesh.device_type, torch.bfloat16):
            target = torch.arange(4, device=x.device)
            return ck.fused_linear_cross_entropy(x, spread(weight, mesh, placement), target)

    torch.testing.assert_close(logits_in_bfloat16(S0), logits_in_bfloat16(None))


@scenario
def rows_and_head_may_be_cut_by_different_axes_of_a_mesh(mesh):
    size = mesh.size()
    for shape in [(n, size // n) for n in range(1, size + 1) if size % n == 0]:
        grid = init_device_mesh(mesh.device_type, shape)
        for placed in ({"x": (S0, R), "weight": (R, S0)}, {"weight": (S0, S0)}, {"x": (S0, S1)}):
            head_loss(grid, placed, **OPTIONS["everything"])


@scenario
def the_divergences_count_the_rows_of_all_ranks(mesh):
    _, tensors, trained = first_case("tvd")
    for options in ({"reduction": "mean"}, {"reduction": "none"}, {"divisor": 17}):
        compare(mesh, functools.partial(ck.tvd, **options), tensors, {"x": S0}, trained)


@scenario
def compiles_without_a_graph_break(mesh):
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")

    def fed_dtensors(function):  # a compiled graph fixes the kind of its incoming gradients
        return compiled(lambda **tensors: full(function(**tensors)))

    tensors, names = random(x=(4, 5), weight=(5,)), ("x", "weight")
    compare(mesh, ck.rms_norm, tensors, {"x": S0}, names, fed_dtensors(ck.rms_norm))
    head_loss(mesh, {"weight": S0}, classes=12, on_shards=fed_dtensors)


@scenario
def bad_input_raises_on_every_rank(mesh):
    x, weight = (t.to(mesh.device_type) for t in random(x=(4, 8), weight=(10, 8)).values())
    rows, head = spread(x, mesh, S0), spread(weight, mesh, S0)
    target = torch.arange(4, device=x.device)
    with pytest.raises(ValueError, match=r"rms_norm: weight must have shape \(8,\)"):
        ck.rms_norm(rows, x[0, :7])
    with pytest.raises(TypeError, match="rms_norm: out can't be used with a DTensor"):
        ck.rms_norm(rows, out=rows)
    with pytest.raises(TypeError, match="rms_norm: DTensors need autograd"):
        ck.rms_norm_forward(rows)
    with pytest.raises(ValueError, match="swiglu: up must be on the mesh of gate"):
        ck.swiglu(rows, spread(x, init_device_mesh(mesh.device_type, (1, mesh.size())), (R, R)))
    with pytest.raises(ck.OutOfBoundsError, match="target 10 is out of bounds"):
        assert ck.fused_linear_cross_entropy(x, head, target + 7).isnan()
        ck.check_errors()
    if mesh.size() > 1:
        with pytest.raises(ValueError, match="target must be equal on the ranks"):
            ck.fused_linear_cross_entropy(x, head, target + mesh.get_rank())
        with pytest.raises(ValueError, match="weight must leave each rank a class"):
            ck.fused_linear_cross_entropy(x, spread(weight[:1], mesh, S0), target * 0)


def main(folder, device, rank, size):
    store = dist.FileStore(str(folder / "store"), size)
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    mesh, failures = init_device_mesh(device, (size,)), {}
    for name, check in SCENARIOS.items():
        if device == "cuda" and name.endswith(keeps_rows_and_gathers_the_rest.__name__):
            continue  # one rank would only repeat the sweep, and compile each op's kernels anew
        try:
            check(mesh)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
