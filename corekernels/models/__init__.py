"""Llama, Mistral, Qwen2 and Qwen3 on CuPy or NumPy, without torch. See docs/generate.md."""

from ._checkpoint import CheckpointError, Config
from ._decoder import Decoder, Sampling
from ._loading import load
from ._model import Batch, Model

__all__ = ["Batch", "CheckpointError", "Config", "Decoder", "Model", "Sampling", "load"]
