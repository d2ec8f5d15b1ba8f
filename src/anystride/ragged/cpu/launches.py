"""Binds a ragged product's plan to its kernel, and keeps the last few: a model's layers mostly share their offsets."""

import threading

import torch
from torch import Tensor

from anystride.core import allocation
from anystride.core.allocation import allocate
from anystride.core.layouts import layout_of
from anystride.core.operands import compute_type
from anystride.core.operators import Tensors, on_host
from anystride.jit.multiply import DEPTH
from anystride.jit.scratch import Scratch
from anystride.jit.target import selected
from anystride.ragged.cpu.bundles import MEMBERS, Bundles
from anystride.ragged.cpu.pieces import Listing, TableLaunch
from anystride.ragged.cpu.plan import STRIP, Word, plan_product
from anystride.ragged.cpu.product_kernel import multiply_pieces
from anystride.ragged.problem import OPERANDS, TENSORS, Settings, geometry_for

_KEPT_BYTES, _PROGRAM_BYTES = 8_000_000, 100_000  # for all programs that a thread keeps, and the least that one counts


class _Program:
    def __init__(self, tensors: Tensors, settings: Settings) -> None:
        geometry, result = geometry_for(tensors, settings), settings.layout
        first, second, addend = (None if x is None else layout_of(x) for x in tensors[: len(OPERANDS)])
        layouts = {name: x for name, x in zip(TENSORS, (first, second, addend, result), strict=True) if x is not None}
        self._dtype = max((compute_type(x.dtype) for x in layouts.values()), key=lambda dtype: dtype.itemsize)
        itemsizes = {name: x.dtype.itemsize for name, x in layouts.items()}
        plan = (
            None
            if 0 in result.shape
            else plan_product(geometry, itemsizes, self._dtype.itemsize, torch.get_num_threads())
        )
        self._layout, self._padding = result, settings.padding or 0
        self._covers = plan is not None and plan.covered == result.extent
        self._launches: list[TableLaunch] = []
        self.size = _PROGRAM_BYTES
        if plan is not None:
            self._swapped, self._partial_elements = plan.swapped, plan.partial_bytes // self._dtype.itemsize
            self._bind(plan.products, plan.bundles)
            if plan.sums:
                self._bind(plan.sums, Bundles())

    def _bind(self, listing: Listing, bundles: Bundles) -> None:
        rows, columns, whole = listing.table[: Word.OPENS].max(1).tolist()
        depth = min(whole, DEPTH)
        arguments = {
            "right_bundle": bundles.right,
            "result_bundle": bundles.result,
            "left_tile": Scratch(1, STRIP, max(depth, columns)),
            "left_transposed": Scratch(1, depth, STRIP),
            "right_tile": Scratch(MEMBERS, whole, columns) if bundles.right else Scratch(1, depth, columns),
            "sums": Scratch(MEMBERS if bundles.result else 1, rows, columns),
            "total": Scratch(1, rows, columns),
        }
        names = "first", "second", "added", "target", "partials"
        self._launches.append(TableLaunch(multiply_pieces, self._dtype, names, listing, arguments))
        self.size += listing.table.nbytes

    def run(self, first: Tensor | None, second: Tensor | None, addend: Tensor | None) -> Tensor:
        result = allocate(self._layout)
        if not self._covers:
            result.fill_(self._padding)
        if self._launches:
            products, *sums = self._launches
            partials = allocation.partials.array(self._partial_elements, self._dtype) if sums else None
            products(*((second, first) if self._swapped else (first, second)), addend, result, partials)
            for launch in sums:
                launch(None, None, partials, result, None)
        return result


class _Kept(threading.local):
    def __init__(self) -> None:
        self.programs: dict[object, _Program] = {}
        """The most recently used comes last."""


_kept = _Kept()


def product(tensors: Tensors, settings: Settings) -> Tensor:
    operands, tables = tensors[: len(OPERANDS)], tensors[len(OPERANDS) : -1]
    contents = tuple([None if x is None else (x.shape, on_host(x).tobytes()) for x in tables])
    # The padding is spelled out, since -0.0 equals 0.0.
    key = (
        tuple([x if x is None else layout_of(x) for x in operands]),
        contents,
        settings,
        repr(settings.padding),
        torch.get_num_threads(),
        selected(),
    )
    programs = _kept.programs
    programs[key] = program = programs.pop(key, None) or _Program(tensors, settings)
    while sum(x.size for x in programs.values()) > _KEPT_BYTES:
        del programs[next(iter(programs))]
    return program.run(*operands)
