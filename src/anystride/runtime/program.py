"""One cache for all that is decided from sizes and strides."""

import functools
import os
import threading
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

import numpy
import torch

from anystride.core import allocation, backends, process, tracing
from anystride.core.allocation import CPU
from anystride.core.arrays import DTYPES
from anystride.core.internals import is_any_autocast_enabled
from anystride.core.layouts import Layout, Shape, layout_of
from anystride.core.operands import SIMPLE, autocast_type, is_hashable
from anystride.core.operators import Tensors, is_jit_tracing, is_plain_inference
from anystride.core.plan import Buffer, Buffers, Plan, Step
from anystride.core.symbolic import ZERO, Real, Symbol, Trace, word_of
from anystride.jit.target import selected
from anystride.runtime import native
from anystride.runtime.evaluator import UNREADABLE, Diverged, Tree, finder

_Settings = TypeVar("_Settings", bound=Any)
_Result = TypeVar("_Result")
_Recorder: TypeAlias = Callable[[Any, Sequence[Any], Iterator[Any], int], tuple[Plan, Any]]
"""Runs a planning function. It is given the site's settings, the tensors, a symbol for each input, and the threads."""

_MOST_BYTES = 24 << 20  # of traces, at which all are forgotten
_BLANK, _EMPTY = array("q", [0]), Tree()
_trees: dict[Hashable, Tree] = {}
_programs: "weakref.WeakSet[Program[Any]]" = weakref.WeakSet()
_lock = threading.RLock()
_arena, _bytes = allocation.tiles, 0
traces = 0
"""How often a planning function has run."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def forget() -> None:
    """Drop every trace."""
    global _bytes
    with _lock:
        for program in _programs:
            program._latest = program, None, None
        _trees.clear()
        _short_site.cache_clear()
        _bytes = 0


@dataclass(slots=True)
class _Site:
    """All of a call but its tensors."""

    key: Hashable
    """Of its tree."""
    numbers: Sequence[Any]
    packed: bytes
    """Those numbers, as words."""
    record: _Recorder
    settings: Any
    tree: Tree = _EMPTY
    """The one that it last found."""
    arrays: bool = False
    """Whether NumPy arrays may stand for tensors."""


def _site(key: Hashable, numbers: Sequence[Any], record: _Recorder, settings: Any) -> _Site:
    words = [word_of(x) if type(x) is float else x for x in numbers] if float in map(type, numbers) else numbers
    return _Site(key, numbers, array("q", words).tobytes(), record, settings)


def _call(site: _Site, tensors: list[Any], plain: bool = False) -> Any:
    """Run the plan that holds for these tensors, after tracing one if need be.

    If they are to be `plain` and are not, nothing is run, and the result is None.
    """
    if (tree := site.tree).noted and not (tracing.active or process.forked):
        result = native.runner(site.arrays)(
            tree.address, tree.capacity, site.packed, tensors, _arena.address, _arena.size
        )
        if result is not None:
            return result
    tree, tensors = _trees.get(site.key, _EMPTY), tensors.copy()
    frame = _BLANK * tree.capacity
    end = finder(plain, site.arrays)(frame, tree.address, site.packed, tensors)
    if end == UNREADABLE:
        if plain:
            return None
        raise RuntimeError("an operand has no memory of its own, but an ordinary strided tensor is expected")
    if not end:
        tree = _traced(site, tensors)
        frame = _BLANK * tree.capacity
        end = finder(plain, site.arrays)(frame, tree.address, site.packed, tensors)
    site.tree, (steps, records, returned) = tree, tree.leaves[end]
    for step in steps:
        step(frame, tensors)
    if tracing.active:
        for step in records:
            step(frame, tensors)
    return returned(frame, tensors)


def _traced(site: _Site, tensors: list[Any]) -> Tree:
    global _bytes, traces
    lengths = [1 if x is None else 4 + 2 * x.ndim for x in tensors]
    inputs = _BLANK * (3 + len(site.numbers) + sum(lengths))
    finder(False, site.arrays)(inputs, 0, site.packed, tensors)
    trace = Trace(-len(inputs) - 1)
    threads, count, *symbols = (Symbol(trace, n, 0, inputs[n]) for n in range(ZERO - 1, -len(inputs) - 1, -1))
    # Each kind decides where the next lies, so they are the first guards.
    numbers, rest = symbols[: len(site.numbers)], symbols[len(site.numbers) :]
    given = [Real(x.register) if type(number) is float else x for x, number in zip(numbers, site.numbers, strict=True)]
    for length in lengths[: int(count)]:
        trace.fix(rest[0])
        given, rest = given + rest[1:length], rest[length:]
    with process.without_collections():
        plan, returned = site.record(site.settings, tensors, iter(given), int(threads))
    leaf: tuple[Sequence[Step], Sequence[Step], Step] = plan.steps, plan.records, plan.filler(returned)
    described = native.describe(plan, returned)
    with _lock:
        if _bytes > _MOST_BYTES:
            forget()
        tree = _trees.get(site.key) or Tree()
        _bytes, traces = _bytes - tree.size, traces + 1
        try:
            tree.add(trace, plan.words, leaf, described)
        except Diverged:
            tree = Tree()
            tree.add(trace, plan.words, leaf, described)
        _trees[site.key], _bytes = tree, _bytes + tree.size
    return tree


class Program(Generic[_Settings]):
    """A planning function, which can be called on tensors. It returns what the function does, with tensors for buffers.

    The function is traced once for the tensors' dtypes and ranks, the settings, and whatever else it looks at. Sizes,
    strides and addresses arrive at run time. So do the settings named in `run_time`: floats, ints or tuples of ints.
    The settings are a named tuple with a `backend`, or None for the CPU.
    """

    def __init__(
        self,
        function: Callable[[Plan, Buffers, _Settings], Any],
        run_time: Sequence[str] = (),
        names: Sequence[str] = (),
    ) -> None:
        """`names` are what errors call the tensors."""
        self._function, self._run_time, self._names = function, run_time, dict(enumerate(names))
        self._latest: tuple[Any, Any, Any] = self, None, None
        with _lock:
            _programs.add(self)

    def __call__(self, tensors: Tensors, settings: _Settings = None) -> Any:  # type: ignore[assignment]
        machine = selected() if settings is None or settings.backend == "cpu" else _gpu_machine()(device_of(tensors))
        latest, its_machine, site = self._latest
        if settings is not latest or machine is not its_machine:
            _, _, site = self._latest = settings, machine, self._site(settings, machine)
            site.tree = _trees.get(site.key, _EMPTY)
        return _call(site, list(tensors))

    def shortcut(self, settings_of: Callable[..., _Settings | None]) -> Callable[..., Any]:
        """A public function's way from its unchecked arguments to a trace, in one lookup.

        Call it with the tensors, the `backend` and the other options. It gives None unless they are plain CPU tensors
        that need no gradient, and simple values or tuples of them. `settings_of` checks those, after autocast's dtype,
        and its answer is kept. The planning function checks the tensors. Either may give None too.
        """

        def short(tensors: list[Any], backend: object, *options: Any) -> Any:
            if not is_plain_inference(tensors) or not backends.HAS_CPU_KERNELS:
                return None
            autocast = autocast_type("cpu") if is_any_autocast_enabled() else None
            backend = backends.default.name if backend is None else backend
            try:
                site = _short_site(self, settings_of, selected(), backend, False, autocast, *options)
            except (TypeError, ValueError):  # The long way raises them, in its own order.
                return None
            return site and _call(site, tensors, plain=True)

        return short

    def array_shortcut(self, settings_of: Callable[..., _Settings | None]) -> Callable[..., Any]:
        """As `shortcut`, for NumPy arrays in place of the tensors, and with no autocast. The results are tensors.

        The planning function may be given negative strides. An array that kernels cannot read in place gives None.
        """

        def short(arrays: list[Any], backend: object, *options: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not backends.HAS_CPU_KERNELS:
                return None
            backend = backends.default.name if backend is None else backend
            try:
                site = _short_site(self, settings_of, selected(), backend, True, *options)
            except (TypeError, ValueError):
                return None
            return site and _call(site, arrays, plain=True)

        return short

    def _site(self, settings: Any, machine: Hashable) -> _Site:
        if not self._run_time:
            return _Site((self, settings, machine), (), b"", self._record, settings)
        key = [*settings, self, machine]
        numbers: list[Any] = []
        for place in map(settings._fields.index, self._run_time):
            setting = settings[place]
            key[place] = len(setting) if type(setting) is tuple else type(setting)
            numbers += setting if type(setting) is tuple else () if setting is None else (setting,)
        return _site(tuple(key), numbers, self._record, settings)

    def _record(self, settings: Any, tensors: Sequence[Any], symbols: Iterator[Any], threads: int) -> tuple[Plan, Any]:
        for name in self._run_time:
            if (setting := getattr(settings, name)) is not None:
                symbol = _next(symbols, len(setting)) if type(setting) is tuple else next(symbols)
                settings = settings._replace(**{name: symbol})
        plan, buffers = Plan(device_of(tensors), threads), []
        for x in tensors:
            if x is None:
                buffers.append(plan.given(None))
                continue
            address, offset, held = _next(symbols, 3)
            shape, strides = _next(symbols, x.ndim), _next(symbols, x.ndim)
            if isinstance(x, numpy.ndarray):
                if x.dtype not in DTYPES:
                    return plan, None
                buffers.append(_given_array(plan, Layout(shape, strides, DTYPES[x.dtype]), address))
                continue
            layout = Layout(shape, strides, x.dtype, x.is_neg(), x.is_conj())
            _check_storage(self._names.get(len(buffers), "a tensor"), layout, offset, held)
            buffers.append(plan.given(layout, address))
        return plan, self._function(plan, buffers, settings)


@functools.lru_cache(maxsize=1024, typed=True)
def _short_site(
    program: Program[Any],
    settings_of: Callable[..., Any],
    target: Hashable,
    backend: object,
    arrays: bool,
    *options: Any,
) -> _Site | None:
    if not _is_simple((backend, *options)):
        raise TypeError  # so that nothing is kept
    settings = settings_of(*options) if backend in (None, "cpu") else None
    return None if settings is None else replace(program._site(settings, target), arrays=arrays)


def _given_array(plan: Plan, layout: Layout, address: int) -> Buffer | None:
    """The buffer's memory starts at the array's lowest element, as that of `core.arrays.view` does."""
    backwards = [axis for axis, stride in enumerate(layout.strides) if stride < 0]
    lowest = sum((layout.shape[axis] - 1) * layout.strides[axis] for axis in backwards) * layout.dtype.itemsize
    buffer = plan.given(replace(layout, strides=tuple(map(abs, layout.strides))), address + lowest)
    return buffer.flip(backwards) if buffer and backwards else buffer


def _is_simple(option: object) -> bool:
    return all(map(_is_simple, option)) if type(option) is tuple else type(option) in SIMPLE


def run_once(function: Callable[..., Any], tensors: Tensors, *arguments: Any) -> Any:
    """Plan and run `function(plan, buffers, *arguments)` with no trace, for a plan that rests on a tensor's values."""
    plan, buffers, held = Plan(device_of(tensors), torch.get_num_threads()), [], list(tensors)
    for x in tensors:
        if x is not None:
            _check_storage("a tensor", layout_of(x), x.storage_offset(), x.untyped_storage().nbytes())  # type: ignore[arg-type]
        buffers.append(plan.given(None) if x is None else plan.given(layout_of(x), x.data_ptr()))
    returned = plan.filler(function(plan, buffers, *arguments))
    frame = array("q", [word_of(x) if isinstance(x, float) else x for x in plan.words])
    for step in plan.steps + plan.records * bool(tracing.active):
        step(frame, held)
    return returned(frame, held)


