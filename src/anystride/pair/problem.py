"""What every back end agrees on.

All that is not attention or a contraction is one fused step, a projection of each position's features:

    result = Linear(LayerNorm(source)) · sigmoid(Linear'(LayerNorm'(source'))) · mask

The gate and the mask may be absent. Pair bias takes this step once, and the triangle update twice.

Under `vmap`, the parameters may have leading axes of samples. All the other tensors then begin with those too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from anystride.core.axes import Axis, merged
from anystride.core.layouts import Layout, Shape, dense, dense_strides, memory_order
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer

_Part = TypeVar("_Part")

BRANCH = ("source", "norm_weight", "norm_bias", "weight", "bias")
PARAMETERS = BRANCH[1:]
SIDES = ("value", "gate")
PROJECTION = (*(f"{side}_{name}" for side in SIDES for name in BRANCH), "mask")
"""The operands of a projection. A gate with no source of its own reads the value's."""

BACKWARD = (*PROJECTION, "result", "grad_result", *(f"grad_{name}" for name in PROJECTION))
"""The tensors of its backward. Those of forward end with the result."""
SOURCES = ("value_source", "gate_source")
MOVING = (*SOURCES, "mask", "result", "grad_result", *(f"grad_{name}" for name in SOURCES), "grad_mask")
"""The tensors that are (positions..., features). A mask has one feature."""

PAIR_BIAS = ("z", "w_ln_z", "b_ln_z", "w_proj_z", "b_proj_z")
UPDATE = (
    "x",
    "mask",
    *(f"{layer}_{part}" for layer in ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out") for part in BRANCH[3:]),
)

_SKEW = 48  # elements between one channel's end and the next one's start, so that they fall in different cache sets


class Settings(NamedTuple):
    eps: float
    dtype: torch.dtype
    """The result's."""
    backend: str
    incoming: bool = False
    """The direction of a triangle update."""
    centred: bool = True
    """False for RMS norms, which subtract no mean."""
    precision: str = ""
    """How a GPU multiplies float32, if not as PyTorch's setting says: "ieee", "tf32", "tf32x3" or "bfloat16"."""


def update_steps(operands: Sequence[_Part], t: _Part) -> tuple[Sequence[_Part | None], Sequence[_Part | None]]:
    """Deal out the update's operands, or their gradients, to the projection before the product and the one after."""
    x, mask, *parameters = operands
    norm_in, p_in, g_in, norm_out, p_out, g_out = (parameters[n : n + 2] for n in range(0, len(parameters), 2))
    return (x, *norm_in, *p_in, None, *norm_in, *g_in, mask), (t, *norm_out, *p_out, x, *norm_in, *g_out, None)


def result_shape(layouts: Mapping[str, Layout]) -> Shape:
    return layouts["grad_result" if "grad_result" in layouts else "result"].shape


def source_features(layouts: Mapping[str, Layout]) -> dict[str, int]:
    """Of each side that is present."""
    return {side: layouts[f"{side}_weight"].shape[-1] for side in SIDES if f"{side}_weight" in layouts}


def sample_shape(layouts: Mapping[str, Layout]) -> Shape:
    return layouts["value_weight"].shape[:-2]


def of_sample(tensors: Mapping[str, Buffer], index: Sequence[int]) -> dict[str, Buffer]:
    """Its entries may be coordinates of a grid."""
    rank = len(index)
    offsets = {
        name: sum(n * stride for n, stride in zip(index, x.strides, strict=False)) for name, x in tensors.items()
    }
    return {
        name: x.strided(x.strides[rank:], offsets[name], x.shape[rank:]) if rank else x for name, x in tensors.items()
    }


def position_axes(layouts: Mapping[str, Layout]) -> list[Axis]:
    """The iteration space, with a stride for each of the MOVING tensors."""
    return merged(
        Axis(size, tuple([layouts[name].strides[n] if name in layouts else 0 for name in MOVING]))
        for n, size in enumerate(layouts["value_source"].shape[:-1])
    )


def check_projection(layouts: Mapping[str, Layout], result: Shape) -> None:
    """The operators can be called directly, and no shape of theirs may lead a kernel outside a tensor."""
    expected, samples = {"mask": result[:-1], "result": result}, result[:-1][: len(sample_shape(layouts))]
    for side in SIDES:
        width = layouts.get(f"{side}_source", layouts["value_source"]).shape[-1]
        parameters = (width,), (width,), (result[-1], width), result[-1:]
        shapes = (*result[:-1], width), *[(*samples, *shape) for shape in parameters]
        expected |= {f"{side}_{name}": shape for name, shape in zip(BRANCH, shapes, strict=True)}
    for name, layout in layouts.items():
        if layout.shape != expected[name.removeprefix("grad_")]:
            raise ValueError(f"{name} has shape {layout.shape}, but {expected[name.removeprefix('grad_')]} is expected")


def triangle_labels(rank: int, incoming: bool) -> tuple[Shape, Shape, Shape]:
    """Of a, b and t, which are (..., N, N, D)."""
    *batch, i, j, channel, k = range(rank + 1)
    a, b = ((k, i), (k, j)) if incoming else ((i, k), (j, k))
    return (*batch, *a, channel), (*batch, *b, channel), (*batch, i, j, channel)


def product_type(dtype: torch.dtype, backend: str) -> torch.dtype:
    """Of what passes from one product to the next. A GPU's matrix unit would round it to a half type anyway."""
    return dtype if backend == "triton" else compute_type(dtype)


def pair_bias_layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    """The projection, (..., H, U, V). Its last two axes lie in the order of z's."""
    z, weight = operands[0], operands[PAIR_BIAS.index("w_proj_z")]
    assert z is not None and weight is not None
    shape = (*z.shape[:-3], weight.shape[-2], *z.shape[-3:-1])
    pair = dense_strides(shape[-2:], memory_order(z.shape[-3:-1], z.strides[-3:-1]))
    return (Layout(shape, (*dense_strides(shape)[:-2], *pair), settings.dtype),)


def projection_layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    source, weight = operands[0], operands[PROJECTION.index("value_weight")]
    assert source is not None and weight is not None
    shape = (*source.shape[:-1], weight.shape[-2])
    return (dense(shape, settings.dtype),)


def update_layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    """The result; a and b side by side; and t."""
    x, weight = operands[0], operands[UPDATE.index("p_in_weight")]
    assert x is not None and weight is not None
    dtype = product_type(settings.dtype, settings.backend)
    hidden = (_by_channel(x, width, dtype) for width in (weight.shape[-2], weight.shape[-2] // 2))
    return dense(x.shape, settings.dtype), *hidden


def _by_channel(x: Layout, width: int, dtype: torch.dtype) -> Layout:
    """(..., N, N, width), stored as a matrix for each channel, whose two axes lie in the order of x's."""
    *batch, tokens, _, _ = x.shape
    pair = dense_strides((tokens, tokens), memory_order(x.shape[-3:-1], x.strides[-3:-1]))
    *outer, channel, _ = dense_strides((*batch, width, tokens * tokens + _SKEW))
    return Layout((*x.shape[:-1], width), (*outer, *pair, channel), dtype)
