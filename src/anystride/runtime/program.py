"""One cache for all that is decided from sizes and strides."""

import functools
import os
import threading
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from anystride.core import backends
from anystride.core.allocation import CPU
from anystride.core.layouts import Layout, Shape, layout_of
from anystride.core.operands import is_hashable
from anystride.core.operators import Tensors, is_jit_tracing
from anystride.core.plan import Buffers, Plan, Step
from anystride.core.symbolic import Real, Symbol, Trace
from anystride.jit.target import selected
from anystride.runtime.evaluator import HEADER, Diverged, Tree, word_of

_Settings = TypeVar("_Settings", bound=Any)
_Result = TypeVar("_Result")
_Recorder: TypeAlias = Callable[..., tuple[Plan, Any]]

_MOST_BYTES = 24 << 20  # of traces, at which all are forgotten
_trees: dict[Hashable, Tree] = {}
_lock = threading.RLock()
_bytes = 0
traces = 0
"""How often a planning function has run."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def forget() -> None:
    """Drop every trace."""
    global _bytes
    with _lock:
        _trees.clear()
        _bytes = 0


def _call(key: Hashable, inputs: Sequence[Any], tensors: list[Any], record: _Recorder, *arguments: Any) -> Any:
    """Run the plan that holds for these inputs. If there is none, `record` makes it, from a symbol for each."""
    leaf, frame = tree.find(inputs) if (tree := _trees.get(key)) else (None, None)
    if leaf is None:
        leaf, frame = _traced(key, inputs, functools.partial(record, *arguments)).find(inputs)
    steps, returned = leaf
    for step in steps:
        step(frame, tensors)
    return returned(frame, tensors)


def _traced(key: Hashable, inputs: Sequence[Any], record: _Recorder) -> Tree:
    global _bytes, traces
    first = -HEADER - len(inputs)
    trace = Trace(first - 1)
    symbols = (Real(n) if type(x) is float else Symbol(trace, n, 0, x) for n, x in enumerate(inputs, first))
    plan, returned = record(symbols)
    leaf: tuple[Sequence[Step], Step] = plan.steps, plan.filler(returned)
    fresh = Tree("".join(["d" if type(x) is float else "q" for x in inputs]))
    with _lock:
        if _bytes > _MOST_BYTES:
            forget()
        tree = _trees.get(key, fresh)
        _bytes, traces = _bytes - tree.size, traces + 1
        try:
            tree.add(trace, plan.words, leaf)
        except Diverged:
            tree = fresh
            tree.add(trace, plan.words, leaf)
        _trees[key], _bytes = tree, _bytes + tree.size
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
        self._latest: tuple[Any, list[Any], list[Any]] = self, [], []

    def __call__(self, tensors: Tensors, settings: _Settings = None) -> Any:  # type: ignore[assignment]
        latest, fixed, varying = self._latest
        if settings is not latest:
            _, fixed, varying = self._latest = settings, *self._split(settings)
        key, inputs = fixed.copy(), varying.copy()
        for x in tensors:
            if x is None:
                key.append(None)
            else:
                dtype, strides = x.dtype, x.stride()
                key += dtype, len(strides), x.is_neg(), dtype.is_complex and x.is_conj()
                inputs += x.shape
                inputs += strides
                inputs += x.data_ptr(), x.storage_offset(), x.untyped_storage().nbytes()
        if settings is None or settings.backend == "cpu":
            key += torch.get_num_threads(), selected()
        else:
            key.append(_gpu_machine()(_device(tensors)))
        return _call(tuple(key), inputs, list(tensors), self._record, tensors, settings)

    def _split(self, settings: Any) -> tuple[list[Any], list[Any]]:
        """What the settings add to the key, and to the inputs."""
        if not self._run_time:
            return [self, settings], []
        key = [*settings, self]
        inputs: list[Any] = []
        for place in map(settings._fields.index, self._run_time):
            setting = settings[place]
            key[place] = len(setting) if type(setting) is tuple else type(setting)
            inputs += setting if type(setting) is tuple else () if setting is None else (setting,)
        return key, inputs

    def _record(self, tensors: Tensors, settings: Any, symbols: Iterator[Any]) -> tuple[Plan, Any]:
        for name in self._run_time:
            if (setting := getattr(settings, name)) is not None:
                symbol = _next(symbols, len(setting)) if type(setting) is tuple else next(symbols)
                settings = settings._replace(**{name: symbol})
        plan, buffers = Plan(_device(tensors), torch.get_num_threads()), []
        for x in tensors:
            if x is None:
                buffers.append(plan.given(None))
                continue
            layout = Layout(_next(symbols, x.ndim), _next(symbols, x.ndim), x.dtype, x.is_neg(), x.is_conj())
            address, offset, held = _next(symbols, 3)
            _check_storage(self._names.get(len(buffers), "a tensor"), layout, offset, held)
            buffers.append(plan.given(layout, address))
        return plan, self._function(plan, buffers, settings)


def run_once(function: Callable[..., Any], tensors: Tensors, *arguments: Any) -> Any:
    """Plan and run `function(plan, buffers, *arguments)` with no trace, for a plan that rests on a tensor's values."""
    plan, buffers, held = Plan(_device(tensors), torch.get_num_threads()), [], list(tensors)
    for x in tensors:
        if x is not None:
            _check_storage("a tensor", layout_of(x), x.storage_offset(), x.untyped_storage().nbytes())  # type: ignore[arg-type]
        buffers.append(plan.given(None) if x is None else plan.given(layout_of(x), x.data_ptr()))
    returned = plan.filler(function(plan, buffers, *arguments))
    frame = array("q", [word_of(x) if isinstance(x, float) else x for x in plan.words])
    for step in plan.steps:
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
    result: _Result = _call(key, inputs, [], _record_pure, function, options, shapes)
    return result


def _record_pure(
    function: Callable[..., Any], options: Any, shapes: Sequence[Shape], symbols: Iterator[Any]
) -> tuple[Plan, Any]:
    return Plan(CPU, 1), function(options, [_next(symbols, len(shape)) for shape in shapes])


@functools.cache
def _gpu_machine() -> Callable[[torch.device], Hashable]:
    from anystride.gpu.machine import machine_for  # which imports Triton

    return machine_for


def _next(symbols: Iterator[Any], count: int) -> Shape:
    return tuple([next(symbols) for _ in range(count)])


def _device(tensors: Tensors) -> torch.device:
    return next((x.device for x in tensors if x is not None), CPU)


def _check_storage(name: str, layout: Layout, offset: int, held: int) -> None:
    """Require memory behind a tensor. FSDP, for one, frees it in place."""
    needed = offset * layout.dtype.itemsize + layout.nbytes_spanned
    if needed > held and 0 not in layout.shape:
        raise RuntimeError(f"{name} reaches over {needed} bytes, but its storage has {held} bytes: was it freed?")
