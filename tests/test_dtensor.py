"""DTensors on two gloo processes, and on one NCCL rank. The scenarios are in dtensor_ranks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def failures(folder, device, size):
    """Run all scenarios on `size` processes: for each, the traceback of every rank that failed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    interfaces = {f"{library}_SOCKET_IFNAME": loopback for library in ("GLOO", "NCCL")}
    command = [sys.executable, "-m", "tests.dtensor_ranks", str(folder), device]
    options = {"cwd": Path(__file__).parent.parent, "env": os.environ | interfaces}
    ranks = [subprocess.Popen([*command, str(r), str(size)], **options) for r in range(size)]
    try:
        assert [rank.wait(500) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    assert all(reports)
    return {name: [r[name] for r in reports if r[name]] for name in reports[0]}


@pytest.mark.parametrize(
    ("device", "size"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_every_scenario_equals_the_call_on_whole_tensors(tmp_path, device, size):
    failed = {name: found[0] for name, found in failures(tmp_path, device, size).items() if found}
    if failed:
        pytest.fail("\n".join(f"{name}: {trace}" for name, trace in failed.items()), pytrace=False)
