"""Planning a ragged product: which labels form the GEMM, whether components are bundled, and the kernel's scratch."""

from dataclasses import replace
from typing import Any

import torch

from anystride.contraction.cpu.gemm_plan import can_pair
from anystride.contraction.cpu.plan import PARTIAL_BYTES
from anystride.core.division import ceil_div
from anystride.core.operands import compute_type
from anystride.core.plan import Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import Grid, Scratch, gemv
from anystride.jit.gemm import DEPTH
from anystride.jit.microkernel import STRIP_ROWS
from anystride.jit.packing import LeftTiles
from anystride.jit.parameters import Paired
from anystride.jit.target import selected
from anystride.ragged.cpu.product_kernel import GEMV_DEPTH, GEMV_ROWS, KERNELS, MOST_COLUMNS, MOST_ROWS, SPLIT_ROWS
from anystride.ragged.cpu.space import TASKS_PER_THREAD, Space, divide
from anystride.ragged.geometry import COMPONENT, Term, Terms

_BUNDLE_COLUMNS = 64
_FEW_MEMBERS, _MANY_MEMBERS = 16, 64  # of a bundle, for one cache line or for a run of them
_BUNDLE_BYTES = 5_000_000  # the most, in scratch
_NEAR = 4  # elements between components that share cache lines
_ELEMENT_WORK = 8
_GEMV_SIDE, _STREAMED_ROWS = 64, 96


