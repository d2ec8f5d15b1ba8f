"""Products whose tensors are all cut by one table, along one label, as those of a layer of experts are.

The kernel reads that table itself. So the plan is traced once for all offsets, and the host only checks them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from anystride.contraction.axes import Axis
from anystride.contraction.gpu.kernel import Tile, add_terms, pointers_to, summed, tile_at
from anystride.contraction.gpu.plan import Groups, Mode, plan_contraction, tiles_of
from anystride.core.axes import typical
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.segments import count_segments, read_segments
from anystride.core.symbolic import bucket, sym_max
from anystride.gpu.language import count, load, on_gpu, program, store
from anystride.gpu.launch import launch
from anystride.gpu.machine import machine_for, types_for
from anystride.gpu.segments import Segments, check_on_device, is_capturing, owner, segment, segments_of
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import Slot, View, view_of
from anystride.ragged.geometry import COMPONENT, Term, Terms
from anystride.ragged.gpu.tables import needed_type
from anystride.ragged.problem import TENSORS
from anystride.runtime import Program


class _Strides(NamedTuple):
    component: int
    cut: int
    groups: Groups


class _Lengths(NamedTuple):
    """What the plan may know of the table's values."""

    longest: int
    """A bound."""
    aligned: bool
    """Whether all starts and lengths are multiples of 16."""
    backend: str = "triton"


class _Mode(NamedTuple):
    types: Any
    product: Mode
    unit: int
    """Of a slot along the label that is cut, or 0 if that is summed."""
    aligned: bool


def takes(plan: Plan, terms: Terms) -> bool:
    """Whether the terms are of this kind, and their sizes agree. The general route has the words for any that don't."""
    packed = [x for x in terms.values() if x.table is not None]
    if "first" not in terms or not packed or any(x.is_flat or 0 in x.tensor.shape for x in terms.values()):
        return False

    def cut_of(x: Term) -> tuple[Any, ...]:
        table = plan.words[x.table.address], x.table.offset, x.table.dtype, x.table.shape, x.table.strides
        return x.labels[x.packed], x.tensor.shape[x.packed], *table

    components, cut = count_segments(packed[0].name, packed[0].table), packed[0].labels[packed[0].packed]
    sizes = _sizes(terms) | {COMPONENT: components}
    fit = all(
        size == sizes[label] and (label != cut or x.is_packed(label))
        for x in terms.values()
        for label, size in zip(x.labels, x.tensor.shape, strict=True)
    )
    apart = terms["result"].table is not None or COMPONENT in terms["result"].labels
    return fit and apart and components > 0 and all(cut_of(x) == cut_of(packed[0]) for x in packed[1:])


def product(plan: Plan, terms: Terms) -> None:
    leader = next(x for x in terms.values() if x.table is not None)
    program = _program(tuple([(key, x.labels, x.packed) for key, x in terms.items()]))
    tensors, size = tuple([x.tensor for x in terms.values()]), leader.tensor.shape[leader.packed]
    plan.then(_run, program, tensors, leader.name, leader.table, size, terms["result"].table is not None)


def _run(program: Program[_Lengths], tensors: Sequence[Any], name: str, table: Any, size: int, cut: bool) -> None:
    """`cut` says whether the result is."""
    if is_capturing(table):
        check_on_device(table, size)
        covered, known = 0, _Lengths(bucket(size), False)
    else:
        starts, lengths = read_segments(name, table, size)
        covered, known = lengths.sum(), _Lengths(bucket(int(lengths.max()) or 1), not ((starts | lengths) & 15).any())
    if cut and covered < size:
        tensors[-1].zero_()
    program((*tensors, table), known)


@functools.cache
def _program(roles: Sequence[tuple[str, tuple[int, ...], int]]) -> Program[_Lengths]:
    def planned(plan: Plan, buffers: Buffers, known: _Lengths) -> None:
        *tensors, table = filter(None, buffers)
        terms = {key: Term("", x, labels, axis) for (key, labels, axis), x in zip(roles, tensors, strict=True)}
        _plan(plan, terms, table, known)

    return Program(planned)


def _sizes(terms: Terms) -> dict[int, int]:
    return {label: n for x in terms.values() for label, n in zip(x.labels, x.tensor.shape, strict=True)}


