"""`patch`'s rows for transformers' recurrent layers. Each runs its own code, but calls our scans."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache

from anystride import routing, scan
from anystride.compat._rebinding import names_in, rebound
from anystride.compat._rows import OWN_FORWARD, library_of, replacing
from anystride.compat._transformers.packing import KEYWORDS, sequence_numbers
from anystride.core import backends, tracing
from anystride.scan.packing import origins

_DELTA = "g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "seq_idx"
_UPDATE = "D", "z", "dt_bias", "dt_softplus"


def _convolve(x: Tensor, weight: Tensor, bias: Any = None, *, seq_idx: Tensor | None = None, **options: Any) -> Any:
    """A cache puts earlier inputs in front, which belong to the first sequence."""
    if seq_idx is not None and (earlier := x.shape[-1] - seq_idx.shape[-1]) > 0:
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, earlier), seq_idx], 1)
    return scan.causal_conv1d_fn(x, weight, bias, seq_idx, **options)


_SCANS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "causal_conv1d_fn": (_convolve, ("activation", "dilation", "seq_idx")),
    "causal_conv1d_update": (scan.causal_conv1d_update, ("activation",)),
    "torch_chunk_gated_delta_rule": (scan.chunk_gated_delta_rule, _DELTA),
    "torch_recurrent_gated_delta_rule": (scan.fused_recurrent_gated_delta_rule, _DELTA),
    "chunk_kimi_delta_attention": (scan.chunk_kda, _DELTA),
    "recurrent_kimi_delta_attention": (scan.fused_recurrent_kda, _DELTA),
    "mamba_selective_scan": (
        scan.selective_scan_fn,
        ("D", "z", "delta_bias", "delta_softplus", "return_last_state", "seq_idx"),
    ),
    "mamba2_chunk_scan": (
        scan.mamba_chunk_scan_combined,
        (*_UPDATE, "dt_limit", "initial_states", "return_final_states", "seq_idx"),
    ),
    "mamba_selective_state_update": (scan.selective_state_update, _UPDATE),
    "mamba2_selective_state_update": (scan.selective_state_update, _UPDATE),
}
"""With the keywords that each takes. A layer also passes on all those that the model was given."""
_WHOLE_LAYERS = "mamba_inner_fn", "mamba2_split_conv1d_scan_combined"
"""A layer goes on to the scans if these give None."""
_BETWEEN = "causal_conv1d_forward", "mamba_scan_forward", "mamba2_scan_forward"
_DROPPING = {
    **{f"{model}ForCausalLM": ("backbone",) for model in ("Mamba", "FalconMamba")},
    **{f"{model}Model": ("layers",) for model in ("Mamba", "FalconMamba")},
    **{f"{model}Block": ("mixer",) for model in ("Mamba", "FalconMamba")},
    "JambaMambaDecoderLayer": ("mamba",),
    "InklingAttention": ("k_sconv", "v_sconv"),
    "InklingDecoderLayer": ("attn_sconv", "mlp_sconv"),
}
"""Classes that do not pass their keywords on, and to which children."""
_copies: dict[Any, Callable[..., Any]] = {}


def _stand_in(name: str, theirs: Callable[..., Any], seq_idx: Tensor | None) -> Callable[..., Any]:
    ours, taken = _SCANS[name]

    def routed(*arguments: Any, **keywords: Any) -> Any:
        if seq_idx is not None and "seq_idx" in taken:
            keywords["seq_idx"] = seq_idx
        result = routing.tried("scan", None, ours, arguments, {key: x for key, x in keywords.items() if key in taken})
        return theirs(*arguments, **keywords) if result is None else result

    return routed


def _with_scans(function: Any, seq_idx: Tensor | None = None) -> Callable[..., Any]:
    """A copy of a function, and of its decorators, that calls ours."""
    if isinstance(function, torch.nn.Module):  # as the `kernels` package makes of one
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        own = types.CellType(_with_scans(inner, seq_idx))
        cells = tuple([own if cell.cell_contents is inner else cell for cell in function.__closure__])
        return types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    used = {name: function.__globals__[name] for name in names_in(function) if name in function.__globals__}
    changes = {name: _stand_in(name, x, seq_idx) for name, x in used.items() if name in _SCANS}
    changes |= {name: _with_scans(x, seq_idx) for name, x in used.items() if name in _BETWEEN}
    return rebound.__wrapped__(function, **changes, **dict.fromkeys(_WHOLE_LAYERS, lambda *_, **__: None))


@functools.cache
def _scans(function: Any) -> bool:
    """Whether it is transformers' own, decorators and all, and calls a scan."""
    inner = inspect.unwrap(function, stop=lambda x: library_of(x) not in ("transformers", "kernels"))
    if library_of(inner) != "transformers" or not {*_SCANS, *_BETWEEN} & {*names_in(inner)}:
        return False
    _copies[function] = _with_scans(function)  # now, since `torch.compile` cannot follow its making
    return True


