"""What the attention kernels take.

A launch divides the batch's axes in two groups. A program has one point of those that its output varies along, its
`own`, and sums over the `shared` ones in order. So no two programs write one element. For split-K in backward, one
more own axis numbers the splits, and each has a copy of the gradient.
"""

from typing import Any, NamedTuple

from anystride.core.layouts import Shape
from anystride.gpu.machine import Types
from anystride.gpu.segments import Segments
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import Slot, View


class Strides(NamedTuple):
    own: Shape
    shared: Shape
    query: int | None
    """None where the tensor doesn't vary."""
    key: int | None
    feature: int
    eights: int | None = None
    """1 if the width and all strides but the features' are multiples of 8. Triton itself notices only 16."""
    panel: tuple[int, int, int] | None = None
    """Of a packed bias: the strips in a panel, the elements of one, and the stride along the axis that they cut."""


class Order(NamedTuple):
    """The digits of a program's number, lowest first. The last is its point of the axes outside a strip."""

    blocks: int
    """Of a strip. Without panels, one strip holds the whole sweep."""
    points: int
    strips: int


class Sizes(NamedTuple):
    """Query i sees key j if low <= j - i <= high."""

    own: Shape
    shared: Shape
    queries: int
    keys: int
    width: int
    value_width: int
    low: int
    high: int
    threshold: int
    """Dropout's."""
    shift: int
    """As in `Space`."""
    splits: int | Any
    """None without split-K."""


class Sequences(NamedTuple):
    """The tables of packed ones."""

    queries: Segments
    keys: Segments
    own: Segments
    """Whichever of the two a program has a block of."""
    heads: int


class Views(NamedTuple):
    query: Slot = None
    key: Slot = None
    value: Slot = None
    mask: Slot = None
    bias: Slot = None
    seed: Slot = None
    row: Strides | Any = None
    """Numbers the rows of the scores, for dropout."""
    batch_index: Strides | Any = None
    head_index: Strides | Any = None
    query_index: Strides | Any = None
    point_split: Strides | Any = None
    walk_split: Strides | Any = None
    """These number a program's split: of the shared points, or of the queries or keys that it walks."""
    captured: Any = None
    """The table of `mods.table_of`. Each view's strides are its axes' sizes and strides in turn."""
    numbers: Any = None
    pages: Slot = None
    """Its strides are the table's two, the size of a page, and the key's and the value's from page to page."""
    sinks: Slot = None
    result: Slot = None
    statistics: Slot = None
    grad_result: Slot = None
    grad_statistics: Slot = None
    sink_delta: Slot = None
    delta: Slot = None
    """Of each row's weights' gradients: the dot product of the result and its gradient. For a quick loop, there
    follows the row's log-sum-exp in base 2, which is NaN unless the row is moderate."""
    grad_query: Slot = None
    grad_key: Slot = None
    grad_value: Slot = None
    grad_mask: Slot = None
    grad_bias: Slot = None
    part_result: Slot = None
    part_statistics: Slot = None


class Mode(NamedTuple):
    """The constants. A tile's rows are the program's own queries or keys, and its columns those that it walks."""

    types: Types
    tile: Tiling
    depth: int
    """Of a tile of queries or keys."""
    value_depth: int
    slices: int
    """If the features don't fit one tile: into how many it cuts them. A program writes one slice."""
    mask: str
    """As `Settings.mask_rule` gives it."""
    banded: bool
    padded: bool
    """Whether the mask hides keys alike from all queries, so that whole blocks can be skipped."""
    from_end: bool
    quick: bool
    """Whether there is a quick loop, as `scores.py` describes it."""
    score_mod: Any
    mask_mod: Any
    add_gradients: Any
    """These three are functions from `mods.py`, or None."""
    sloped: bool


class Numbers(NamedTuple):
    scale: Any
    penalty: Any
    gain: Any


class Span(NamedTuple):
    """The sequence that a program works on: one of the packed ones, or else all of the call."""

    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    first_row: Any
    rows_per_head: Any
    """A factor on the batch's part of a row's number."""
    number: Any
    shift: Any
    low: Any
    high: Any
    """Its own band."""
    strip: Any
    strip_start: Any


class Place(NamedTuple):
    own: Any
    shared: Any
    span: Span


class Block(NamedTuple):
    """Some queries or keys of a tensor, and the slice of their features that the program holds."""

    view: View
    pointers: Any
    inside: Any
    width: Any
    tile: Any
