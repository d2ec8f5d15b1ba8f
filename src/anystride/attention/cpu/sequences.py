"""Packed sequences on the attention kernels.

A program takes a whole sequence, for one head or one group of heads, from a table. So each gradient has one owner. The
few sequences that are too long for that, in scratch or beside the rest of the work, are planned as dense calls.
A small kernel checks the offsets, and writes that table with the longest sequences first.
"""

import collections
import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from anystride.attention import dropout
from anystride.attention.autograd import plan_attention
from anystride.attention.cpu import few
from anystride.attention.cpu.arguments import Listed
from anystride.attention.cpu.launches import attend, launch
from anystride.attention.cpu.plan import PACKING_ROWS, Box, Output, Sweep, work_per_score
from anystride.attention.cpu.tiling import MEMBERS, Tiling, largest_tiling
from anystride.attention.mods import own_sums
from anystride.attention.problem import (
    CAPTURED,
    RUN_TIME,
    Settings,
    clear_uncovered,
    count_sequences,
    outputs_among,
    packed_keys,
    read_sequences,
)
from anystride.attention.segments import as_matrix, form_of, next_segment
from anystride.attention.space import ALONG_KEYS, ALONG_QUERIES, Space, Strides, packed_space, unpaged
from anystride.core.division import threads_for
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.segments import count_segments
from anystride.core.symbolic import bucket, sym_max, sym_min
from anystride.jit import (
    Direct,
    Grid,
    Int,
    Kernel,
    Table,
    Value,
    Var,
    View,
    clamp,
    local,
    loop,
    maximum,
    minimum,
    repeat,
    when,
    where,
)
from anystride.jit.kernel import slice_work
from anystride.runtime import Program

_SPLIT_WORK = 20_000_000  # multiply-adds that repay a dense call
_SHORT = 96  # queries, up to which a program takes several heads
_LONGEST, _SLOPES = 1 << 14, CAPTURED[0]
_LEVELS = 64  # A sequence's level is 0 if it is long. Otherwise it grows by one each time that the work halves.
_CLASS = 5  # Sequences of so many levels share a launch, so that it can be sliced evenly.

# The kernel writes rows of six words: a report, then a summary of each class, and then the table of sequences.
_Report = enum.IntEnum("_Report", "VALID QUERIES KEYS LONG CLASSES", start=0)
_Summary = enum.IntEnum("_Summary", "FIRST COUNT QUERIES KEYS SCORES", start=0)
_WORDS, _TABLE_START = len(Listed), 2 + _LEVELS // _CLASS

_Part = collections.namedtuple("_Part", (*Settings._fields, "names", "row"))  # type: ignore[misc]
"""The settings of one launch, with its tensors' names, and its row of the kernel's: a summary, or a long sequence."""


