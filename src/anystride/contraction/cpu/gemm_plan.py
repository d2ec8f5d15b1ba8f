"""Planning a matrix product, or a batch of them: which side lies across the lanes, the route, and the tiles.

Sizes stay symbols throughout, and only a few choices look at them. So one trace serves most shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.contraction.cpu.gemm_kernel import KERNELS, Route, epilogue_address
from anystride.contraction.epilogue import SCALARS, Epilogue
from anystride.core.axes import extent
from anystride.core.division import ceil_div, piece_size, threads_for
from anystride.core.plan import Buffer, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import Grid, Scratch, gemv
from anystride.jit.gemm import DEPTH
from anystride.jit.kernel import slice_work
from anystride.jit.microkernel import NEAR, STRIP_ROWS, Microkernel, block_bytes, block_tile
from anystride.jit.packing import SMALL, LeftTiles
from anystride.jit.parameters import Paired
from anystride.jit.target import selected

_GEMV_DEPTHS = {True: 4096, False: 256}  # of a block, by whether the matrix is dense along K
_LONGEST_ROW, _GEMV_SUMS = 16384, 128 << 10  # the most bytes of a matrix's row in a tile, and of a thin tile's sums
_FEW_ROWS, _FEW_ELEMENTS = 16, 1 << 16  # of a thin factor, and of a matrix that the caches hold
_LATENCY = 10  # of a register tile's round, in multiply-adds: its sums wait for each other, or its loads do
LONGEST_UNSPLIT, _LONGEST, _TILE_RESULTS = 1 << 14, 1 << 22, 4096
_BLOCKS_PER_CARRY = 8  # Each may add to its sums many times.
_MOST_WORDS, _DEPTH_MULTIPLE = 1024, 32  # along K, of a block
_MANY_TILES = 8  # for each thread, from which an odd one out does not matter
_TALL = 3  # times its width, from which a tile is better cut across, even if only the right factor is packed
_SUMS_BYTES = 1 << 20
_GROUP_BYTES = 96 << 10  # of small items that are loaded and stored together
_LONG_RUN = 256  # elements
_ELEMENT_WORK = 8  # multiply-adds that take as long as moving an element


def needs_split(results: int, depth: int, threads: int) -> bool:
    """Whether a sum is so long that threads would be idle, or Ctrl-C unanswered, without split-K."""
    return depth > LONGEST_UNSPLIT and (results < _TILE_RESULTS * threads or depth > _LONGEST)


def sides_of(axes: Sequence[Axis]) -> tuple[list[Axis], list[Axis]]:
    """The rows and the columns. An operand that is expanded along its side, as the gradient of a sum is, has it too."""
    rows, columns = ([axis for axis in axes if axis.only_in(operand)] for operand in (FIRST, SECOND))
    in_neither = [axis for axis in axes if not axis.summed and not any(axis.strides[:RESULT])]
    return (rows, columns or in_neither) if rows else (in_neither if columns else [], columns)


@dataclass(frozen=True)
class Matrices:
    """result[batch, rows, columns] = Σ left[batch, rows, depth] · right[batch, depth, columns].

    The axes have a stride for each tensor: the two factors, the result, and then the epilogue's inputs and outputs.
    """

    tensors: Sequence[Buffer]
    batch: Sequence[Axis]
    """Innermost first."""
    rows: Axis
    columns: Axis
    depth: Axis
    layers: Axis
    """A second summed axis, outside the depth."""

    @staticmethod
    def of(tensors: Sequence[Buffer], axes: Sequence[Axis]) -> "Matrices":
        """From merged axes, of which at most two are summed. The longest of each kind forms the matrices."""
        unit = Axis(1, (0,) * len(tensors))
        rows, columns = (max(side, key=lambda axis: axis.size, default=unit) for side in sides_of(axes))
        depth, layers, *_ = *sorted([axis for axis in axes if axis.summed], key=lambda axis: -axis.size), unit, unit
        batch = [x for x in axes if x is not rows and x is not columns and not x.summed]
        return Matrices(tensors, batch, rows, columns, depth, layers)

    @property
    def along_k(self) -> bool:
        """Whether the right factor is dense along K."""
        return self.depth.strides[SECOND] == 1

    @property
    def T(self) -> "Matrices":
        """The transposed product, in which the factors have changed places."""

        def exchanged(x: Sequence) -> tuple:  # type: ignore[type-arg]
            return x[SECOND], x[FIRST], *x[RESULT:]

        *batch, rows, columns, depth, layers = (
            replace(x, strides=exchanged(x.strides))
            for x in (*self.batch, self.columns, self.rows, self.depth, self.layers)
        )
        return Matrices(exchanged(self.tensors), batch, rows, columns, depth, layers)


@dataclass(frozen=True)
class Tiling:
    """A program's tile, and the blocks in which it is worked."""

    items: int
    rows: int
    columns: int
    depth: int
    threads: int


