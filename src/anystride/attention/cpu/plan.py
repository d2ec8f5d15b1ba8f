"""How a problem is divided among programs and threads. All here is pure: no tensor is touched and no kernel built.

Results repeat bit for bit because each has one owner. Along an axis over which some gradient is summed, programs are
the steps of one task, taken in order. If that leaves too few tasks, one such axis is dealt out to a few splits,
each with its own copy of the sums. If those copies would be too large, the gradients get separate sweeps.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from anystride.attention.cpu.tiling import KEY_MULTIPLE, MEMBERS, SCRATCH_BYTES, Tiling, largest_tiling, multiple_along
from anystride.attention.problem import FORWARD_RESULTS, GRADIENTS
from anystride.attention.space import (
    ALONG_KEYS,
    ALONG_QUERIES,
    BIASES,
    GRAD_CAPTURED,
    KEYS,
    QUERIES,
    Space,
    Strides,
    with_heads_as_queries,
)
from anystride.core.axes import Axis, typical
from anystride.core.division import ceil_div, occupancy, piece_size, pieces_to_fill, threads_for
from anystride.core.layouts import Shape
from anystride.core.symbolic import bucket, sym_min
from anystride.jit.kernel import slice_work
from anystride.jit.scratch import LIMIT_PER_THREAD
from anystride.jit.views import CACHE_LINE

PARTIAL_BYTES = LIMIT_PER_THREAD - SCRATCH_BYTES
_SPLIT_WORK = 3_000_000  # multiply-adds that repay waking a thread and combining its partial results
_MOST_MEMBERS, _PAGE = 16, 4096
_SHORT = 128  # queries, up to which grouped heads gain by packing their keys together
_STREAMED = 4  # elements moved for each score, from which memory bounds the speed
_LONGEST_CHAIN = 1024  # additions to one number in memory that float32 can take
PACKING_ROWS = 8  # packing a key costs about as much as using it for this many queries

_QUERY, _KEY, _VALUE, _MASK, _BIAS = GRADIENTS
_GRADIENTS = (*GRADIENTS, GRAD_CAPTURED)
_DIVISIONS: list[list[tuple[str, ...]]] = [
    [_GRADIENTS],
    [(_QUERY, _KEY, _VALUE), (_MASK, _BIAS, GRAD_CAPTURED)],
    [(_QUERY, _MASK, _BIAS, GRAD_CAPTURED), (_KEY, _VALUE)],
    [(_QUERY,), (_KEY, _VALUE), (_MASK,), (_BIAS,), (GRAD_CAPTURED,)],
    [(name,) for name in _GRADIENTS],
]
"""Ways to divide the gradients among sweeps. The last always fits."""


@dataclass(frozen=True)
class Machine:
    dtype: torch.dtype
    """The type computed in."""
    threads: int
    program_work: int
    """The most multiply-adds in one program, so that an interrupt is answered soon."""


@dataclass(frozen=True)
class Output:
    """How a sweep writes one of its outputs."""

    adds: bool = False
    """Whether it is summed in memory, starting from zeros."""
    copies: int = 0
    """How many partial results stand in for it. 0 if it is written directly."""
    long: bool = False
    """Whether so much is added to each of its elements that the partial results must be float64."""


@dataclass(frozen=True)
class Box:
    """The part of the space that one launch covers."""

    origin: Shape
    sizes: Shape


@dataclass(frozen=True)
class Sweep:
    """One pass of a kernel over the whole space. Axes are counted from the end."""

    space: Space
    tiling: Tiling
    threads: int
    outputs: Mapping[str, Output]
    serial: tuple[int, ...] = ()
    split_axis: int | None = None
    num_splits: int = 1
    """Program n along `split_axis` belongs to split n % num_splits."""
    order: tuple[int | None, ...] = ()
    """Which of the call's axes each of the space's is."""

    @property
    def block(self) -> Shape:
        """The size of a program along each axis."""
        return (*[1] * (len(self.space.sizes) - 3), self.tiling.group, self.tiling.query_span, self.tiling.key_span)

    @property
    def programs(self) -> Shape:
        return tuple(map(ceil_div, self.space.sizes, self.block))

    @property
    def owned(self) -> list[int]:
        """The axes along which programs belong to different tasks."""
        return [axis for axis in range(-len(self.space.sizes), 0) if axis not in self.serial]

    @property
    def tasks(self) -> int:
        programs = self.programs
        return math.prod(programs[axis] for axis in self.owned) * self.num_splits

    @property
    def program_work(self) -> int:
        return _work(self.space, self.block)

    def partial_shape(self, name: str, sizes: Shape) -> Shape:
        """The shape, axis by axis of the space and then features, of an output's part in a box of these sizes."""
        strides = self.space.operands[name]
        return (*(size if stride else 1 for size, stride in zip(sizes, strides.along, strict=True)), strides.width)

    def partial_elements(self, sizes: Shape) -> int:
        return sum(out.copies * math.prod(self.partial_shape(name, sizes)) for name, out in self.outputs.items())

    def partial_type(self, dtype: torch.dtype) -> torch.dtype:
        """From the type computed in."""
        return torch.float64 if any(output.long for output in self.outputs.values()) else dtype

    def smallest_box(self) -> Shape:
        """The sizes of what one task, or one set of splits, covers."""
        block = self.block
        return tuple(self.space.sizes[axis] if axis in self.serial else block[axis] for axis in range(-len(block), 0))

    def boxes(self, dtype: torch.dtype) -> Iterator[Box]:
        """The space in as few boxes as keep their partial results within the budget."""
        whole, sizes = self.space.sizes, list(self.smallest_box())
        budget = PARTIAL_BYTES * self.threads // self.partial_type(dtype).itemsize
        if self.partial_elements(whole) <= budget:
            yield Box((0,) * len(whole), whole)
            return
        for axis in reversed(self.owned):
            times = max(1, budget // self.partial_elements(tuple(sizes)))
            if sizes[axis] * times < whole[axis]:
                whole_rounds = times // self.threads * self.threads  # so that no thread is left waiting
                sizes[axis] *= whole_rounds or times
                break
            sizes[axis] = whole[axis]
        for numbers in itertools.product(*map(range, map(ceil_div, whole, sizes))):
            origin = tuple([number * size for number, size in zip(numbers, sizes, strict=True)])
            yield Box(
                origin, tuple([sym_min(size, n - start) for size, n, start in zip(sizes, whole, origin, strict=True)])
            )


def plan_sweeps(space: Space, dtypes: Mapping[str, torch.dtype], dtype: torch.dtype, threads: int) -> list[Sweep]:
    """The choices are made for a typical space, and then fitted to this one."""
    space = with_heads_as_queries(space)  # which then share their packing too
    work = _work(space, space.sizes)
    machine, model = Machine(dtype, int(threads_for(work, threads)), slice_work(dtype)), _typical(space, work)
    sweeps = (
        plan_backward(model, dtypes, machine) if "grad_result" in dtypes else [plan_forward(model, dtypes, machine)]
    )
    return [_fitted(sweep, space) for sweep in sweeps]


def _typical(space: Space, work: int) -> Space:
    operands = space.operands.values()
    axes = [Axis(size, tuple([x.along[n] for x in operands])) for n, size in enumerate(space.sizes)]
    for own, x in enumerate(operands):
        axes.append(Axis(x.width, tuple([x.feature if n == own else 0 for n in range(len(operands))])))
    axes = typical(axes, work)
    axes, features = axes[: len(space.sizes)], axes[len(space.sizes) :]
    strides = [Strides(tuple([axis.strides[n] for axis in axes]), x.size, x.strides[n]) for n, x in enumerate(features)]
    sizes = tuple([axis.size for axis in axes])
    low, high = -sizes[QUERIES], sizes[KEYS]
    if space.banded:
        low, high = 0, bucket(sym_min(space.high - space.low, space.sizes[KEYS]))
    return Space(sizes, dict(zip(space.operands, strides, strict=True)), low, high, space.masked, few=space.few)


def _fitted(sweep: Sweep, space: Space) -> Sweep:
    """With as many programs and blocks as the typical space has, or fewer, of even sizes that are no larger."""
    space, tiling, programs = space.reordered(sweep.order), sweep.tiling, sweep.programs

    def span(axis: int, multiple: int) -> int:
        return sym_min(piece_size(space.sizes[axis], programs[axis], multiple), sweep.block[axis])

    group, queries, keys = span(MEMBERS, 1), *[span(axis, multiple_along(space, axis)) for axis in (QUERIES, KEYS)]
    block = sym_min(piece_size(keys, ceil_div(keys, tiling.key_block), multiple_along(space, KEYS)), tiling.key_block)
    widths = space.operands["query"].width, space.operands["value"].width
    fitted = Tiling(group, queries, keys, sym_min(tiling.tile_rows, queries), block, *widths)
    return replace(sweep, space=space, tiling=fitted)


def plan_forward(space: Space, dtypes: Mapping[str, torch.dtype], machine: Machine) -> Sweep:
    """Each task owns a span of queries. Only if those are too few are the keys dealt out as well."""
    sweep = _first_sweep(space, dtypes, machine, _MOST_MEMBERS)
    sweep = _cut_for_interrupts(sweep, QUERIES, machine)
    sweep = _cut_for_threads(replace(sweep, outputs=dict.fromkeys(FORWARD_RESULTS, Output())), QUERIES)
    num_splits = min(pieces_to_fill(sweep.tasks, sweep.threads), sweep.program_work // _SPLIT_WORK)
    if num_splits <= 1:
        return sweep
    split = _with_span(sweep, KEYS, piece_size(sweep.space.sizes[KEYS], num_splits, KEY_MULTIPLE))
    num_splits = split.programs[KEYS]
    outputs = dict.fromkeys(FORWARD_RESULTS, Output(copies=num_splits))
    split = replace(split, serial=(KEYS,), split_axis=KEYS, num_splits=num_splits, outputs=outputs)
    return split if _partials_fit(split, machine) else sweep


def plan_backward(space: Space, dtypes: Mapping[str, torch.dtype], machine: Machine) -> Sequence[Sweep]:
    """All gradients in one sweep where that fills the threads, since each further sweep computes the scores again."""
    wanted = [name for name in _GRADIENTS if name in space.operands and space.operands[name].width]
    plans = []
    for division in _DIVISIONS:
        sets = [
            chosen for names in division if (chosen := {x: dtypes.get(x, machine.dtype) for x in names if x in wanted})
        ]
        sets = sets or [{}]  # for the sinks' gradient
        members = _MOST_MEMBERS // 2  # each has twice the scratch here, and short spans are costly
        while members:  # Fewer members make more tasks, and smaller partial results.
            first = _first_sweep(space, dtypes, machine, members)
            sweeps = [_gradient_sweep(first, gradients, machine) for gradients in sets]
            if all(len(sweep.outputs) == 1 or _partials_fit(sweep, machine) for sweep in sweeps):
                if len(sweeps) <= 1 and all(occupancy(sweep.tasks, sweep.threads) > 0.7 for sweep in sweeps):
                    return sweeps
                plans.append(sweeps)
            members = first.tiling.group // 2
    return min(plans, key=lambda sweeps: sum(map(_duration, sweeps)))


def _first_sweep(space: Space, dtypes: Mapping[str, torch.dtype], machine: Machine, members: int) -> Sweep:
    order, most = _members(space, dtypes, 1 if space.masked else members)  # Each member has tiles of its own to skip.
    space = space.reordered(order)
    group = piece_size(space.sizes[MEMBERS], ceil_div(space.sizes[MEMBERS], most))
    return Sweep(space, largest_tiling(space, group, machine.dtype), machine.threads, {}, order=order)


def _members(space: Space, dtypes: Mapping[str, torch.dtype], limit: int) -> tuple[tuple[int | None, ...], int]:
    """An order of the axes, and how many members a program may take: chosen for the sake of the operand moved most."""
    batch = [axis for axis in range(len(space.sizes) - 2) if space.sizes[axis] > 1]
    members, group, heaviest = None, 1, 0.0
    for name in (*ALONG_QUERIES, *ALONG_KEYS, *BIASES):
        if name in dtypes and (strides := space.operands[name]):
            # The elements of this operand that are moved for each score.
            traffic = strides.width / math.prod(space.sizes[a] for a in (QUERIES, KEYS) if not strides.along[a])
            for axis in batch if traffic > heaviest else ():
                neighbours = _neighbours(strides, axis, dtypes[name], streamed=traffic >= _STREAMED)
                if name == "key" and not strides.along[axis] and space.sizes[QUERIES] <= _SHORT:
                    neighbours = space.sizes[axis]
                if neighbours > 1:
                    members, group, heaviest = axis, min(neighbours, limit), traffic
    return (*(axis for axis in batch if axis != members), members, QUERIES, KEYS), group


def _neighbours(strides: Strides, axis: int, dtype: torch.dtype, streamed: bool) -> int:
    """How many entries of a batch axis are better loaded together.

    Where it is the operand's innermost, as the heads are in T5's bias, one cache line serves several entries, and
    taken one by one each would fetch it again. Where the operand is `streamed`, as keys are past a single query,
    it pays to read whole pages too.
    """
    stride, within = strides.along[axis], [x for x in (*strides.along[QUERIES:], strides.feature) if x]
    if not stride or not within:
        return 1
    if streamed and stride < max(within):
        return _PAGE // dtype.itemsize // stride
    return CACHE_LINE // dtype.itemsize // stride if stride < min(within) else 1


def _gradient_sweep(first: Sweep, dtypes: Mapping[str, torch.dtype], machine: Machine) -> Sweep:
    """The best single sweep for these gradients. Its partial results may not fit."""
    first = _cut_for_interrupts(first, KEYS, machine)
    axes = range(-len(first.space.sizes), 0)
    sweep = replace(first, serial=tuple(a for a in axes if any(_is_summed(first, name, a) for name in dtypes)))
    for axis in (QUERIES, KEYS):
        if axis not in sweep.serial:
            sweep = _cut_for_threads(sweep, axis)

    candidates = [sweep]
    num_splits = min(pieces_to_fill(sweep.tasks, sweep.threads), _work(sweep.space, sweep.space.sizes) // _SPLIT_WORK)
    for axis in sweep.serial if num_splits > 1 else ():
        if GRAD_CAPTURED in dtypes and _is_summed(sweep, GRAD_CAPTURED, axis) and not _captured_fit(sweep):
            continue
        cut = _cut_for_threads(sweep, axis, num_splits) if axis in (QUERIES, KEYS) else sweep
        candidates.append(replace(cut, split_axis=axis, num_splits=min(num_splits, cut.programs[axis])))
    candidates = [_with_gradients(candidate, dtypes, machine) for candidate in candidates]
    fitting = [candidate for candidate in candidates if _partials_fit(candidate, machine)] or candidates[:1]
    return min(fitting, key=lambda x: (round(_duration(x), 1), x.partial_elements(x.space.sizes)))


def _captured_fit(sweep: Sweep) -> bool:
    """Whether each split can have its own copy of the captured tensors' gradients."""
    return sweep.space.operands[GRAD_CAPTURED].width * torch.float64.itemsize <= PARTIAL_BYTES


def _is_summed(sweep: Sweep, name: str, axis: int) -> bool:
    return sweep.space.sizes[axis] > 1 and not sweep.space.operands[name].along[axis]


def _with_gradients(sweep: Sweep, dtypes: Mapping[str, torch.dtype], machine: Machine) -> Sweep:
    """Decide how each gradient is written, and shorten the spans that tasks own until partial results fit."""
    outputs, programs = {}, sweep.programs
    for name, dtype in dtypes.items():
        summed = [axis for axis in sweep.serial if _is_summed(sweep, name, axis)]
        in_scratch = (KEYS,) if name in ALONG_QUERIES else (QUERIES, MEMBERS) if name in ALONG_KEYS else ()
        adds = any(axis not in in_scratch or programs[axis] > 1 for axis in summed)
        additions = math.prod(programs[axis] if axis in in_scratch else sweep.space.sizes[axis] for axis in summed)
        long = additions > _LONGEST_CHAIN and machine.dtype != torch.float64
        # A narrower type would round at every addition.
        copies = sweep.num_splits if sweep.split_axis in summed else int(long or (adds and dtype != machine.dtype))
        outputs[name] = Output() if name == GRAD_CAPTURED else Output(adds, copies, long)  # It has its own sums.
    sweep = replace(sweep, outputs=outputs)
    while not _partials_fit(sweep, machine):
        spans = [(sweep.block[axis], axis) for axis in (QUERIES, KEYS) if axis not in sweep.serial]
        span, axis = max(spans, default=(0, 0))
        if span <= KEY_MULTIPLE:
            break
        sweep = _with_span(sweep, axis, span // 2)
    return sweep


def _cut_for_interrupts(sweep: Sweep, axis: int, machine: Machine) -> Sweep:
    while sweep.program_work > machine.program_work and sweep.block[axis] > 1:
        sweep = _with_span(sweep, axis, ceil_div(sweep.block[axis], 2))
    return sweep


def _cut_for_threads(sweep: Sweep, axis: int, num_splits: int = 0) -> Sweep:
    """Shorten the span along `axis`, to give the threads, or so many splits, even shares."""
    size, programs = sweep.space.sizes[axis], sweep.programs[axis]
    others, takers = (1, num_splits) if num_splits else (sweep.tasks // programs, sweep.threads)
    if takers == 1:
        return sweep
    # Threads finish together if each has many pieces. That is worth short spans only if pieces differ in work.
    many = min(ceil_div(16 * takers, others), size // 512)
    enough = ceil_div(4 * takers, others) if sweep.space.banded or sweep.space.masked else 1
    pieces = max(programs, many, enough)
    pieces = pieces_to_fill(others, takers, least=pieces)
    multiple = multiple_along(sweep.space, axis)
    span = piece_size(size, max(1, min(pieces, size // (2 * PACKING_ROWS))), multiple)
    return _with_span(sweep, axis, min(span, sweep.block[axis]))


def _with_span(sweep: Sweep, axis: int, span: int) -> Sweep:
    tiling = sweep.tiling
    if axis == QUERIES:
        return replace(sweep, tiling=replace(tiling, query_span=span, tile_rows=min(tiling.tile_rows, span)))
    return replace(sweep, tiling=replace(tiling, key_span=span, key_block=min(tiling.key_block, span)))


def _work(space: Space, sizes: Shape) -> int:
    """About how many multiply-adds a box of these sizes takes."""
    *batch, queries, keys = sizes
    keys = sym_min(keys, queries + space.high - space.low)
    widths = space.operands["query"].width, space.operands["value"].width
    per_score = work_per_score(*widths, "grad_result" in space.operands)
    return math.prod(batch) * (queries + PACKING_ROWS) * (keys + PACKING_ROWS) * per_score


def work_per_score(width: int, value_width: int, backward: bool) -> int:
    """In multiply-adds. A softmax counts as 16 of them."""
    return (width + value_width + 16) * (3 if backward else 1)


def _duration(sweep: Sweep) -> float:
    """In matrix products: two give the scores and their gradient, and one more each the query, key and value."""
    products = 2 + sum(name not in (*BIASES, GRAD_CAPTURED) for name in sweep.outputs)
    dealt = occupancy(sweep.programs[sweep.split_axis], sweep.num_splits) if sweep.split_axis is not None else 1
    return products / occupancy(sweep.tasks, sweep.threads) / dealt


def _partials_fit(sweep: Sweep, machine: Machine) -> bool:
    itemsize = sweep.partial_type(machine.dtype).itemsize
    return sweep.partial_elements(sweep.smallest_box()) * itemsize <= PARTIAL_BYTES * sweep.num_splits