def cached_by_shape(
    function: Callable[[Any, Sequence[Shape]], _Result], options: Any, shapes: Sequence[Shape]
) -> _Result:
    """`function(options, shapes)`, for a pure function that returns nested tuples. It is traced like a program's.

    It is simply called for PyTorch's symbolic sizes, and for options that cannot be hashed.
    """
    if torch.compiler.is_compiling():
        return function(options, shapes)
    inputs, key = [size for shape in shapes for size in shape], (function, options, *map(len, shapes))
    if not backends.HAS_CPU_KERNELS or torch.SymInt in map(type, inputs):
        return function(options, shapes)
    if is_jit_tracing():  # whose sizes are tensors
        return function(options, [tuple(map(int, shape)) for shape in shapes])
    if not is_hashable(options):
        return function(options, shapes)
    result: _Result = _call(_Site(key, inputs, array("q", inputs).tobytes(), _record_pure, key), [])
    return result


def _record_pure(key: Any, _: Tensors, symbols: Iterator[Any], threads: int) -> tuple[Plan, Any]:
    function, options, *ranks = key
    return Plan(CPU, threads), function(options, [_next(symbols, rank) for rank in ranks])


@functools.cache
def _gpu_machine() -> Callable[[torch.device], Hashable]:
    from anystride.gpu.machine import machine_for  # which imports Triton

    return machine_for


def _next(symbols: Iterator[Any], count: int) -> Shape:
    return tuple([next(symbols) for _ in range(count)])


def device_of(tensors: Tensors) -> torch.device:
    return next((x.device for x in tensors if isinstance(x, torch.Tensor)), CPU)


def _check_storage(name: str, layout: Layout, offset: int, held: int) -> None:
    """Require memory behind a tensor. FSDP, for one, frees it in place."""
    needed = offset * layout.dtype.itemsize + layout.nbytes_spanned
    if needed > held and 0 not in layout.shape:
        raise RuntimeError(f"{name} reaches over {needed} bytes, but its storage has {held} bytes: was it freed?")
