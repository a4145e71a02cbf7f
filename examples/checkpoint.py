"""The names that `corekernels.models` took over from this example."""

from corekernels.models._checkpoint import (
    CheckpointError,
    Config,
    Weights,
    locate,
    read_json,
    read_weights,
    stop_tokens,
)

__all__ = [
    "CheckpointError",
    "Config",
    "Weights",
    "locate",
    "read_json",
    "read_weights",
    "stop_tokens",
]
