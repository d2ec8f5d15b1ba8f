"""The experts function: a mixture's experts as two ragged products."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from anystride import ragged, routing
from anystride.compat._transformers.switching import Switched
from anystride.core import tracing


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes (tokens, width), and each token's experts with their weights. An expert past the last adds nothing."""
    name, implementation = "gate_up_proj" if module.has_gate else "up_proj", module.config._experts_implementation
    if isinstance(implementation, Switched) and (reason := routing.reason_to_leave([hidden_states, module.down_proj])):
        tracing.skip("experts", reason)
        stock = ALL_EXPERTS_FUNCTIONS.get_interface(implementation.before, type(module).forward.__wrapped__)
        left: Tensor = stock(module, hidden_states, top_k_index, top_k_weights)
        return left

    experts, order = top_k_index.flatten().sort(stable=True)
    offsets = torch.searchsorted(
        experts, torch.arange(module.num_experts + 1, dtype=experts.dtype, device=experts.device)
    )

    def project(rows: Tensor, name: str) -> Tensor:
        weights, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return ragged.segment_matmul(
            rows.to(weights.dtype), offsets, weights if module.is_transposed else weights.mT, bias
        )

    hidden = project(hidden_states[order // top_k_index.shape[-1]], name)
    rows = project(module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts.clamp(max=module.num_experts - 1))
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, top_k_index.shape)
    mixed: Tensor = (by_token * top_k_weights[..., None]).sum(1)
    return mixed.to(hidden_states.dtype)
