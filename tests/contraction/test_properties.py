"""Seeded random equations over random layouts and types: NumPy's values, and the reference's gradients."""

import contextlib

import numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anystride
from anystride.testing.verify import assert_close
from tests.contraction.test_kernel import DTYPES, small_tiles
from tests.strategies import EXAMPLES, tensors

sizes = st.integers(1, 4) | st.integers(5, 20) | st.sampled_from([0, 1, 2, 8, 16, 33, 50, 130])


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    size_of, room = {}, 400_000
    for label in "abcdef"[: draw(st.integers(1, 6))]:
        size_of[label] = max(0, min(draw(sizes), room))
        room //= max(size_of[label], 1)
    dtype, terms, operands = draw(st.sampled_from(DTYPES)), [], []
    for _ in range(draw(st.sampled_from([1, 2, 2, 2, 2, 3, 4]))):
        term = draw(st.lists(st.sampled_from(list(size_of)), max_size=4, unique=True))
        own = {label: draw(st.sampled_from([size_of[label]] * 9 + [1])) for label in term}
        repeatable = [label for label in term if own[label] < 10]
        if repeatable and draw(st.integers(0, 5)) == 0:
            term.insert(draw(st.integers(0, len(term))), draw(st.sampled_from(repeatable)))
        stored = draw(st.sampled_from([dtype] * 3 + DTYPES))
        operand = draw(tensors(tuple(own[label] for label in term), stored))
        operands.append(operand.conj() if draw(st.booleans()) else operand)
        terms.append("".join(term))
    used = draw(st.permutations(sorted(set("".join(terms)))))
    return f"{','.join(terms)}->{''.join(used[: draw(st.integers(0, len(used)))])}", operands


@settings(max_examples=2 * EXAMPLES)
@given(calls(), st.sampled_from([1, 2, 3, 8]), st.sampled_from([None, 2000, 20_000]), st.data())
def test_random_equations(call, threads, budget, data):
    equation, operands = call
    torch.set_num_threads(threads)
    wanted = [x for x in operands if x.requires_grad]
    with small_tiles(budget) if budget else contextlib.nullcontext(), anystride.trace() as launches:
        found = anystride.einsum(equation, *operands)
        gradient = data.draw(tensors(tuple(found.shape), found.dtype)).detach()
        gradients = torch.autograd.grad(found, wanted, gradient) if wanted else ()
    assert {(launch.backend, launch.copied) for launch in launches} == {("cpu", 0)}

    def wide(x):
        return x.detach().to(torch.complex128 if x.is_complex() else torch.float64).resolve_conj()

    # Rounding follows the sum of the terms' sizes, which is the same contraction of absolute values.
    magnitudes = [wide(x).abs().requires_grad_() for x in operands]
    bound = anystride.einsum(equation, *magnitudes, backend="reference")
    bounds = torch.autograd.grad(bound, magnitudes, wide(gradient).abs())

    def compare(ours, exact, bound):
        exact = exact.to(ours.dtype) if ours.isinf().any() else exact  # float16 overflows
        epsilon = max(torch.finfo(x.dtype).eps for x in (ours, found))
        assert_close(
            ours,
            exact,
            max(2 * epsilon, 1e-14, 1e-6 * (epsilon > 1e-10)),
            equation,
            size=float(bound.sum() and bound.max()),
        )

    compare(found, torch.as_tensor(numpy.einsum(equation, *(wide(x).numpy() for x in operands))), bound.detach())
    exact = [wide(x).requires_grad_() for x in operands]
    expected = torch.autograd.grad(anystride.einsum(equation, *exact, backend="reference"), exact, wide(gradient))
    rest = [(x, b) for x, b, operand in zip(expected, bounds, operands, strict=True) if operand.requires_grad]
    for ours, (x, b) in zip(gradients, rest, strict=True):
        compare(ours, x, b)
