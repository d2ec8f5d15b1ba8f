"""The pair operators, against the faster of eager and compiled PyTorch."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention

import anystride
from benchmarks.rows import Cost, Family, Operands, Operator, Row

SINGLE, PAIR, HEADS, TOKENS = 384, 128, 16, 256


def _drawn(shapes: dict[str, tuple[int, ...]], mask: tuple[int, ...]) -> Operands:
    scales = {name: shape[1] ** -0.5 if len(shape) == 2 else 1 for name, shape in shapes.items()}
    operands = {name: (torch.randn(shape) * scales[name]).requires_grad_() for name, shape in shapes.items()}
    return operands | {"mask": torch.rand(mask) < 0.9}


def _peers(formulas: dict[str, Operator]) -> dict[str, Operator]:
    """Each formula as it is, and compiled."""
    compiled = cache(lambda formula: torch.compile(formula, dynamic=False))
    return formulas | {f"{how}, compiled": lambda f=f, **x: compiled(f)(**x) for how, f in formulas.items()}


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, fused: bool) -> Tensor:
    if fused:
        return scaled_dot_product_attention(q, k, v, bias)
    return (q * q.shape[-1] ** -0.5 @ k.mT + bias).softmax(-1) @ v


def _pair_bias(fused: bool, s: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, mask: Tensor, **x: Tensor) -> Tensor:
    bias = linear(layer_norm(z, (PAIR,), x["w_ln_z"], x["b_ln_z"]), x["w_proj_z"], x["b_proj_z"]).movedim(-1, 1)
    mixed = _attend(q, k, v, bias - 1e6 * (~mask[:, None, None]).to(bias.dtype), fused).transpose(1, 2).flatten(2)
    return linear(linear(s, x["w_proj_g"], x["b_proj_g"]).sigmoid() * mixed, x["w_proj_o"], x["b_proj_o"])


def pair_bias_row(tokens: int, width: int, speedup: float) -> Row:
    inner = HEADS * width
    shapes = {"s": (1, tokens, SINGLE), **dict.fromkeys("qkv", (1, HEADS, tokens, width))}
    shapes |= {"z": (1, tokens, tokens, PAIR), "w_ln_z": (PAIR,), "b_ln_z": (PAIR,)}
    for layer, shape in (("z", (HEADS, PAIR)), ("g", (inner, SINGLE)), ("o", (SINGLE, inner))):
        shapes |= {f"w_proj_{layer}": shape, f"b_proj_{layer}": shape[:1]}
    linears, product = 2 * tokens * (tokens * PAIR * HEADS + 2 * SINGLE * inner), 2 * tokens**2 * inner
    z = 4 * tokens**2 * PAIR
    return Row(
        f"Pair bias, {tokens} tokens, heads of {width}",
        partial(_drawn, shapes, (1, tokens)),
        lambda **x: anystride.attention_pair_bias(**x, num_heads=HEADS, return_z_proj=False)[0],
        _peers({"plain": partial(_pair_bias, False), "fused attention": partial(_pair_bias, True)}),
        [Cost(linears + 2 * product, z), Cost(3 * linears + 7 * product, 3 * z)],
        speedup,
    )


def _triangle_attention(fused: bool, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return _attend(q[0], k[0], v[0], (bias - 1e9 * (~mask).to(bias.dtype))[0], fused)[None]


def triangle_attention_row(tokens: int = TOKENS, heads: int = 4, width: int = 32) -> Row:
    shapes = {**dict.fromkeys("qkv", (1, tokens, heads, tokens, width)), "bias": (1, 1, heads, tokens, tokens)}
    product, tensor = 2 * tokens**3 * heads * width, 4 * tokens**2 * heads * width
    return Row(
        "Triangle attention",
        partial(_drawn, shapes, (1, tokens, 1, 1, tokens)),
        anystride.triangle_attention,
        _peers({"plain": partial(_triangle_attention, False), "fused attention": partial(_triangle_attention, True)}),
        [Cost(2 * product, 4 * tensor), Cost(7 * product, 12 * tensor)],
        6,
    )


def _update(x: Tensor, mask: Tensor, **w: Tensor) -> Tensor:
    h = layer_norm(x, (PAIR,), w["norm_in_weight"], w["norm_in_bias"])
    a, b = (linear(h, w["p_in_weight"]) * linear(h, w["g_in_weight"]).sigmoid() * mask[..., None]).chunk(2, -1)
    t = layer_norm(torch.einsum("bikd,bjkd->bijd", a, b), (PAIR,), w["norm_out_weight"], w["norm_out_bias"])
    return linear(t, w["p_out_weight"]) * linear(h, w["g_out_weight"]).sigmoid()


def update_row(tokens: int = TOKENS) -> Row:
    shapes = {"x": (1, tokens, tokens, PAIR)}
    for step, width in (("in", 2 * PAIR), ("out", PAIR)):
        shapes |= {f"norm_{step}_{part}": (PAIR,) for part in ("weight", "bias")}
        shapes |= {f"{side}_{step}_weight": (width, PAIR) for side in "pg"}
    operations, tensor = 2 * tokens**2 * PAIR * (6 * PAIR + tokens), 4 * tokens**2 * PAIR
    return Row(
        "Triangle multiplication",
        partial(_drawn, shapes, (1, tokens, tokens)),
        anystride.triangle_multiplicative_update,
        _peers({"plain": _update}),
        [Cost(operations, 2 * tensor), Cost(3 * operations, 5 * tensor)],
        4,
    )


_UPDATE = update_row()

FAMILY = Family(
    rows=[
        pair_bias_row(248, 32, 3),
        *(pair_bias_row(768, width, 6) for width in (32, 24, 48)),
        triangle_attention_row(),
        _UPDATE,
    ],
    tenfold=(_UPDATE, partial(update_row, 685)),
    first_call="w = x[0, :8, :8]; result = anystride.triangle_multiplicative_update(x.view(32, 32, 8), "
    "p_in_weight=w, g_in_weight=w, p_out_weight=w[:, :4], g_out_weight=w)",
)