def attend_packed(plan: Plan, tensors: Mapping[str, Buffer], settings: Settings) -> None:
    query, key, value, *segments = (
        tensors[name] for name in ("query", "key", "value", "query_segments", "key_segments")
    )
    heads, shared, dtype = query.shape[1], key.shape[-2], compute_type(settings.dtype)
    group, backward, count = int(heads // shared), "grad_result" in tensors, count_sequences(tensors)
    tiling = _tiling_of(int(query.shape[2]), int(value.shape[-1]), group, dtype, backward, _LONGEST, _LONGEST)
    per_score = work_per_score(tiling.width, tiling.value_width, backward) * group
    most = slice_work(dtype) // per_score
    rows = plan.workspace(((_TABLE_START + 2 * count) * _WORDS,), torch.int64)
    list_sequences.launch(
        plan,
        Grid(),
        torch.float32,
        1,
        queries=as_matrix(segments[0]),
        keys=as_matrix(segments[1]),
        forms=[
            [form_of(table), table.dtype.itemsize, length]
            for table, length in zip(segments, (query.shape[0], packed_keys(tensors)), strict=True)
        ],
        count=count,
        heads=heads,
        limits={
            "queries": tiling.query_span if tiling.group == group else -1,
            "least_scores": min(_SPLIT_WORK // per_score, most) if plan.threads > 1 else most,
            "most_scores": most,
            "programs": shared,
            "shares": 2 * plan.threads,
        },
        out=rows.strided((_WORDS, 1)),
    )
    plan.then(_run, tuple(tensors), (replace(rows, whole=True), *tensors.values()), settings)


@dataclass(frozen=True, eq=False)
class _Limits:
    """A sequence is long if it has more queries than these, or if one of its programs exceeds a share of all scores."""

    queries: Int
    least_scores: Int
    most_scores: Int
    programs: Int
    shares: Int


@Kernel
def list_sequences(
    queries: Direct, keys: Direct, forms: Table, count: Int, heads: Int, limits: _Limits, out: Direct
) -> None:
    """Check the sequences, and list those that aren't empty by their level: a counting sort, on one thread.

    `forms` has, for the queries' table and the keys', its form, its itemsize and the length of the packed axis.
    """
    rows = out.as_view(torch.int64).part(0).dense()
    report, table, unsorted = rows.part(0), rows.at(_TABLE_START), rows.at(_TABLE_START + count)
    valid, reached, covered, scores = Var(True), (Var(0), Var(0)), (Var(0), Var(0)), Var(0)
    listed = Var(0)
    for number in loop(0, count):
        row = unsorted.part(listed.value)
        for side, segments in enumerate((queries, keys)):
            form, itemsize, limit = map(forms.part(side).get, range(3))
            given = segments.as_view(torch.int32).part(0)
            start, length = next_segment(given, form, itemsize, limit, number, reached[side], valid)
            row.set((Listed.FIRST_QUERY, Listed.FIRST_KEY)[side], start)
            row.set((Listed.QUERIES, Listed.KEYS)[side], length)
            covered[side].value += length
        row.set(Listed.FIRST_ROW, row.get(Listed.FIRST_QUERY) * heads)
        row.set(Listed.NUMBER, number)
        scores.value += _scores(row)
        listed.value += ((row.get(Listed.QUERIES) | row.get(Listed.KEYS)) != 0).to(torch.int64)
    report.set(_Report.VALID, valid.value.to(torch.int64))
    report.set(_Report.QUERIES, covered[0].value)
    report.set(_Report.KEYS, covered[1].value)
    most = clamp(scores.value * limits.programs // limits.shares, limits.least_scores, limits.most_scores)

    def level_of(row: View) -> Value:
        exponent = (_scores(row).to(torch.float64).bits_as(torch.int64) >> 52) - 1023
        return where((_scores(row) > most) | (row.get(Listed.QUERIES) > limits.queries), 0, _LEVELS - 1 - exponent)

    with when(valid.value):
        ends = _sort(unsorted, table, listed.value, level_of)
        report.set(_Report.LONG, ends.get(0))
        report.set(_Report.CLASSES, _summarise(table, ends, rows))


def _scores(row: View) -> Value:
    return (row.get(Listed.QUERIES) + PACKING_ROWS) * (row.get(Listed.KEYS) + PACKING_ROWS)


def _sort(unsorted: View, table: View, count: Value, level_of: Callable[[View], Value]) -> View:
    """Copy the rows in the order of their levels, and return where each level ends."""
    places = local(torch.int64, _LEVELS + 1)
    for level in loop(0, _LEVELS + 1):
        places.set(level, 0)
    for number in loop(0, count):
        following = level_of(unsorted.part(number)) + 1
        places.set(following, places.get(following) + 1)
    for level in loop(1, _LEVELS):
        places.set(level, places.get(level - 1) + places.get(level))
    for number in loop(0, count):
        level = level_of(unsorted.part(number))
        for word in Listed:
            table.set((places.get(level), word), unsorted.get(number, word))
        places.set(level, places.get(level) + 1)
    return places


def _summarise(table: View, ends: View, rows: View) -> Value:
    """Fill a row for each class, from the second on, and return their number. Its queries and keys are the most."""
    classes, level = Var(0), Var(1)
    with repeat(lambda: level.value < _LEVELS):
        first = ends.get(level.value - 1)
        with when(first < ends.get(level.value)):
            level.value = minimum(level.value + _CLASS, _LEVELS) - 1
            stop, queries, keys, scores = ends.get(level.value), Var(0), Var(0), Var(0)
            for number in loop(first, stop):
                queries.value = maximum(table.get(number, Listed.QUERIES), queries.value)
                keys.value = maximum(table.get(number, Listed.KEYS), keys.value)
                scores.value += _scores(table.part(number))
            classes.value += 1
            for word, number in zip(
                _Summary, (first, stop - first, queries.value, keys.value, scores.value), strict=True
            ):
                rows.set((classes.value, word), number)
        level.value += 1
    return classes.value


def _run(names: tuple[str, ...], with_rows: Any, settings: Settings) -> None:
    rows, tensors = with_rows[0].numpy().reshape(-1, _WORDS), dict(zip(names, with_rows[1:], strict=True))
    valid, covered_queries, covered_keys, long, classes, _ = rows[0].tolist()
    if not valid or "pages" in tensors:
        read_sequences(tensors)  # which raises, and names the sequence
    if not valid:
        raise ValueError("the sequences overlap, but are expected to lie in order and apart")
    clear_uncovered(tensors, covered_queries, covered_keys)
    for summary in rows[1 : 1 + classes, : len(_Summary)].tolist():
        _listed(with_rows, _Part._make((*settings, names, tuple(summary))))
    # These come last, since a dense call may use the table's memory.
    for row in rows[_TABLE_START : _TABLE_START + long].tolist():
        own = tensors | by_name(["seed"], [dropout.skipping(tensors.get("seed"), row[Listed.FIRST_ROW])])
        _long(list(own.values()), _Part._make((*settings, names, tuple(row))))


def _is_decoding(tensors: Mapping[str, Buffer]) -> bool:
    """Decided for the whole call, since backward may take a sequence in another launch than forward did."""
    return tensors["query"].shape[0] <= 2 * count_segments("the queries", tensors["query_segments"]) and few.can_read(
        tensors
    )


def _plan_long(plan: Plan, tensors: Buffers, given: Any) -> None:
    """One sequence, as a dense call."""
    first_query, queries, first_key, keys, _, number = given.row
    named, own = unpaged(by_name(given.names, tensors)), {}
    for name, x in named.items():
        if name in ALONG_KEYS:
            x = x.narrow(0, 0 if f"paged_{name}" in named else first_key, keys).movedim(0, 1)
        elif name in ALONG_QUERIES:
            x = (x if name == "sinks" and x.shape[0] == 1 else x.narrow(0, first_query, queries)).movedim(0, 1)
        elif name in ("pages", _SLOPES, f"grad_{_SLOPES}"):
            x = x.narrow(0, sym_min(number, x.shape[0] - 1), 1)
        own[name] = x
    settings = Settings(*given[:-2]).of_sequence(queries, keys)
    plan_attention(plan, own, settings, functools.partial(attend, unpacked=_is_decoding(named)))


@functools.lru_cache(maxsize=256)
def _tiling_of(width: int, value_width: int, group: int, dtype: torch.dtype, backward: bool, *lengths: int) -> Tiling:
    operands = {"query": Strides((), width), "value": Strides((), value_width)}
    operands |= {"grad_result": Strides(())} if backward else {}
    return largest_tiling(Space(lengths, operands, 0, 0), group, dtype)


def _plan_listed(plan: Plan, tensors: Buffers, given: Any) -> None:
    (rows, *others), settings = tensors, Settings(*given[:-2])
    assert rows is not None
    named, threads = unpaged(by_name(given.names, others)), plan.threads
    first, count, *longest, scores = given.row
    queries, keys = (sym_max(length, 1) for length in longest)
    table = rows.strided((1,), (_TABLE_START + first) * _WORDS)
    space = replace(packed_space(named, (count, queries, keys), settings), few=_is_decoding(named))
    widths = int(named["query"].shape[2]), int(named["value"].shape[2])

    def tiling_of(group: int) -> Tiling:
        lengths = bucket(sym_max(queries, _SHORT // 2)), bucket(sym_max(keys, _SHORT // 2))
        return _tiling_of(*widths, group, compute_type(settings.dtype), "grad_result" in named, *lengths)

    if len(space.sizes) == 5:  # A group of heads shares its keys' gradient, so one program takes all of it.
        group = int(space.sizes[MEMBERS])
    else:
        group = min(int(space.sizes[MEMBERS]), 8) if queries <= _SHORT and count >= 4 * threads else 1
        group = tiling_of(group).group if tiling_of(group).query_span >= queries else 1
    tiling = replace(tiling_of(group), group=group, query_span=queries, key_span=keys)
    work = scores * work_per_score(*widths, "grad_result" in named) * named["query"].shape[1]
    sweep = Sweep(space, tiling, threads_for(work, threads), dict.fromkeys(outputs_among(named), Output()))
    launch(
        plan, sweep, Box((0,) * len(space.sizes), space.sizes), named | {"sequence": table}, settings, own_sums(named)
    )


_long, _listed = (Program(function, (*RUN_TIME, "row")) for function in (_plan_long, _plan_listed))
