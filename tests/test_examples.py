"""The examples, the docstrings and every block of Python in the docs run and are right."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import corekernels as ck
from examples import text
from tests.targets import HAS_GPU

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ANY_DEVICE = [
    pytest.param(None, marks=[pytest.mark.gpu] * HAS_GPU, id="cuda" if HAS_GPU else "cpu")
]


def output(module, *arguments, **environment):
    command = [sys.executable, "-m", f"examples.{module}", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("_", ANY_DEVICE)
def test_the_demo_learns_as_plain_torch_does(_):
    printed = output("train_llama", "--steps", "12")
    first, last = map(float, re.search(r"corekernels +(\S+) +(\S+)", printed).groups())
    assert last < first - 1
    assert float(re.search(r"([\d.]+)% at most", printed)[1]) < (1 if HAS_GPU else 0.01)
    assert ("CUDA kernels" if HAS_GPU else "NumPy") in printed


@pytest.mark.parametrize("_", ANY_DEVICE)
def test_training_needs_no_torch(_, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('torch is not installed')")
    printed = output("train_without_torch", PYTHONPATH=str(tmp_path))
    first, last = map(float, re.findall(r"\d+\.\d+", printed))
    assert last < first - 2
    assert printed.startswith("cupy" if HAS_GPU else "numpy")


@pytest.mark.parametrize("_", ANY_DEVICE)
def test_two_libraries_share_a_buffer(_):
    printed = output("share_a_buffer")
    assert "[[0.2, 1.4], [1.0, 1.0]]" in printed
    assert "[[4.0, 28.0], [20.0, 20.0]]" in printed
    assert "one buffer: True" in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_gives_the_same_tokens_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "text").write_bytes("thé café,\r\nthe\u0301 fin".encode(encoding))
    assert text.load_tokens(path, vocabulary=4, least=5).tolist() == [1, 2, 3, 1, 0]


@pytest.mark.parametrize(
    ("data", "why"), [(b"caf\xe9", "UTF-8"), (b"a\0b\0", "NUL"), (b"", "0 words")]
)
def test_text_that_cannot_be_used_is_refused(tmp_path, data, why):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=why):
        text.load_tokens(path, vocabulary=4, least=1)


@pytest.mark.parametrize(
    "name", [n for n, v in vars(ck).items() if callable(v) and ">>>" in (v.__doc__ or "")]
)
def test_a_docstrings_example_is_right(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(ck, name).__doc__, vars(ck) | {"np": np}, name, None, 0
    )
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed == 0


def blocks(page, gpu):
    found = re.findall(r"^```python( gpu)?\n(.*?)^```", page.read_text(), re.M | re.S)
    return [code for tag, code in found if gpu or not tag]


@pytest.mark.parametrize(
    ("page", "gpu"),
    [pytest.param(page, False, id=page.stem) for page in PAGES if blocks(page, False)]
    + [
        pytest.param(page, True, id=f"{page.stem}-cuda", marks=pytest.mark.gpu)
        for page in PAGES
        if blocks(page, True) != blocks(page, False)
    ],
)
def test_a_pages_code_runs(page, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for code in blocks(page, gpu):
        exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
