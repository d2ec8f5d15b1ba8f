import torch
from hypothesis import given
from hypothesis import strategies as st

from anystride.core.layouts import Layout, broadcast, gradient_layout, may_overlap

shapes = st.lists(st.integers(0, 3), max_size=4).map(tuple)
axes = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=3)


@given(shapes, shapes)
def test_broadcast_is_pytorchs(a, b):
    try:
        expected = torch.broadcast_shapes(a, b)
    except RuntimeError:
        expected = None
    assert broadcast(a, b) == expected


@given(axes)
def test_overlap_and_density(axes):
    shape, strides = zip(*axes, strict=True)
    places = torch.arange(100).as_strided(shape, strides)
    distinct = len(places.unique()) == places.numel()
    assert distinct or may_overlap(shape, strides)
    layout = Layout(shape, strides, torch.float32)
    assert layout.extent == places.max() + 1
    found = torch.arange(100).as_strided(shape, gradient_layout(layout).strides)
    assert torch.equal(found, places) if distinct and layout.extent == places.numel() else found.is_contiguous()