def plan_product(
    plan: Plan, problem: Matrices, dtype: torch.dtype, rounds: bool = False, epilogue: Epilogue | None = None
) -> None:
    """`dtype` is the one computed in. `rounds` allows the factors to be rounded to bfloat16."""
    paired = can_pair(problem.tensors[:RESULT], dtype, rounds)
    problem, route = choose_route(problem, dtype, paired)
    routine = 0
    if route is Route.GEMV:
        stored = problem.tensors[SECOND].dtype
        routine = gemv.address(problem.along_k, stored, paired and stored == torch.bfloat16, dtype, selected())
    _launch(plan, problem, route, dtype, epilogue, routine)


def plan_map(
    plan: Plan, tensors: Sequence[Buffer], axes: Sequence[Axis], dtype: torch.dtype, epilogue: Epilogue
) -> None:
    """The epilogue alone, with the first tensor in place of the sums. The axes are merged, and none is summed."""
    unit = Axis(1, (0,) * len(tensors))
    columns, rows, *batch = (*axes, unit, unit)[: max(2, len(axes))]
    problem = Matrices(tensors, batch, rows, columns, unit, unit)
    _launch(plan, problem, Route.MAP, dtype, epilogue)


def can_pair(factors: Sequence[Buffer], dtype: torch.dtype, rounds: bool) -> bool:
    exact = all(x.dtype == torch.bfloat16 for x in factors)
    return (rounds or exact) and dtype == torch.float32 and selected().pairs_bfloat16


