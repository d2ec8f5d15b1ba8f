"""The gated delta rule, with a decay for each head or, as in Kimi's, for each key channel."""

from collections.abc import Callable

from torch import Tensor

from anystride.core.operands import flag, integer, real_number
from anystride.scan.autograd import recurrence
from anystride.scan.checks import check, check_groups, check_packing
from anystride.scan.problem import Recurrence

_DOC = """For each step: S = exp(g) · S; S += k ⊗ beta · (v - Sᵀk); o = scale · Sᵀq.

    Args:
        q: (batch, length, key_heads, key_dim).
        k: The same.
        v: (batch, length, heads, value_dim). Each key head serves heads / key_heads consecutive heads.
        g: {}, the logarithm of the decay. None means no decay.
        beta: (batch, length, heads). None means 1.
        scale: The default is 1 / sqrt(key_dim).
        initial_state: (sequences, heads, key_dim, value_dim).
        output_final_state: Whether to return the last state.
        use_qk_l2norm_in_kernel: Whether q and k are first divided by sqrt(Σ x² + 1e-6).
        cu_seqlens: (sequences + 1,) offsets from 0 to length, of sequences that are packed in a batch of 1.
        seq_idx: In its place, (batch, length) integers. A sequence begins wherever they change, from a state of zeros.
        chunk_size: Accepted, and ignored.
        backend: "cpu" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        o, contiguous and with the shape and dtype of v; and the final state in float32 or float64, or None.
    """


def _delta_rule(name: str, gate_axes: str) -> Callable[..., tuple[Tensor, Tensor | None]]:
    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None = None,
        beta: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
        *,
        seq_idx: Tensor | None = None,
        chunk_size: int = 64,
        backend: str | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        backend, sizes = check(
            backend,
            3,
            q=(q, "batch length key_heads key_dim"),
            k=(k, "batch length key_heads key_dim"),
            v=(v, "batch length heads value_dim"),
            g=(g, gate_axes),
            beta=(beta, "batch length heads"),
            initial_state=(initial_state, "sequences heads key_dim value_dim"),
            cu_seqlens=(cu_seqlens, "offsets"),
            seq_idx=(seq_idx, "batch length"),
        )
        check_groups(sizes["heads"], sizes["key_heads"], "k", "heads of v")
        check_packing(sizes, "initial_state")
        integer("chunk_size", chunk_size)
        returns = flag("output_final_state", output_final_state)
        normalises = flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
        settings = Recurrence(
            v.dtype, backend, True, None if scale is None else real_number("scale", scale), normalises
        )
        step, gate = (
            v.new_full((), default).expand(*v.shape[:3], 1) if x is None else x.unsqueeze(3) if x.ndim == 3 else x
            for x, default in ((beta, 1), (g, 0))
        )
        initial = None if initial_state is None else initial_state.mT
        results = recurrence((q, k, v, step, gate, None, None, None, None, initial, cu_seqlens, seq_idx), settings)
        return results[0], results[1].mT if returns else None

    run.__name__ = run.__qualname__ = name
    run.__doc__ = _DOC.format(f"({', '.join(gate_axes.split())})")
    return run


# One kernel serves a single step and a long sequence alike.
chunk_gated_delta_rule = _delta_rule("chunk_gated_delta_rule", "batch length heads")
fused_recurrent_gated_delta_rule = _delta_rule("fused_recurrent_gated_delta_rule", "batch length heads")
chunk_kda = _delta_rule("chunk_kda", "batch length heads key_dim")
fused_recurrent_kda = _delta_rule("fused_recurrent_kda", "batch length heads key_dim")