def _plan(plan: Plan, terms: Terms, table: Buffer, known: _Lengths) -> None:
    machine, segments, sizes = machine_for(plan.device), segments_of(table), _sizes(terms)
    cut = next(x.labels[x.packed] for x in terms.values() if x.packed >= 0)
    labels = [n for n, size in sizes.items() if n != COMPONENT and (n == cut or size > 1)]
    tensors = {key: x.tensor for key, x in terms.items()}
    extents = [*sizes.values(), segments.size * 128 + sizes[cut], math.prod(sizes[n] for n in labels) // 256]
    types = types_for(machine, *needed_type({key: x.dtype for key, x in tensors.items()}), tensors.values(), extents)

    def stride(key: str, label: int) -> int:
        return terms[key].stride(label) if label in terms[key].labels else 0

    usual = sizes | {cut: sym_max(2, sizes[cut] // segments.size, known.longest // 4)}
    axes = [Axis(usual[n], tuple([stride(key, n) for key in ("first", "second", "result")])) for n in labels]
    schedule = plan_contraction(typical(axes, 0), types, False, machine, bucket(segments.size))
    groups = Groups(*([labels[n] for n in group] for group in schedule.groups))

    def grouped(of: Any, absent: int) -> Groups:
        return Groups(*(tuple(map(of, group)) or (absent,) for group in groups))

    def view(key: str) -> Slot:
        strides = stride(key, COMPONENT), stride(key, cut), grouped(functools.partial(stride, key), 0)
        return view_of(tensors[key], _Strides(*strides))

    views = [view(key) if key in terms else None for key in TENSORS]

    def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
        unit = next(n for n, group in zip((1, tiling.rows, tiling.columns, 0), groups, strict=True) if cut in group)
        extent = Groups(*map(math.prod, grouped((sizes | {cut: unit or known.longest}).get, 1)))
        summing = types.summing(extent.depth // (tiling.depth if schedule.route == "sum" else 1))
        mode = _Mode(summing, Mode(summing, tiling, schedule.route), unit, known.aligned)
        slots, per_slot = segments.size + (sizes[cut] // unit if unit else 0), tiles_of(extent, tiling)
        return slots * per_slot, (*views, grouped((sizes | {cut: None}).get, 1), segments, per_slot, mode)

    launch(plan, packed_gemm, schedule.tiling, bind)


@on_gpu
def packed_gemm(
    first_program: tl.tensor,
    first: View,
    second: View,
    addend: "View | None",
    result: View,
    sizes: Groups,
    segments: Segments,
    per_slot: tl.tensor,
    M: tl.constexpr,
) -> None:
    """result = addend + Σ first · second, in each component. The size that is None is the component's length."""
    C: tl.constexpr = M.product
    number = program(first_program, C.types)
    component, number = number // per_slot, number % per_slot
    if M.unit > 0:
        component, place = owner(segments, component, M.unit, C.types)
        number += place * per_slot
    start, length = segment(segments, component, C.types)
    if M.aligned:
        start, length = start // 16 * 16, length // 16 * 16
    own = Groups(
        _with(sizes.batch, length), _with(sizes.rows, length), _with(sizes.columns, length), _with(sizes.depth, length)
    )
    tiles = tl.cdiv(count(own.rows, C.types), C.tile.rows) * tl.cdiv(count(own.columns, C.types), C.tile.columns)
    if number >= tiles * count(own.batch, C.types):
        return
    tile = Tile(*tile_at(number, own, C))
    left = View(_origin(first, component, start), first.strides.groups, first.negated)
    right = View(_origin(second, component, start), second.strides.groups, second.negated)
    total = summed(add_terms(left, right, own, tile, 0 * number, count(own.depth, C.types), C)[0], C)
    inside = tile.rows_inside & tile.columns_inside
    if addend is not None:
        pointers = pointers_to(View(_origin(addend, component, start), addend.strides.groups), tile)
        total += load(addend, pointers, inside, C.types.accumulator)
    store(result, pointers_to(View(_origin(result, component, start), result.strides.groups), tile), inside, total)


@on_gpu
def _with(sizes: "tuple[Any, ...]", length: tl.tensor) -> tuple[tl.tensor, ...]:
    found: "tuple[tl.tensor, ...]" = ()
    for axis in tl.static_range(len(sizes)):
        found = found + (length if sizes[axis] is None else 0 * length + sizes[axis],)
    return found


@on_gpu
def _origin(view: View, component: tl.tensor, start: tl.tensor) -> tl.tensor:
    return view.pointer + component * view.strides.component + start * view.strides.cut