def product(plan: Plan, terms: Terms, padding: float | None) -> None:
    space, result = Space(terms, padding), terms["result"]
    dtype = max((compute_type(term.tensor.dtype) for term in terms.values()), key=lambda dtype: dtype.itemsize)
    left, right, m, n, k = _gemm(space)
    heads = [label for label in space.labels if label not in (m, n, k)]
    free = [label for label in heads if label in space.moving["result"]]
    summed = [label for label in heads if label not in free]
    shared = not result.table and not space.component_stride("result")

    bundles = right in terms and not heads and not shared
    member_bytes = space.bound(k) * (_BUNDLE_COLUMNS + 16) * dtype.itemsize
    right_bundle = _bundle_step(space, right) if bundles else 0
    right_bundle = right_bundle if right_bundle and _FEW_MEMBERS * member_bytes <= _BUNDLE_BYTES else 0
    result_bundle = _bundle_step(space, "result") if bundles else 0
    many = space.count >= 4 * _MANY_MEMBERS * plan.threads if right_bundle or result_bundle else False
    members = (
        _MANY_MEMBERS
        if many and (not right_bundle or 3 * _MANY_MEMBERS * member_bytes <= _BUNDLE_BYTES)
        else _FEW_MEMBERS
    )
    rows = sym_min(space.bound(m), SPLIT_ROWS if result_bundle else MOST_ROWS)
    columns = sym_min(space.bound(n), _BUNDLE_COLUMNS if right_bundle or result_bundle else MOST_COLUMNS)
    depth = sym_min(space.bound(k), DEPTH)

    # With bundles, a task keeps to one window of every component, so that neighbouring components follow each other.
    row_windows = ceil_div(space.bound(m), SPLIT_ROWS) if result_bundle else 1
    column_windows = ceil_div(space.bound(n), _BUNDLE_COLUMNS) if right_bundle or result_bundle else 1
    windows, work = sym_max(row_windows * column_windows, 1), space.work(_ELEMENT_WORK)
    threads, tasks = divide(work, plan.threads)
    stretches = ceil_div(tasks, windows)
    if (right_bundle or result_bundle) and tasks <= TASKS_PER_THREAD * threads:  # A bundle that is cut moves twice.
        stretches = sym_min(stretches, sym_max(space.count // members, ceil_div(4 * threads, windows)))
    splits = tasks > 1 and (shared or k != COMPONENT)
    partial_row = ceil_div(columns, 16) * 16 * dtype.itemsize
    partial = sym_min(rows, SPLIT_ROWS) * partial_row
    most_slots = sym_max(TASKS_PER_THREAD * threads, PARTIAL_BYTES * threads // sym_max(partial, 1))
    num_splits = sym_max(1, sym_min(stretches, most_slots // windows)) if splits else 1
    slots = num_splits * windows if num_splits > 1 else 0

    keys, axes = (left, right, "addend", "result"), (m, n, k, *free, *summed)
    components, partials = space.measure(plan, keys, axes, len(free), slots, slots * partial)
    grid = Grid()
    stretch, row_window, column_window = map(grid.axis, (stretches, row_windows, column_windows))
    tensors: list[Any] = [terms[key].tensor.strided(()) if key in terms else None for key in keys]
    factors = [terms[key].tensor for key in (left, right) if key in terms]
    paired = bool(factors) and not right_bundle and can_pair(factors, dtype, result.tensor.dtype == torch.bfloat16)
    routine = (
        _gemv_routine(terms[right], n, k, paired, dtype)
        if factors and not (right_bundle or result_bundle) and _is_thin(space, m)
        else 0
    )
    thin = {
        "routine": routine,
        "left": tensors[0] if routine else None,
        "tile": Scratch(bool(routine), GEMV_ROWS, sym_min(space.bound(k), GEMV_DEPTH)),
    }
    if paired:
        tensors[:2] = map(Paired, tensors[:2])
    KERNELS[paired].launch(
        plan,
        grid,
        dtype,
        work // (stretches * windows),
        threads,
        components=components,
        tensors=dict(zip(("left", "right", "addend", "result"), tensors, strict=True)),
        task={
            "stretch": stretch,
            "stretches": stretches,
            "top": row_window * SPLIT_ROWS,
            "left": column_window * _BUNDLE_COLUMNS,
            "rows": rows if result_bundle else 2**62,
            "columns": columns if right_bundle or result_bundle else 2**62,
            "shared": shared,
        },
        split={
            "num_splits": num_splits,
            "first_slot": (row_window * column_windows + column_window) * num_splits,
            "partials": replace(partials, strides=(partial, partial_row, dtype.itemsize)),
        },
        panels={
            "left": LeftTiles.shapes(1, STRIP_ROWS, depth),
            "right": Scratch(members, space.bound(k), columns) if right_bundle else Scratch(1, depth, columns),
            "bundle": right_bundle,
            "members": members,
        },
        gemv=thin,
        result_bundle=result_bundle,
        sums=Scratch(members if result_bundle else 1, rows, columns),
        total=Scratch(1, rows, columns),
    )


def _is_thin(space: Space, m: int) -> bool:
    """Whether many components may have very few rows."""
    return space.average(m) <= 2 * GEMV_ROWS


def _gemv_routine(right: Term, n: int, k: int, paired: bool, dtype: torch.dtype) -> int:
    """0 unless the right factor is large enough, and dense one way or the other."""
    x = right.tensor
    if right.table or x.negated or n not in right.labels or k not in right.labels or COMPONENT in (n, k):
        return 0
    if sym_min(*[x.shape[right.labels.index(label)] for label in (n, k)]) < _GEMV_SIDE or 1 not in (
        right.stride(k),
        right.stride(n),
    ):
        return 0
    return gemv.address(right.stride(k) == 1, x.dtype, paired and x.dtype == torch.bfloat16, dtype, selected())


def _gemm(space: Space) -> tuple[str, str, int, int, int]:
    """The left factor, the right one, and the labels of M, N and K. COMPONENT stands in where there is none.

    N lies across the lanes, so it is the axis along which the result is denser. But a factor that can be bundled goes
    on the right.
    """
    first, second, kept = (space.moving.get(key, []) for key in ("first", "second", "result"))
    n = space.longest(label for label in kept if label not in first)
    m = space.longest(label for label in kept if label not in second and label != n)
    k = space.longest(label for label in space.labels if label not in kept)
    result = space.terms["result"]
    if "first" in space.terms and (_bundle_step(space, "first") or _bundle_step(space, "second")):
        swapped = bool(_bundle_step(space, "first"))
    elif COMPONENT in (m, n):
        swapped = False
    elif _streams_weights(space, m, k):
        swapped = True
    elif result.is_flat:  # Its components are most likely contiguous.
        swapped = result.labels.index(m) > result.labels.index(n)
    else:
        swapped = result.stride(m) < result.stride(n)
    return ("second", "first", n, m, k) if swapped else ("first", "second", m, n, k)


def _streams_weights(space: Space, m: int, k: int) -> bool:
    """Whether a few rows meet large weights that are dense along K. Those are better read in place, on the left."""
    weights = space.terms.get("second")
    if not weights or weights.table or k not in space.moving["second"] or weights.stride(k) != 1:
        return False
    large = sym_min(*[space.bound(label) for label in space.moving["second"]]) >= 2 * _GEMV_SIDE
    return large and GEMV_ROWS < space.average(m) <= _STREAMED_ROWS


def _bundle_step(space: Space, key: str) -> int:
    """The bytes between components, if that is the tensor's densest axis, as in a (K, N, B) stack. Otherwise 0.

    Each cache line then holds an element of many components, so those are loaded or stored together, as a bundle.
    """
    term, step = space.terms[key], space.component_stride(key)
    if not 0 < step <= _NEAR or space.count < 4:
        return 0
    strides = [stride for stride in map(term.stride, space.moving[key]) if stride]
    itemsize: int = term.tensor.dtype.itemsize
    return step * itemsize if strides and all(step < stride for stride in strides) else 0
