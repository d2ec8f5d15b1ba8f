"""Causal convolution along a sequence, of each channel on its own."""

from collections.abc import Mapping

from torch import Tensor

from anystride.core.operands import check_writable, flag, integer
from anystride.scan.autograd import convolution
from anystride.scan.checks import before_update, check
from anystride.scan.problem import Convolution


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    dilation: int = 1,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """y[t] = activation(Σₖ weight[k] · x[t - (width - 1 - k) · dilation] + bias), for each channel.

    >>> import anystride, torch
    >>> anystride.scan.causal_conv1d_fn(torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[10.0, 1]]))
    tensor([[[ 1., 12., 23.]]])

    Args:
        x: (batch, channels, length).
        weight: (channels, width).
        bias: (channels,).
        seq_idx: (batch, length) integers. A new sequence begins wherever they change, and sees zeros before it.
        initial_states: (batch, channels, (width - 1) · dilation), the inputs before the first step.
        return_final_states: Whether to return the last inputs too, which are a later call's `initial_states`.
        final_states_out: Where to write those.
        activation: None, or "silu", which is also called "swish".
        dilation: Steps between two inputs of a window.
        backend: "cpu" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (batch, channels, length), in the dtype of x. Its channels are innermost in memory if those of x are.
    """
    backend, sizes = check(
        backend,
        2,
        x=(x, "batch channels length"),
        weight=(weight, "channels width"),
        bias=(bias, "channels"),
        seq_idx=(seq_idx, "batch length"),
        initial_states=(initial_states, "batch channels history"),
        final_states_out=(final_states_out, "batch channels history"),
    )
    settings = _settings(x, sizes, activation, dilation, backend)
    returns = flag("return_final_states", return_final_states)
    if final_states_out is not None:
        if not returns:
            raise ValueError("final_states_out is given, so return_final_states is expected to be True")
        check_writable("final_states_out", final_states_out, {"x": x, "weight": weight})
    result, final = convolution((x, weight, bias, initial_states, seq_idx), settings)
    return (result, final if final_states_out is None else final_states_out.copy_(final)) if returns else result


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    dilation: int = 1,
    backend: str | None = None,
) -> Tensor:
    """`causal_conv1d_fn` for the next steps, which are then shifted into `conv_state` in place.

    x is (batch, channels), or (batch, channels, length), and so is the result. `conv_state` is (batch, channels,
    history), and holds at least the last (width - 1) · dilation inputs.
    """
    backend, sizes = check(
        backend,
        3,
        x=(x, "batch channels|batch channels length"),
        conv_state=(conv_state, "batch channels history"),
        weight=(weight, "channels width"),
        bias=(bias, "channels"),
    )
    steps = x if x.ndim == 3 else x.unsqueeze(2)
    settings = _settings(steps, sizes, activation, dilation, backend)
    before = before_update("conv_state", conv_state, {"x": x, "weight": weight, "bias": bias})
    result, final = convolution((steps, weight, bias, before, None), settings)
    conv_state.copy_(final)
    return result if x.ndim == 3 else result.squeeze(2)


def _settings(x: Tensor, sizes: Mapping[str, int], activation: object, dilation: object, backend: str) -> Convolution:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}, but None, 'silu' or 'swish' is expected")
    spacing = integer("dilation", dilation)
    if spacing < 1 or sizes["width"] < 1:
        raise ValueError(
            f"dilation is {spacing} and weight has a width of {sizes['width']}, but at least 1 is expected"
        )
    reach = (sizes["width"] - 1) * spacing
    if (kept := sizes.get("history", reach)) < reach:
        raise ValueError(f"the state holds {kept} steps, but at least (width - 1) · dilation = {reach} are expected")
    return Convolution(x.dtype, backend, activation is not None, spacing, kept, bool(x.stride(1) < x.stride(2)))
