"""Nested tensors of every kind, and the loop over components that is the oracle."""

import itertools
import math

import torch

import anystride
from anystride.testing.layouts import strided
from anystride.testing.verify import assert_close

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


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


def check_by_component(operator, formula, operands, backend="cpu", shared=()):
    """Values and gradients against a loop in float64. The operands at the positions `shared` go whole to every call."""
    leaves = [x.detach().requires_grad_() for x in operands]
    exact = [
        [x.detach().double().requires_grad_()]
        if n in shared
        else [y.double().requires_grad_() for y in components_of(x)]
        for n, x in enumerate(operands)
    ]
    expected = [formula(*(x[n % len(x)] for x in exact)) for n in range(max(map(len, exact)))]
    with anystride.trace() as launches:
        result = operator(*leaves, backend=backend)
        incoming = [torch.randn(x.shape).to(result.dtype) for x in expected]
        gradients = torch.autograd.grad(result, leaves, like(result, incoming))
    assert {x.backend for x in launches} == {backend} and (
        backend == "reference" or not any(x.copied for x in launches)
    )

    wanted = torch.autograd.grad(expected, [y for x in exact for y in x], [x.double() for x in incoming])
    found = [y for n, x in enumerate(gradients) for y in ([x] if n in shared else components_of(x))]
    size = max([1, *(x.abs().max().item() for x in (*expected, *wanted) if x.numel())])
    for a, b in zip([*components_of(result), *found], [*expected, *wanted], strict=True):
        assert_close(a, b, TOLERANCES[result.dtype], size=size)
    for x in (result, *gradients):
        if kind_of(x) == "jagged":  # Holes are zeros.
            assert x.detach().values().count_nonzero() == sum(y.count_nonzero() for y in components_of(x))
    return result
