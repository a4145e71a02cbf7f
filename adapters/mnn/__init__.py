"""The modules of MNN's LLM exporter, which here also compute their result.

Names, constructors and `forward` signatures are MNN's. Under `torch.onnx.export` each writes its
`LlmExporter` node; anywhere else it runs our ops. docs/migrating/mnn.md lists what is added.
"""

from ._modules import FakeLinear, FusedAttention, FusedLinearAttention, FusedRoPE, MoE, share_caches
from ._nodes import FakeLinearOp, FusedAttentionOp, FusedLinearAttentionOp, FusedRoPEOp, MoEOp

__all__ = [
    "FakeLinear",
    "FakeLinearOp",
    "FusedAttention",
    "FusedAttentionOp",
    "FusedLinearAttention",
    "FusedLinearAttentionOp",
    "FusedRoPE",
    "FusedRoPEOp",
    "MoE",
    "MoEOp",
    "share_caches",
]