def choose_route(problem: Matrices, dtype: torch.dtype, paired: bool) -> tuple[Matrices, Route]:
    most = max(int(Microkernel.of(selected()).gemv_vectors * selected().lanes(dtype)) // (1 + paired), 4)
    if sym_min(problem.rows.size, problem.columns.size) <= max(most, _FEW_ROWS):
        thin, lanes = problem.T if problem.columns.size < problem.rows.size else problem, selected().lanes(dtype)
        rows, columns, depth = thin.rows.size, thin.columns.size, thin.depth.size
        if thin.along_k:  # Each sum ends across the lanes, which a short one does not repay.
            fits = rows <= most and depth >= lanes * (1 + rows)
            if fits and thin.tensors[SECOND].dtype == dtype:  # Rows that just fill GEMM's tile are as quick there.
                fits = rows != block_tile(selected(), dtype)[1]
        else:
            dense = thin.columns.strides[SECOND] == 1 and columns >= 4 * lanes * sym_min(rows, 4)
            fits = dense and (rows <= 4 or (rows <= _FEW_ROWS and columns * depth > _FEW_ELEMENTS))
        if fits and not thin.tensors[SECOND].negated:
            return thin, Route.GEMV
    route = Route.PAIRED if paired else Route.PLAIN
    transposed = problem.T
    return transposed if _cycles(transposed, route, dtype) < _cycles(problem, route, dtype) else problem, route


def _left_in_place(problem: Matrices, route: Route, dtype: torch.dtype) -> bool:
    """A forecast of what `left_block` will decide for each block. It steers only speed."""
    stored, stride = problem.tensors[FIRST].dtype, problem.depth.strides[FIRST]
    if route is Route.PAIRED:
        return stored == torch.bfloat16 and stride == 1
    return stored == dtype and stride * dtype.itemsize <= sym_max(NEAR, SMALL // problem.depth.size)


def _cycles(problem: Matrices, route: Route, dtype: torch.dtype) -> int:
    """A rough count for one item, good only for comparing a product with its transpose."""
    rows, columns, depth, lanes = problem.rows, problem.columns, problem.depth, selected().lanes(dtype)
    paired = route is Route.PAIRED
    words, vectors = ceil_div(depth.size, 1 + paired), ceil_div(columns.size, lanes)
    of_left = 0 if _left_in_place(problem, route, dtype) else 4 if depth.strides[FIRST] == 1 else 10
    of_right = 8 if columns.strides[SECOND] == 1 else 12
    of_result = 2 if columns.strides[RESULT] == 1 else 32
    packing = words * (vectors * of_right + ceil_div(rows.size, lanes) * of_left * ceil_div(vectors, 16))
    # A register tile takes at least a multiply-add's latency for each term.
    products = sym_max(rows.size * vectors, _LATENCY * ceil_div(rows.size, block_tile(selected(), dtype)[0]))
    return products * words + rows.size * vectors * of_result + packing


def _blocks(problem: Matrices, route: Route, dtype: torch.dtype) -> tuple[int, int]:
    """The depth of a block, and the most columns that it may have."""
    target, depth, itemsize, per_word = selected(), problem.depth.size, dtype.itemsize, 1 + (route is Route.PAIRED)
    if route is Route.GEMV:
        for_sums = _GEMV_SUMS // (problem.rows.size * itemsize)
        most_columns = sym_min(_LONGEST_ROW // problem.tensors[SECOND].dtype.itemsize, for_sums)
        for_left = block_bytes(target) // (problem.rows.size * itemsize * _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE
        return sym_min(depth, _GEMV_DEPTHS[problem.along_k], for_left), most_columns
    # With few columns a block may be deeper, so that rows of the left factor are read from end to end.
    panel = block_tile(target, dtype)[1]
    multiples = block_bytes(target) // (ceil_div(problem.columns.size, panel) * panel * itemsize * _DEPTH_MULTIPLE)
    least, most = Microkernel.of(target).depth, _MOST_WORDS
    if not _left_in_place(problem, route, dtype):  # It is packed again for each block of columns, and shares the cache.
        least, most = DEPTH, min(most, block_bytes(target) // (4 * STRIP_ROWS * itemsize))
    deeper = sym_min(most, multiples * _DEPTH_MULTIPLE)
    blocks = ceil_div(depth, sym_max(least, deeper) * per_word)
    block_depth = piece_size(depth, blocks, _DEPTH_MULTIPLE)
    row_bytes = sym_min(block_bytes(target) // ceil_div(block_depth, per_word), _LONGEST_ROW)
    return block_depth, sym_max(row_bytes // (itemsize * panel), 1) * panel


def choose_tiling(problem: Matrices, route: Route, dtype: torch.dtype, most_threads: int) -> Tiling:
    rows, columns, terms = problem.rows.size, problem.columns.size, problem.depth.size * problem.layers.size
    inner, batch = problem.batch[0].size if problem.batch else 1, extent(problem.batch)
    threads = threads_for(batch * _work(rows, columns, terms), most_threads)
    (depth, most_columns), (tile_rows, tile_columns) = _blocks(problem, route, dtype), block_tile(selected(), dtype)
    column_tiles = ceil_div(columns, most_columns)
    width = ceil_div(columns, column_tiles)
    most_rows = sym_min(_SUMS_BYTES // (width * dtype.itemsize), slice_work(dtype) // (width * terms))
    row_tiles = ceil_div(rows, sym_max(most_rows, tile_rows))

    # Threads finish together if the tiles divide evenly among them. Cutting rows repeats the right factor's packing.
    tiles = batch * row_tiles * column_tiles
    if tiles < _MANY_TILES * threads and tiles % threads:
        tall = _TALL if _left_in_place(problem, route, dtype) else 1
        wide = width >= 2 * tile_columns and tall * width >= ceil_div(rows, row_tiles)
        if wide or route is Route.GEMV or rows <= _FEW_ROWS:
            column_tiles = _filling(column_tiles, batch * row_tiles, threads)
        else:
            row_tiles = _filling(row_tiles, batch * column_tiles, threads)
    width, height = piece_size(columns, column_tiles, selected().lanes(dtype)), piece_size(rows, row_tiles, tile_rows)

    # Small items go together. Those that share their right factor then share its packing too.
    own_right = depth * width if problem.batch and problem.batch[0].strides[SECOND] else 0
    fitting = _group_bytes(problem) // ((height * depth + own_right + height * width) * dtype.itemsize)
    return Tiling(sym_max(1, sym_min(inner, fitting, batch // (2 * threads))), height, width, depth, threads)


def _group_bytes(problem: Matrices) -> int:
    """Items that lie between each other's rows are read in longer runs, the more of them go together."""
    for tensor in range(RESULT + 1) if problem.batch else ():
        outermost = sym_max(*[x.strides[tensor] for x in (problem.rows, problem.columns, problem.depth)])
        if 0 < problem.batch[0].strides[tensor] < sym_min(outermost, _LONG_RUN):
            return block_bytes(selected()) // 2
    return _GROUP_BYTES


def _filling(pieces: int, others: int, threads: int) -> int:
    """At least so many pieces, such that with the other axes' there is about a multiple of the threads."""
    multiple = ceil_div(threads, others) if 2 * others <= threads else threads
    return ceil_div(pieces, multiple) * multiple


def _work(rows: int, columns: int, depth: int) -> int:
    return (rows + _ELEMENT_WORK) * columns * depth + _ELEMENT_WORK * rows * (columns + depth)


def _launch(
    plan: Plan, problem: Matrices, route: Route, dtype: torch.dtype, epilogue: Epilogue | None, gemv_routine: int = 0
) -> None:
    tiling = choose_tiling(problem, route, dtype, plan.threads)
    grid, (inner, *outer) = Grid(even=True), problem.batch or [Axis(1, (0,) * len(problem.tensors))]
    corner = [(axis, grid.axis(axis.size)) for axis in reversed(outer)]
    extents = []
    for axis, block in ((inner, tiling.items), (problem.columns, tiling.columns), (problem.rows, tiling.rows)):
        start, length = grid.split(axis.size, block)
        corner.append((axis, start))
        extents.append(length)

    def block_of(tensor: int, down: Axis = problem.rows, across: Axis = problem.columns) -> Buffer:
        offset = sum(index * axis.strides[tensor] for axis, index in corner)
        return problem.tensors[tensor].strided([axis.strides[tensor] for axis in (inner, down, across)], offset)

    factors = (
        block_of(FIRST, across=problem.columns if route is Route.MAP else problem.depth),
        block_of(SECOND, down=problem.depth),
    )
    left, right = map(Paired, factors) if route is Route.PAIRED else factors
    result, *others = map(block_of, range(RESULT, len(problem.tensors)))
    epilogue = epilogue or Epilogue(())
    inputs, outputs = others[: len(epilogue.inputs)], [*others[len(epilogue.inputs) :], None, None]
    scalars = *epilogue.scalars, *[0.0] * SCALARS
    KERNELS[route].launch(
        plan,
        grid,
        dtype,
        tiling.items * _work(tiling.rows, tiling.columns, problem.depth.size * problem.layers.size),
        tiling.threads,
        left=left,
        right=right,
        result=result,
        following=dict(zip(("left", "right", "result"), (*factors, result), strict=True)),
        gemv=gemv_routine,
        shape={
            **dict(zip(("items", "columns", "rows"), extents, strict=True)),
            "depth": problem.depth.size,
            "block_depth": tiling.depth,
            "blocks": ceil_div(problem.depth.size, tiling.depth) * problem.layers.size,
            "left_step": problem.layers.strides[FIRST] * problem.tensors[FIRST].dtype.itemsize,
            "right_step": problem.layers.strides[SECOND] * problem.tensors[SECOND].dtype.itemsize,
            "blocks_per_carry": _BLOCKS_PER_CARRY,
        },
        scratch=_scratch(problem, route, tiling, max(len(inputs), len(epilogue.outputs))),
        epilogue={
            "routine": epilogue_address(epilogue.text, len(inputs), dtype, selected()) if epilogue.formulas else 0,
            "inputs": inputs,
            "input_count": len(inputs),
            "second": outputs[0],
            "third": outputs[1],
            "first_scalar": scalars[0],
            "second_scalar": scalars[1],
        },
    )


def _scratch(problem: Matrices, route: Route, tiling: Tiling, extras: int) -> dict[str, object]:
    items, columns, strip = tiling.items, tiling.columns, sym_min(tiling.rows, STRIP_ROWS)
    words = ceil_div(tiling.depth, 1 + (route is Route.PAIRED))
    further_blocks = ceil_div(problem.depth.size, tiling.depth) * problem.layers.size - 1
    own_planes = items if problem.batch and problem.batch[0].strides[SECOND] else 1
    packs = items if route in (Route.PLAIN, Route.PAIRED) else 0
    return {
        "left": LeftTiles.shapes(items if route is not Route.MAP else 0, strip, words),
        "right": Scratch(sym_min(packs, own_planes), words, columns),
        "sums": Scratch(items, sym_max(strip, tiling.rows * sym_min(further_blocks, 1)), columns),
        "total": Scratch(items * sym_min(further_blocks // _BLOCKS_PER_CARRY, 1), tiling.rows, columns),
        "extras": Scratch(items * extras, strip, columns),
    }
