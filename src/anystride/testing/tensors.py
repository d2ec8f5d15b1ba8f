"""Dense, jagged and strided nested tensors, behind the few operations that the checker needs."""

from collections.abc import Callable
from typing import TypeVar

import numpy
import torch
from torch import Tensor

from anystride.core.arrays import Array
from anystride.core.layouts import dense_strides, may_overlap, memory_order
from anystride.core.nested import open_jagged
from anystride.testing.arrays import Form, as_array, as_tensor, form_of, is_plain_array, unreversed, with_form
from anystride.testing.layouts import ALL_RECIPES, CONTIGUOUS, Recipe, places_of, strided

_Operand = TypeVar("_Operand", Tensor, Array)
_VARIATION = 1 / 16
"""Enough for eight values of bfloat16."""


def _is_jagged(x: Tensor) -> bool:
    return x.layout == torch.jagged


def has_strides(x: Tensor) -> bool:
    """False for sparse, quantised and meta tensors, and for subclasses, whose memory may mean anything."""
    ordinary = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return (ordinary or _is_jagged(x)) and not x.is_quantized and not x.is_meta


def memory_of(x: Tensor) -> Tensor:
    """The dense view that holds the values of `x`."""
    return x.detach().values() if x.is_nested else x.detach()


def values_of(x: Tensor) -> Tensor:
    """A dense copy to compare. A nested tensor gives its components end to end, without any holes."""
    x = unreversed(x).detach()
    if x.is_nested:
        return torch.cat([part.flatten() for part in x.unbind()] or [x.values()])
    dense = x.dequantize() if x.is_quantized else x.to_dense()
    return dense.clone(memory_format=torch.contiguous_format)


