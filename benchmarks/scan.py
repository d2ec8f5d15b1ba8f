"""The scans, against the plain PyTorch that transformers runs where their GPU kernels are missing."""

import copy
import inspect
import pydoc
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import anystride
from anystride import scan
from benchmarks.rows import Cost, Family, Operands, Row


def _fallback(model: str, name: str) -> Callable[..., Any]:
    """Without its decorators, which would only slow it."""

    @cache
    def found() -> Any:
        function: Any = pydoc.locate(f"transformers.models.{model}.modeling_{model}.{name}")
        if isinstance(function, torch.nn.Module):
            function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
        return inspect.unwrap(function)

    return lambda *arguments, **keywords: found()(*arguments, **keywords)


def _row(
    name: str,
    draw: Callable[[], Operands],
    call: Callable[..., Tensor],
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    cost: Cost,
    speedup: float,
    decodes: bool = False,
) -> Row:
    """`call` takes our function or the fallback, and then the operands."""

    def operands() -> Operands:
        return {name: x.requires_grad_(not decodes) for name, x in draw().items()}

    costs = [cost, Cost(3 * cost.operations, 2.5 * cost.bytes)][: 2 - decodes]
    ours, theirs = (partial(call, function) for function in functions)
    return Row(name, operands, ours, {"transformers": theirs}, costs, speedup, taxed=not decodes, tolerance=1e-3)


