"""From tokens to vectors, and from logits back to tokens."""

from .embedding import embedding, embedding_backward, embedding_forward
from .sample import sample

__all__ = ["embedding", "embedding_backward", "embedding_forward", "sample"]
