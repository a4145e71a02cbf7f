"""Train a small next-word model with CuPy, or NumPy where there is no GPU. It needs no torch.

python -m examples.train_without_torch
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from tqdm import trange

import corekernels as ck

from .text import batches, load_tokens

VOCABULARY, CONTEXT, EMBEDDED, INNER, BATCH, STEPS = 1024, 4, 32, 256, 256, 200
HIDDEN = CONTEXT * EMBEDDED


def array_library() -> Any:
    with contextlib.suppress(ImportError, RuntimeError):
        import cupy

        if cupy.cuda.runtime.getDeviceCount():
            return cupy
    return np


def loss_and_gradients(xp: Any, w: dict[str, Any], words: Any) -> tuple[Any, dict[str, Any]]:
    """Embeddings of the last few words, one residual SwiGLU layer, and a head."""
    x = w["embedding"][words[:, :-1]].reshape(-1, HIDDEN)
    h, first_norm = ck.rms_norm_forward(x, w["first_norm"])
    a, activation = ck.swiglu_forward(h @ w["gate"], h @ w["up"])
    (y, _), last_norm = ck.fused_add_rms_norm_forward(a @ w["down"], x, w["last_norm"])
    loss, head = ck.fused_linear_cross_entropy_forward(y, w["head"], words[:, -1])

    d = {"embedding": xp.zeros_like(w["embedding"])}
    dy, d["head"], _ = ck.fused_linear_cross_entropy_backward(head, xp.ones_like(loss))
    dmlp, dresidual, d["last_norm"] = ck.fused_add_rms_norm_backward(last_norm, dy, None)
    dgate, dup = ck.swiglu_backward(activation, dmlp @ w["down"].T)
    d["down"], d["gate"], d["up"] = a.T @ dmlp, h.T @ dgate, h.T @ dup
    dx, d["first_norm"] = ck.rms_norm_backward(first_norm, dgate @ w["gate"].T + dup @ w["up"].T)
    xp.add.at(d["embedding"], words[:, :-1], (dx + dresidual).reshape(-1, CONTEXT, EMBEDDED))
    return loss, d


def main() -> None:
    xp, rng = array_library(), np.random.default_rng(0)
    shapes = {
        "embedding": (VOCABULARY, EMBEDDED),
        "gate": (HIDDEN, INNER),
        "up": (HIDDEN, INNER),
        "down": (INNER, HIDDEN),
        "head": (VOCABULARY, HIDDEN),
    }
    weights = {
        name: xp.asarray(rng.normal(0, 0.05, shape), "float32") for name, shape in shapes.items()
    }
    weights |= {name: xp.ones(HIDDEN, "float32") for name in ("first_norm", "last_norm")}
    data, losses = batches(load_tokens(None, VOCABULARY, BATCH), BATCH, CONTEXT + 1), []
    for _ in trange(STEPS, unit="step"):
        loss, gradients = loss_and_gradients(xp, weights, xp.asarray(next(data)))
        for name, gradient in gradients.items():
            weights[name] -= 0.3 * gradient
        losses.append(float(loss))
    print(f"{xp.__name__}: the loss fell from {losses[0]:.2f} to {np.mean(losses[-10:]):.2f}")


if __name__ == "__main__":
    main()