def _delta_rule(length: int, heads: int = 16, width: int = 128, per_key: bool = False) -> Row:
    def draw() -> Operands:
        gates = {"g": -torch.rand(1, length, heads, *[width] * per_key) / 4, "beta": torch.rand(1, length, heads)}
        state = {"initial_state": torch.randn(1, heads, width, width)} if length == 1 else {}
        return {name: torch.randn(1, length, heads, width) for name in "qkv"} | gates | state

    def call(function: Any, q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Tensor:
        return function(q, k, v, **others, use_qk_l2norm_in_kernel=True, output_final_state=True)[0]

    functions = scan.chunk_gated_delta_rule, _fallback("qwen3_5", "torch_chunk_gated_delta_rule")
    if length == 1:
        functions = scan.fused_recurrent_gated_delta_rule, _fallback("qwen3_5", "torch_recurrent_gated_delta_rule")
    elif per_key:
        functions = scan.chunk_kda, _fallback("kimi_linear", "chunk_kimi_delta_attention")
    cost = Cost(6 * length * heads * width**2, 4 * heads * width * (4 * length + 2 * width))
    name = f"{'Kimi delta attention' if per_key else 'Gated delta rule'}, {_steps(length)}"
    return replace(_row(name, draw, call, functions, cost, 2 if length == 1 else 4, length == 1), backward_speedup=6)


def _steps(length: int) -> str:
    return "one step" if length == 1 else f"{length} steps"


def _convolution(channels_last: bool, length: int = 2048, channels: int = 6144) -> Row:
    def draw() -> Operands:
        x = torch.randn(1, length, channels).mT if channels_last else torch.randn(1, channels, length)
        state = {"state": torch.randn(1, channels, 4)} if length == 1 else {}
        return {"x": x, "weight": torch.randn(channels, 4), "bias": torch.randn(channels)} | state

    def call(function: Any, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor | None = None) -> Tensor:
        return function(x, *([] if state is None else [state.clone()]), weight, bias, activation="silu")

    name = "causal_conv1d_update" if length == 1 else "causal_conv1d_fn"
    functions, cost = (
        (getattr(scan, name), _fallback("qwen3_5", name)),
        Cost(8 * length * channels, 8 * length * channels),
    )
    name = "Convolution, " + ("one step" if length == 1 else f"channels {'last' if channels_last else 'first'}")
    return _row(name, draw, call, functions, cost, 2 if length == 1 else 6, length == 1)


def _mamba2(length: int = 1024, heads: int = 24, width: int = 64, state: int = 128) -> Row:
    def draw() -> Operands:
        shapes = {"x": (1, length, heads, width), "dt": (1, length, heads), "D": (heads,), "dt_bias": (heads,)}
        shapes |= dict.fromkeys("BC", (1, length, 1, state))
        return {name: torch.randn(shape) for name, shape in shapes.items()} | {"A": -torch.rand(heads)}

    def call(function: Any, x: Tensor, **others: Tensor) -> Tensor:
        return function(x, **others, chunk_size=256, dt_softplus=True)

    functions = scan.mamba_chunk_scan_combined, _fallback("mamba2", "mamba2_chunk_scan")
    cost = Cost(4 * length * heads * width * state, 8 * length * heads * width)
    return replace(_row(f"Mamba-2, {length} steps", draw, call, functions, cost, 7), backward_speedup=5)


def _mamba(length: int = 256, channels: int = 1536, state: int = 16) -> Row:
    def draw() -> Operands:
        shapes = dict.fromkeys(("u", "delta", "z"), (1, channels, length)) | dict.fromkeys("BC", (1, state, length))
        shapes |= dict.fromkeys(("D", "delta_bias"), (channels,))
        return {name: torch.randn(shape) for name, shape in shapes.items()} | {"A": -torch.rand(channels, state)}

    def call(function: Any, u: Tensor, delta: Tensor, **others: Tensor) -> Tensor:
        return function(u, delta, **others, delta_softplus=True)

    functions = scan.selective_scan_fn, _fallback("mamba", "mamba_selective_scan")
    cost = Cost(6 * length * channels * state, 16 * length * channels)
    return replace(_row(f"Mamba, {length} steps", draw, call, functions, cost, 20), backward_speedup=80)


def _update(model: str, channels: tuple[int, ...], state: int) -> Row:
    """As in transformers, Mamba-2's numbers for each head are expanded."""

    def draw() -> Operands:
        shapes = dict.fromkeys(("x", "dt"), (1, *channels)) | dict.fromkeys(("D", "dt_bias"), channels)
        shapes |= dict.fromkeys("BC", (1, *[1] * (len(channels) - 1), state)) | {"A": (*channels, state)}
        drawn = {name: -torch.rand(shape) for name, shape in (shapes | {"state": (1, *channels, state)}).items()}
        if model == "mamba2":
            drawn |= {name: drawn[name][..., :1].expand(shapes[name]) for name in ("dt", "D", "dt_bias")}
            drawn["A"] = drawn["A"][:, :1, :1].expand(shapes["A"])
        return drawn

    def call(function: Any, state: Tensor, x: Tensor, **others: Tensor) -> Tensor:
        return function(state.clone(), x, **others, dt_softplus=True)

    functions, elements = (
        (scan.selective_state_update, _fallback(model, f"{model}_selective_state_update")),
        1536 * state,
    )
    name = f"{'Mamba' if model == 'mamba' else 'Mamba-2'}, one step"
    return _row(name, draw, call, functions, Cost(4 * elements, 8 * elements), 2, decodes=True)


def _model(name: str, kind: str, backward: bool = True, tokens: int = 512, **sizes: int) -> Row:
    @cache
    def model(patched: bool) -> Any:
        import transformers

        if patched:
            anystride.patch(ours := copy.deepcopy(model(False)))
            return ours
        config = transformers.AutoConfig.for_model(
            kind, hidden_size=768, num_hidden_layers=24, vocab_size=50280, **sizes
        )
        return transformers.AutoModel.from_config(config)

    def operands() -> Operands:
        weights = {name: x.detach().requires_grad_() for name, x in model(False).named_parameters() if "layers" in name}
        return weights | {"tokens": torch.randint(50280, (1, tokens))}

    def run(patched: bool, tokens: Tensor, **weights: Tensor) -> Tensor:
        return torch.func.functional_call(model(patched), weights, tokens, {"use_cache": False})[0]

    costs = [Cost(times * 2 * 90e6 * tokens, 0) for times in (1, 3)][: 1 + backward]
    return Row(
        name, operands, partial(run, True), {"stock": partial(run, False)}, costs, 2, taxed=False, tolerance=2e-2
    )


_DELTA_RULE = _delta_rule(2048)

FAMILY = Family(
    rows=[
        _DELTA_RULE,
        _convolution(True),
        _convolution(False),
        _mamba2(),
        _mamba(),
        _delta_rule(512, per_key=True),
        _delta_rule(1),
        _convolution(True, 1),
        _update("mamba2", (24, 64), 128),
        _update("mamba", (1536,), 16),
        _model("Mamba-2 of 130M, 512 tokens", "mamba2", num_heads=24, head_dim=64, n_groups=1),
        _model("Mamba of 130M, 512 tokens", "mamba", backward=False),  # Stock's takes minutes.
    ],
    tenfold=(_DELTA_RULE, partial(_delta_rule, 20480)),
    first_call="q = x[:, :, None]; result = anystride.scan.chunk_gated_delta_rule(q, q, q)[0]",
)
