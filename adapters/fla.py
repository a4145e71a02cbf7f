"""FLA's `chunk_gated_delta_rule`, on our kernels. docs/migrating/fla.md lists what differs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import corekernels as ck

__all__ = ["chunk_gated_delta_rule"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`linear_attention` under FLA's names. Returns the output, and the final state or None."""
    refused = {"cp_context": cp_context is not None, "head_first": kwargs.get("head_first")}
    for name, asked in (
        refused | {"return_intermediate_states": return_intermediate_states}
    ).items():
        if asked:
            raise NotImplementedError(f"chunk_gated_delta_rule: {name} is not supported")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError(
            "chunk_gated_delta_rule: allow_neg_eigval needs use_beta_sigmoid_in_kernel"
        )
    if kwargs.get("use_gate_in_kernel"):
        if kwargs.get("A_log") is None:
            raise ValueError("chunk_gated_delta_rule: use_gate_in_kernel needs A_log")
        bias = kwargs.get("dt_bias")
        g = -kwargs["A_log"].float().exp() * F.softplus(g.float() + (0 if bias is None else bias))
    if use_beta_sigmoid_in_kernel:
        beta = torch.sigmoid(beta.float()) * (1 + allow_neg_eigval)
    swapped, state = kwargs.get("transpose_state_layout", state_v_first), initial_state
    if state is not None:
        state = state.float().mT if swapped else state.float()
    y, state = ck.linear_attention(
        q,
        k,
        v,
        g,
        beta,
        state=state,
        cu_seqlens=cu_seqlens,
        qk_l2norm=use_qk_l2norm_in_kernel,
        scale=scale,
    )
    return y, (state.mT.contiguous() if swapped else state) if output_final_state else None
