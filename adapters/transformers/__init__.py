"""Fuse the parts of a loaded Hugging Face model."""

import corekernels.adapters.torch  # registers the operators before any torch.compile

from ._patch import Report, patch, unpatch

__all__ = ["Report", "patch", "unpatch"]