def mapped(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A tensor of the same kind, with its dense parts changed."""
    x = x.detach()
    if _is_jagged(x):
        values, jagged = open_jagged(x)
        return jagged.wrap(change(values))
    return torch.nested.nested_tensor([change(part) for part in x.unbind()]) if x.is_nested else change(x)


def plain(x: Tensor) -> Tensor:
    """A contiguous copy with no offset. Zeros follow it, so that a kernel that overruns it harms nothing."""
    return mapped(x, lambda part: strided(part, dense_strides(tuple(part.shape)), lead=0, fill=0).detach())


def arranged(x: Tensor, recipe: Recipe) -> Tensor | None:
    """A copy in this layout, if it applies. Nothing comes before it, so only a recipe's own offset is tested."""
    if x.is_nested and recipe.bit:  # PyTorch's nested tensors drop the lazy bits of their values.
        return None
    if x.is_nested and not _is_jagged(x):
        return _permuted_components(x.detach(), recipe)
    if recipe.reverses or recipe.read_only:
        return _in_array_form(x, recipe)
    view = recipe.arrange(memory_of(x), lead=0)
    return None if view is None else mapped(x, lambda _: view.detach())


def _in_array_form(x: Tensor, recipe: Recipe) -> Tensor | None:
    axes = tuple([axis for axis in range(x.ndim)[recipe.reverses or slice(0)] if x.shape[axis] > 1])
    if recipe.reverses and not axes:
        return None
    view = recipe.arrange(torch.from_numpy(numpy.array(numpy.flip(x.numpy(), axes), order="C")), lead=0)
    return None if view is None else with_form(view, Form(axes, recipe.read_only))


def _permuted_components(x: Tensor, recipe: Recipe) -> Tensor | None:
    """Strided nested tensors take only the layouts that transposes make, since autograd can carry no others."""
    shape = tuple(range(2, x.dim() + 1))  # any distinct sizes
    strides = recipe.strides(shape)
    if strides is None or recipe.offset:
        return None
    order = memory_order(shape, tuple(strides))
    if tuple(strides) != dense_strides(shape, order):
        return None
    nested = mapped(x, lambda part: part.permute(order).contiguous())
    for axis in range(len(order)):
        if (other := order.index(axis)) != axis:
            nested = nested.transpose(axis + 1, other + 1)
            order[axis], order[other] = order[other], order[axis]
    return nested.detach()


def with_layout(x: _Operand, layout: str) -> _Operand:
    """A copy of a tensor or a NumPy array in one of the checker's layouts.

    A tensor's copy is a leaf, and requires a gradient if `x` does.
    Expanded and overlapping layouts keep only some of the values. Gaps hold NaN.

    >>> with_layout(torch.ones(2, 5), "padded rows").stride()
    (8, 1)
    """
    if not (has_strides(x) if isinstance(x, Tensor) else is_plain_array(x)):
        got = f"a {x.layout} {type(x).__name__} on {x.device}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise TypeError(f"x is {got}, but must be a dense or nested tensor that holds values, or a plain numeric array")
    if isinstance(x, Tensor):
        return _in_layout(x, layout, is_array=False).requires_grad_(x.requires_grad)
    return as_array(_in_layout(as_tensor(x), layout, is_array=True))


def _in_layout(x: Tensor, layout: str, is_array: bool) -> Tensor:
    recipes = {name: recipe for name, recipe in ALL_RECIPES.items() if recipe.suits(is_array)}
    if layout not in recipes:
        raise ValueError(f"layout is {layout!r}, but must be one of {', '.join(map(repr, recipes))}")
    view = arranged(x, recipes[layout])
    if view is None:
        raise ValueError(f"layout is {layout!r}, which does not apply to x, {describe(x)}; {CONTIGUOUS!r} always does")
    return view


def shares_elements(x: Tensor) -> bool:
    """Whether two elements may lie in one place, so that the tensor cannot hold any values, nor be written."""
    memory = memory_of(x)
    return may_overlap(tuple(memory.shape), memory.stride())


def pooled(gradient: Tensor, view: Tensor) -> Tensor:
    """The gradient of `view`, with the elements that share memory given their mean."""
    if view.is_nested or not shares_elements(view):
        return gradient
    _, group, members = places_of(view).cpu().unique(return_inverse=True, return_counts=True)
    values = widened(gradient).flatten()
    means: Tensor = values.new_zeros(len(members)).index_add_(0, group, values) / members
    return means[group].view(gradient.shape).to(gradient.dtype)


def keeps_axis_order(x: Tensor) -> bool:
    """Whether PyTorch would walk through `x`, and lay out a tensor like it, as it does a contiguous one."""
    return torch.empty_like(memory_of(x), device="meta").is_contiguous() and (not x.is_nested or x.is_contiguous())


def describe(x: Tensor) -> str:
    """The dtype, shape and layout."""
    if x.is_nested and not _is_jagged(x):
        return "nested, starting with " + "".join(describe(part) for part in x.detach().unbind()[:1])
    view, form = memory_of(x), form_of(x)
    strides = tuple([-stride if axis in form.reversed else stride for axis, stride in enumerate(view.stride())])
    words = [f"{str(x.dtype).removeprefix('torch.')} {tuple(view.shape)} with strides {strides}"]
    words += [f"offset {view.storage_offset()}"] * bool(view.storage_offset())
    words += ["negated"] * view.is_neg() + ["conjugated"] * view.is_conj() + ["read-only"] * form.read_only
    return "jagged, over " * x.is_nested + ", ".join(words)


def random_like(x: Tensor, seed: int) -> Tensor:
    """Contiguous normal values, which are the same on every device and leave PyTorch's generators alone."""
    generator = torch.Generator().manual_seed(seed)
    return mapped(x, lambda part: normal(part, generator).to(part.device, part.dtype))


def is_whole(x: Tensor) -> bool:
    """Whether all values are whole numbers. Those are taken to be exact: they may be a mask, as in `(1 - m) * -1e9`."""
    return not x.is_complex() and not (x.is_floating_point() and widened(values_of(x)).frac().nan_to_num().any())


def nudged(x: Tensor, seed: int) -> Tensor:
    """The values moved at random by about one rounding error, or a few for the dtypes that are summed in themselves."""
    if is_whole(x):
        return x
    generator, step = torch.Generator().manual_seed(seed), torch.finfo(x.dtype).eps * (8 if x.itemsize > 2 else 1)
    return mapped(x, lambda part: _scaled(part, 1 + step * normal(part, generator)))


def varied(x: Tensor, seed: int) -> Tensor:
    """The values moved at random by a few percent, so that all that follows rounds anew. A mask stays as it is."""
    if not (x.is_floating_point() or x.is_complex()) or _is_mask(x):
        return x
    generator = torch.Generator().manual_seed(seed)

    def vary(part: Tensor) -> Tensor:
        # Only downwards, so that a probability cannot pass 1.
        shrinkage = torch.rand(part.shape, dtype=torch.float64, device="cpu", generator=generator)
        return _scaled(part, 1 - _VARIATION * shrinkage)

    return mapped(x, vary)


def _is_mask(x: Tensor) -> bool:
    values = widened(values_of(x))
    zeros, ones = values == 0, values == 1
    return bool(zeros.any() and (zeros | ones).all())


def _scaled(x: Tensor, factors: Tensor) -> Tensor:
    moved = (widened(x) * factors).to(x.dtype)
    return torch.where(widened(moved).isfinite(), moved, x.cpu()).to(x.device)


def widened(x: Tensor) -> Tensor:
    """In double precision, on the CPU, since not every device has that dtype."""
    return x.cpu().to(torch.complex128 if x.is_complex() else torch.float64)


def normal(like: Tensor, generator: torch.Generator) -> Tensor:
    """Normal values of this shape, in double precision on the CPU."""
    dtype = torch.complex128 if like.is_complex() else torch.float64
    return torch.randn(like.shape, dtype=dtype, device="cpu", generator=generator)
