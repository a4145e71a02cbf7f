"""A call that is cut short anywhere, or forked over, leaves nothing half done."""

import itertools
import linecache
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import corekernels as ck
import corekernels.adapters.torch
from tests.cases import FIRST
from tests.harness import F32, assert_close, assert_same_bits
from tests.targets import NEEDS_X86, TARGETS

PACKAGE = str(Path(ck.__file__).parent)


def cut_short(call, at, error=KeyboardInterrupt, counts=lambda frame: True):
    """Raise `error` before the at-th line of ours that `call` runs. None if it ran to its end."""
    lines, before = itertools.count(), sys.gettrace()

    def on_line(frame, event, _):
        # Python delivers no signal between the end of a `with` block and its exit.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not text.startswith("with ") and next(lines) == at:
            raise error
        return on_line

    def on_call(frame, *_):
        return (
            on_line
            if frame.f_code.co_filename.startswith((PACKAGE, "<")) and counts(frame)
            else None
        )

    sys.settrace(on_call)
    try:
        call()
    except error as raised:
        return raised
    finally:
        sys.settrace(before)


def retries(start, **how):
    """For each line: `start` a call, cut it short there, and yield it to be made again."""
    start()()  # so that the lines are those of a repeated call
    for at in itertools.count():
        if not cut_short(call := start(), at, **how):
            break
        yield call
    assert at > 5


def outside_the_mathematics(frame):
    """Leaves out most lines, none of which is near a write that lasts."""
    name = frame.f_code.co_name
    return frame.f_code.co_filename.rpartition(os.sep)[2] not in ("source.py", "views.py") and not (
        name.endswith("_numpy") or name.startswith("<")
    )


@pytest.mark.parametrize("name", ["fused_linear_cross_entropy", "fused_linear_jsd"])
def test_an_interrupted_backward_of_a_fused_loss_can_be_run_again(name, target):
    arrays = {key: target.put(value) for key, value in FIRST[name].values(F32).items()}
    three = target.put(np.float32(3))

    def start():
        _, saved = getattr(ck, name + "_forward")(**arrays)
        return lambda: getattr(ck, name + "_backward")(saved, three)[:2]

    expected = [target.get(gradient) for gradient in start()()]
    for again in retries(start, counts=outside_the_mathematics):
        for gradient, wanted in zip(again(), expected, strict=True):
            assert_close(target.get(gradient), wanted)


def test_an_interrupted_backward_never_takes_overwritten_logits_for_logits(target):
    values, outcomes = FIRST["cross_entropy"].values(F32), set()
    labels, three = target.put(values["target"]), target.put(np.float32(3))

    def start():
        logits = target.put(values["logits"])
        _, saved = ck.cross_entropy_forward(logits, labels, overwrite_logits=True)
        return lambda: ck.cross_entropy_backward(saved, three)

    expected = target.get(start()())
    for again in retries(start):
        try:
            assert_same_bits([target.get(again())], [expected])
            outcomes.add("right")
        except ValueError as error:
            outcomes.add(str(error).split(": ")[1])
    assert outcomes == {"right", "saved can't be used twice"}


def test_a_refused_backward_does_not_use_up_what_was_saved():
    logits, one = np.zeros((2, 4), F32), np.float32(1)
    _, saved = ck.cross_entropy_forward(logits, np.int64([0, 1]), overwrite_logits=True)
    with pytest.raises(ValueError, match="overlaps dloss"):
        ck.cross_entropy_backward(saved, logits[0, :1].reshape(()))
    assert_close(ck.cross_entropy_backward(saved, one), (0.25 - np.eye(2, 4)) / 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [("fused_linear_cross_entropy", {}), ("cross_entropy", {"overwrite_logits": True})],
)
def test_autograd_is_right_or_refuses_after_an_interrupted_backward(name, options, device):
    first, *rest = (torch.tensor(v, device=device) for v in FIRST[name].values(F32).values())

    def start():
        leaf = first.clone().requires_grad_()
        loss = 3 * getattr(ck, name)(leaf.clone(), *rest, **options)

        def backward():
            with torch.autograd.set_multithreading_enabled(False):  # only this thread is traced
                return torch.autograd.grad(loss, leaf, retain_graph=True)[0].detach().cpu().numpy()

        return backward

    expected = start()()
    for again in retries(start):
        try:
            assert_close(again(), expected)
        except RuntimeError as error:
            assert options and "modified by an inplace operation" in str(error)


