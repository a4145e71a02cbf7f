"""Hand one buffer from CuPy to torch and back with no copy; from NumPy where there is no GPU.

python -m examples.share_a_buffer
"""

from __future__ import annotations

import importlib

import torch

import corekernels as ck


def main() -> None:
    xp = importlib.import_module("cupy" if torch.cuda.is_available() else "numpy")
    array = xp.asarray([[1, 7], [3, 3]], "float32")
    tensor = torch.from_dlpack(array)

    ck.rms_norm(array, out=array)
    print(f"{xp.__name__} wrote, torch reads: {tensor.double().round(decimals=2).tolist()}")

    ck.swiglu(torch.full_like(tensor, 20), tensor, out=tensor)
    print(f"torch wrote, {xp.__name__} reads: {array.round().tolist()}")
    print("one buffer:", torch.from_dlpack(array).data_ptr() == tensor.data_ptr())


if __name__ == "__main__":
    main()
