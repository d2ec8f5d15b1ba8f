"""Nested tensors of every kind, and the loop over components that is the oracle."""

import itertools
import math

import torch

import anystride
from anystride.testing.layouts import strided
from tests.testing.subjects import assert_matches


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def offsets_of(lengths, first=0, dtype=torch.int64):
    return torch.tensor(list(itertools.accumulate(lengths, initial=first)), dtype=dtype)


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def jagged(components, axis=0, holes=False):
    """Differentiably, with NaN in any holes. `axis` is the components' ragged one."""
    parts, lengths = [x.transpose(0, axis) for x in components], [x.shape[axis] for x in components]
    gap = parts[0].new_full((int(holes), *parts[0].shape[1:]), math.nan)
    values = torch.cat([y for part in parts for y in (gap, part)] + [gap])
    offsets = offsets_of([n + holes for n in lengths], int(holes))
    nested = torch.nested.nested_tensor_from_jagged(values, offsets, torch.tensor(lengths) if holes else None)
    return nested.transpose(1, axis + 1) if axis else nested


def strided_nested(components, transposed=False):
    if transposed:
        return torch.nested.as_nested_tensor([x.mT for x in components]).transpose(-1, -2)
    return torch.nested.as_nested_tensor(list(components))


def kind_of(x):
    return "dense" if not x.is_nested else "jagged" if x.layout == torch.jagged else "strided"


def components_of(x):
    return [y.clone() for y in x.detach().unbind()]


def like(result, parts):
    """A gradient for a result, from its components, in another layout than the result's own."""
    if kind_of(result) == "dense":
        return torch.stack(parts).mT.contiguous().mT
    if kind_of(result) == "strided":
        return strided_nested(parts, transposed=parts[0].ndim > 1)
    values = result.detach().values()
    values = strided(torch.full_like(values, math.nan), [2 * x for x in values.stride()])
    gradient = torch.nested.nested_tensor_from_jagged(values, result.offsets(), result.lengths(), result._ragged_idx)
    for place, part in zip(gradient.unbind(), parts, strict=True):
        place.copy_(part)
    return gradient


def joined(parts):
    return torch.cat([x.flatten() for x in parts])


def split_like(flat, parts):
    return [y.view(x.shape) for x, y in zip(parts, flat.split([x.numel() for x in parts]), strict=True)]


def check_by_component(operator, formula, operands, backend="cpu", shared=()):
    """Values and gradients against a loop in float64. The operands at the positions `shared` go whole to every call."""
    leaves = [x.detach().requires_grad_() for x in operands]

    def parts_of(tensors):
        return [[x.detach()] if n in shared else components_of(x) for n, x in enumerate(tensors)]

    def loop(parts):
        return [formula(*(x[n % len(x)] for x in parts)) for n in range(max(map(len, parts)))]

    def oracle(**flat):
        return joined(loop([split_like(x, some) for x, some in zip(flat.values(), parts, strict=True)]))

    parts = parts_of(operands)
    shapes = [x.shape for x in loop([[x.double() for x in some] for some in parts])]
    with anystride.trace() as launches:
        result = operator(*leaves, backend=backend)
        grad_output = [torch.randn(shape).to(result.dtype) for shape in shapes]
        gradients = torch.autograd.grad(result, leaves, like(result, grad_output))
    assert {x.backend for x in launches} == {backend} and (
        backend == "reference" or not any(x.copied for x in launches)
    )

    assert [x.shape for x in components_of(result)] == shapes
    found, flat = {"result": joined(components_of(result))}, {}
    for n, (some, theirs) in enumerate(zip(parts, parts_of(gradients), strict=True)):
        assert [x.shape for x in theirs] == [x.shape for x in some]
        flat[f"x{n}"], found[f"gradient of x{n}"] = joined(some).requires_grad_(), joined(theirs)
    assert_matches(found, oracle, flat, joined(grad_output))
    for x in (result, *gradients):
        if kind_of(x) == "jagged":  # Holes are zeros.
            assert x.detach().values().count_nonzero() == sum(y.count_nonzero() for y in components_of(x))
    return result