@pytest.mark.parametrize("repeated", [False, True])
def test_autograd_knows_of_a_write_that_was_interrupted(device, repeated):
    x = torch.randn(2, 8, device=device) if repeated else torch.randn(17, device=device)[1:]
    out, written = torch.empty_like(x), 0
    ck.rms_norm(x, out=out)
    for at in itertools.count():
        version = out.zero_()._version
        if not cut_short(lambda: ck.rms_norm(x, out=out), at):
            break
        written += bool(out.any())
        assert out._version > version or not out.any()
    assert written


@pytest.mark.parametrize("name", ["fused_add_rms_norm", "qk_norm", "rope"])
def test_running_out_of_memory_on_the_host_leaves_inputs_that_are_outputs_alone(name):
    case = FIRST[name]

    def start():
        arrays = case.values(F32)
        return lambda: getattr(ck, name)(**arrays, **case.options, out=tuple(arrays.values())[:2])

    def in_the_op(frame):
        return frame and (frame.f_code.co_name == "forward_numpy" or in_the_op(frame.f_back))

    expected = start()()
    for again in retries(start, error=MemoryError, counts=in_the_op):
        assert_same_bits(again(), expected)


def test_an_interrupted_first_call_leaves_no_broken_plan(device):
    sizes = itertools.count(1)
    for at in itertools.count():
        x = torch.ones(next(sizes), 3, device=device)
        if not cut_short(lambda: ck.softmax(x), at, counts=outside_the_mathematics):  # noqa: B023
            break
        for _ in range(2):
            assert_close(ck.softmax(x).cpu().numpy(), np.full(x.shape, 1 / 3))


@NEEDS_X86
def test_an_interrupt_loses_no_report_of_a_bad_label():
    logits, labels = FIRST["cross_entropy"].values(F32).values()
    arrays = [TARGETS["emulator"].put(a) for a in (logits, labels + 1000)]

    def check():
        with suppress(ck.OutOfBoundsError):
            ck.check_errors()

    for at in itertools.count():
        ck.cross_entropy(*arrays)
        if not (interrupt := cut_short(check, at)):
            break
        if isinstance(interrupt.__context__, ck.OutOfBoundsError):  # the traceback shows it
            check()
            continue
        with pytest.raises(ck.OutOfBoundsError):
            ck.check_errors()


def run(program):
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=300)


def test_an_interrupted_first_use_of_torch_can_be_repeated():
    run("""
import itertools, torch, corekernels as ck
register, calls = torch.library.register_fake, itertools.count()

def interrupting(*args, **options):
    if next(calls) == 7:
        raise KeyboardInterrupt
    return register(*args, **options)

torch.library.register_fake = interrupting
x = torch.ones(4, requires_grad=True)
try:
    ck.softmax(x)
except KeyboardInterrupt:
    with torch.device("cpu"):  # a mode, which sends the call through the operators
        ck.softmax(x)[0].backward()
assert x.grad[0] == 3 / 16
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_another_threads_first_call_can_call():
    run("""
import os, signal, sys, threading, numpy as np, corekernels as ck
seen, forkers, statuses = set(), [], []

def fork():
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(ck.softmax(np.ones(2, "float32"))[0] != 0.5))
    statuses.append(os.waitpid(child, 0)[1])

def trace(frame, event, _):
    file = frame.f_code.co_filename
    if not file.startswith(ck.__path__[0]):
        return None
    # Once in each file, and at every line of a function that names a lock.
    code = frame.f_code
    place = (code, frame.f_lineno) if any("lock" in n.lower() for n in code.co_names) else file
    if event == "line" and place not in seen:
        seen.add(place)
        forkers.append(threading.Thread(target=fork))
        forkers[-1].start()
        forkers[-1].join(0.05)  # the fork may rightly wait for this thread
    return trace

sys.settrace(trace)
ck.rms_norm(np.ones(4, "float32"))
sys.settrace(None)
for forker in forkers:
    forker.join()
assert len(statuses) > 5 and not any(statuses), statuses
""")
