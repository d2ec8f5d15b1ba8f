"""Seeded random shapes, strides and options."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anystride.core.operands import FLOATING
from tests.attention.cases import subject
from tests.attention.test_plan import small_budgets
from tests.strategies import EXAMPLES, tensors

lengths = st.integers(1, 20) | st.integers(40, 70) | st.integers(120, 300)
widths = st.integers(1, 40)
sides = st.none() | st.integers(0, 100)


@st.composite
def narrowed(draw, shape):
    """A shape that broadcasts to this one."""
    sizes = [draw(st.sampled_from([size, size, 1])) for size in shape]
    return tuple(sizes[draw(st.sampled_from([0, 0, *range(len(shape) + 1)])) :])


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    batch = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    queries, keys, width, value_width = draw(lengths), draw(lengths), draw(widths), draw(widths)
    dtype = draw(st.sampled_from(FLOATING))
    shapes = {
        "query": (*draw(narrowed(batch)), heads * group, queries, width),
        "key": (*draw(narrowed(batch)), heads, keys, width),
        "value": (*draw(narrowed(batch)), draw(st.sampled_from([heads, 1])), keys, value_width),
    }
    operands = {name: draw(tensors(shape, dtype)) for name, shape in shapes.items()}
    rows = (*torch.broadcast_shapes(*(shape[:-3] for shape in shapes.values())), heads * group, queries)
    for name, dtypes in (("attn_mask", [torch.bool, dtype, torch.float32]), ("bias", [dtype, torch.float32])):
        if draw(st.booleans()):
            operands[name] = draw(tensors(draw(narrowed((*rows, keys))), draw(st.sampled_from(dtypes))))
    options = {
        "enable_gqa": True,
        "is_causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(sides, sides)),
        "scale": draw(st.sampled_from([None, None, 0.3, -0.2, 0.0])),
        "softcap": draw(st.sampled_from([None, None, 2.0])),
        "dropout_p": draw(st.sampled_from([0.0, 0.0, 0.3])),
    }
    return operands, draw(tensors((*rows, value_width), dtype)).detach(), options


def verify(call, backend):
    operands, gradient, options = call
    # A term that is the same for all keys has a gradient of zero, as a sum of up to a million parts that cancel.
    # Expanded operands do much the same. With one key, what is left of the query's gradient is the result's rounding.
    cancels = any(name in ("attn_mask", "bias") and x.shape[-1:] in ((), (1,)) for name, x in operands.items())
    cancels |= operands["key"].shape[-2] == 1 or any(0 in x.stride() for x in (*operands.values(), gradient))
    subject(operands, backend, **options).verify(operands, gradient, slack=15 if cancels else 1, may_cancel=True)


@settings(max_examples=EXAMPLES)
@given(calls(), st.sampled_from([1, 2, 3, 8]))
def test_cpu(call, threads):
    torch.set_num_threads(threads)
    verify(call, "cpu")


@settings(max_examples=EXAMPLES)
@given(calls(), st.sampled_from([1, 2, 3, 8]), st.sampled_from([2_000, 30_000, 300_000]))
def test_cpu_as_if_the_problem_were_large(call, threads, budget):
    torch.set_num_threads(threads)
    with small_budgets(budget):
        verify(call, "cpu")


@settings(max_examples=EXAMPLES // 4)
@given(calls())
def test_reference(call):
    verify(call, "reference")
