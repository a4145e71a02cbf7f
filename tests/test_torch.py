"""Every op under torch's autograd, tracers and modes, on the first of its cases."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import corekernels.adapters.torch as ck
from corekernels.runtime.op import OPS
from tests.cases import FIRST
from tests.harness import as_tuple, check_against_formula, incoming
from tests.targets import from_torch, to_torch

every_op = pytest.mark.parametrize("name", sorted(FIRST))
trainable_ops = pytest.mark.parametrize("name", sorted(n for n in FIRST if OPS[n].differentiable))
inference_ops = pytest.mark.parametrize(
    "name", sorted(n for n in FIRST if not OPS[n].differentiable and not OPS[n].mutates)
)


class Call:
    """An op as a function of its tensors alone."""

    def __init__(self, name, device, grad=True):
        self.case, self.device = FIRST[name], device
        self.dtype = self.case.dtypes[-1]
        self.values = self.case.values(self.dtype)
        self.names = self.case.gradients if grad else ()
        function, names, options = getattr(ck, name), list(self.values), self.case.options
        self.function = lambda *tensors: as_tuple(
            function(**dict(zip(names, tensors, strict=True)), **options)
        )

    def tensors(self):
        return [
            to_torch(v, self.device).requires_grad_(n in self.names) for n, v in self.values.items()
        ]

    def check(self, function=None, backwards=1):
        tensors = self.tensors()
        found = (function or self.function)(*tensors)
        results = [r if r is None else from_torch(r) for r in found]
        grads = incoming(self.case, results) if self.names else []
        for left in reversed(range(backwards)):
            gradients = {}
            if self.names:
                given = [to_torch(g, self.device) for g in grads]
                leaves = [t for t in tensors if t.requires_grad]
                made = torch.autograd.grad(
                    found[: len(given)], leaves, given, retain_graph=left > 0
                )
                names = [n for n in self.values if n in self.names]
                gradients = dict(zip(names, map(from_torch, made), strict=True))
            check_against_formula(self.case, self.dtype, self.values, results, grads, gradients)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "corekernels":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@every_op
def test_autograd_is_right_twice_over(name, device):
    Call(name, device).check(backwards=2)


@trainable_ops
def test_checkpointing_changes_nothing(name, device):
    call = Call(name, device)
    call.check(lambda *tensors: checkpoint(call.function, *tensors, use_reentrant=False))


@every_op
def test_autocast_changes_nothing_in_its_own_dtype(name, device):
    call = Call(name, device)
    with torch.autocast(device, torch.bfloat16):
        call.check()


@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_without_a_graph_break(name, device, dynamic):
    if device == "cpu" and not dynamic:
        pytest.skip("without inductor, fixed sizes only repeat the dynamic ones")
    torch.compiler.reset()
    call, backend = Call(name, device), "aot_eager" if dynamic else "inductor"
    call.check(torch.compile(call.function, fullgraph=True, dynamic=dynamic, backend=backend))


@every_op
def test_operators_pass_opcheck(name, device):
    call = Call(name, device)
    with Recorder() as recorder:
        call.check()
    assert recorder.calls
    for operator, args in recorder.calls:
        forward = (
            not operator.__name__.partition(".")[0].endswith("_backward")
            and name in operator.__name__
        )
        detach = lambda t: t.detach().clone().requires_grad_(forward and t.requires_grad)  # noqa: B023, E731
        given = tuple(detach(a) if torch.is_tensor(a) else a for a in args)
        # Its fourth check, of AOT autograd with dynamic sizes, is the test above.
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(operator, given, test_utils=checks)


@every_op
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_trace_computes_anew_with_gradients(name, device, tracer):
    call, other = Call(name, device), Call(name, device, grad=False).tensors()
    other = [t.flip(0) if t.is_floating_point() and t.ndim else t for t in other]
    if tracer == "make_fx":
        return call.check(make_fx(call.function)(*other))
    try:
        traced = torch.jit.trace(call.function, tuple(other), check_trace=False)
    except (RuntimeError, TypeError):
        return None  # it may refuse, as long as it is never wrong
    return call.check(traced)


@every_op
def test_a_wrapper_subclass_gets_the_same_results(name, device):
    call = Call(name, device, grad=False)
    pairs = [TwoTensor(t, copy.deepcopy(t)) for t in call.tensors()]
    call.check(lambda *_: [r if r is None else r.b for r in call.function(*pairs)])


@trainable_ops
def test_func_transforms_are_right_or_raise(name, device):
    call = Call(name, device, grad=False)
    tensors = call.tensors()
    at = next(at for at, t in enumerate(tensors) if t.is_floating_point() or name != "embedding")
    first = tensors[at]

    def of_first(x):
        return call.function(*tensors[:at], x, *tensors[at + 1 :])[0]

    torch.testing.assert_close(
        torch.vmap(of_first)(first[None])[0], of_first(first), rtol=0, atol=0
    )
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(of_first, (first,), (first,))
    try:
        found = torch.func.grad(lambda x: of_first(x).float().square().sum())(first)
    except RuntimeError:
        return
    (expected,) = torch.autograd.grad(
        of_first(first.requires_grad_()).float().square().sum(), first
    )
    torch.testing.assert_close(found, expected)


@trainable_ops
def test_a_second_derivative_raises(name, device):
    call = Call(name, device)
    tensors = call.tensors()
    y = call.function(*tensors)[0]
    first = next(t for t in tensors if t.requires_grad)
    (gradient,) = torch.autograd.grad(y.float().square().sum(), first, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (gradient.sum() + first.sum()).backward()


@inference_ops
def test_backward_through_an_inference_op_raises(name, device):
    call = Call(name, device)
    tensors = call.tensors()
    next(t for t in tensors if t.is_floating_point()).requires_grad_()
    for result in call.function(*tensors):
        if result is not None and result.requires_grad:
            with pytest.raises(NotImplementedError, match="no backward"):
                result.float().sum().backward()
            return
    assert not result.is_floating_point() or result.itemsize == 1


@pytest.mark.gpu
@every_op
def test_a_captured_graph_replays_on_new_values(name):
    call = Call(name, "cuda")
    tensors, graph = call.tensors(), torch.cuda.CUDAGraph()
    leaves = [t for t in tensors if t.requires_grad]

    def step():
        results = [r for r in call.function(*tensors) if r is not None]
        carried = [r for r in results if r.requires_grad]
        gradients = (
            torch.autograd.grad(carried, leaves, [r.detach() for r in carried]) if leaves else ()
        )
        return [t.detach() for t in (*results, *gradients)]

    def refill(fresh):
        with torch.no_grad():
            for tensor, value in zip(tensors, fresh, strict=True):
                tensor.copy_(value)

    expected = [t.clone() for t in step()]
    refill([torch.zeros_like(t) for t in tensors])
    with torch.cuda.graph(graph):
        found = step()
    refill(call.tensors())
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
