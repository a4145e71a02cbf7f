"""A user's strict type checker accepts the calls that the docs make, and refuses wrong ones."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

PROGRAM = """
from typing import Any

import {module} as ck
from corekernels.adapters.torch import nn
from corekernels.adapters.torch.nn import RMSNorm
import corekernels.adapters.torch as for_torch


def calls(x: Any, labels: Any) -> None:
    y, saved = ck.rms_norm_forward(x, x, eps=1e-5, wrt=["x"])
    dx, dweight = ck.rms_norm_backward(saved, dy=y)
    print(dx.shape, dweight.shape, ck.softmax_backward(saved, y).shape)
    ck.fused_linear_cross_entropy(ck.rms_norm(x), x, labels, divisor=3).backward()
    print(ck.cross_entropy(x, labels, return_z_loss=True).z_loss.item())
    print(ck.attention(x, x, x, window=64).shape, ck.KVCache(8).attend(x, x, x).shape)
    out, lse = ck.attention(x, x, x, return_lse=True)
    q, k = ck.qk_norm(x, x, x, x, out=(out, lse))
    print(ck.fused_add_rms_norm(q, k, out=(None, k))[0].shape)
    print(ck.multi_token_attention(x, x, stride=[1, 2], padding=(0, 1)).shape)
    print(ck.linear(x, x).shape, ck.moe_route(x, top_k=2)[0].shape)
    print(for_torch.nn.RMSNorm(8), nn.LayerNorm(8), RMSNorm(8))
    try:
        ck.check_errors()
    except (ck.OutOfBoundsError, ck.SetupError):
        ck.warm_up("qk_norm", widths=[64, 128], dtypes="bfloat16")
    ck.group_norm(x, groups=2.0)  # wrong
    ck.rms_norm(x, epsilon=1e-5)  # wrong
"""
# Reading torch's and NumPy's own hints would take most of a minute.
MYPY = f"""
[mypy]
strict = True
mypy_path = {ROOT}
follow_imports = silent
no_site_packages = True
ignore_missing_imports = True
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_type_checker_refuses_only_the_wrong_calls(checker, tmp_path):
    pytest.importorskip(checker)
    (tmp_path / "mypy.ini").write_text(MYPY)
    (tmp_path / "pyrightconfig.json").write_text(f'{{"extraPaths": ["{ROOT.as_posix()}"]}}')
    modules = {"plain.py": "corekernels", "tensors.py": "corekernels.adapters.torch"}
    for file, module in modules.items():
        (tmp_path / file).write_text(PROGRAM.format(module=module))

    command = [sys.executable, "-m", checker, *modules]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    wrong = [str(at) for at, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line]
    refused = set(re.findall(r"(\w+\.py):(\d+):.* error:", printed))
    assert refused == {(file, at) for file in modules for at in wrong}, printed
