"""Run from outside the checkout: the installed package is whole and works without torch."""

import importlib.util
from pathlib import Path

import numpy as np

import corekernels as ck

installed, checkout = Path(ck.__file__).parent, Path(__file__).parent.parent


def files(folder: Path) -> set[Path]:
    return {
        f.relative_to(folder) for kind in ("py", "cu", "cuh") for f in folder.rglob(f"*.{kind}")
    }


assert checkout not in installed.parents
assert files(checkout / "corekernels") <= files(installed)
assert files(checkout / "adapters") == files(installed / "adapters")
assert importlib.util.find_spec("adapters") is None
assert importlib.util.find_spec("torch") is None
np.testing.assert_allclose(ck.rms_norm(np.array([1, 7], "float32"), eps=0), [0.2, 1.4], rtol=1e-6)
print(f"corekernels {ck.__version__} works from {installed}")