def _reason_to_leave(function: Any, x: Any) -> str | None:
    if function not in _copies and not _scans(function):
        return OWN_FORWARD
    if reason := routing.reason_to_leave_layer([x]):
        return reason
    runs = backends.named(None) == "reference" or (x.device.type == "cpu" and backends.named(None) != "triton")
    return None if runs else "the scans have no GPU kernels"


def _forgetting(cache: Any, seq_idx: Tensor) -> Any:
    """If this is a cache, a shallow copy that clears what earlier sequences than the last leave in a convolution's."""
    if not isinstance(cache, Cache):
        return cache

    def update_conv_state(inputs: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Any:
        if cache.is_recording_past(layer_idx):
            raise ValueError("the batch is packed, so a cache that does not record its past is expected")
        whole = cache.update_conv_state(inputs, layer_idx, state_idx=state_idx, **options)
        state = cast(Any, cache.layers[layer_idx]).conv_states[state_idx]
        origin = origins(seq_idx)[:, -1, None, None]
        steps = torch.arange(-state.shape[-1], 0, device=state.device) + seq_idx.shape[1]
        state.masked_fill_((steps < origin) & (origin > 0), 0)
        return whole

    own: Any = copy.copy(cache)
    own.update_conv_state = update_conv_state
    return own


def _run(name: str, module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    function = getattr(type(module), name)
    x: Any = arguments[0] if arguments else keywords.get("hidden_states")
    if reason := _reason_to_leave(function, x):
        tracing.skip("scan", reason)
    elif (seq_idx := sequence_numbers(x.shape[0], x.shape[1], keywords)) is None:
        function = _copies[function]
    else:
        function, arguments = _with_scans(function, seq_idx), [_forgetting(x, seq_idx) for x in arguments]
        keywords = {key: _forgetting(x, seq_idx) for key, x in keywords.items()}
    return function(module, *arguments, **keywords)


def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return _run("forward", module, arguments, keywords)


def short_conv(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return _run("_short_conv", module, arguments, keywords)


def passing_on(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a module that drops a packed batch's description. A shallow copy runs, whose children have that bound."""
    packing = {name: keywords[name] for name in KEYWORDS if keywords.get(name) is not None}
    if packing:
        module, bound = copy.copy(module), functools.partial(functools.partial, **packing)
        for name in _DROPPING[type(module).__name__]:
            child = getattr(module, name)
            vars(module)[name] = list(map(bound, child)) if isinstance(child, torch.nn.ModuleList) else bound(child)
    return type(module).forward(module, *arguments, **keywords)


ROWS = [
    replacing(lambda x: type(x).__name__ in _DROPPING and library_of(type(x)) == "transformers", passing_on, "packing"),
    replacing(lambda x: _scans(type(x).forward), forward, "scans"),
    replacing(lambda x: _scans(getattr(type(x), "_short_conv", None)), short_conv, "scans", method="_short_conv"),
]
