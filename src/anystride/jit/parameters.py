"""The types of a kernel's parameters. Each says what a plan passes for it, and what the kernel receives.

=============  =========================================  ==========================================================
Annotation     The plan passes                            The kernel receives
=============  =========================================  ==========================================================
Int, Flag      an integer, a truth value                  a `Value`
Float          a float                                    a `Value` of the dtype computed in
Coordinate     an integer, or arithmetic on a grid's      its `Value` in this program
Input, Output  a `Buffer` of up to three axes             an `Operand`, which can load or store a block
Direct         the same                                   an `Operand` that can only be viewed
Following      the same                                   the next program's block, to prefetch if it is `present`
Maybe...       the same, or None                          the same, with `present` true or false
MaybeCached    the same, or None                          an output that it prefetches, which is never streamed
Tile           a `Scratch`, which is a shape              a `View` of memory that belongs to the thread
Table          rows of integers                           a `View` of them
Inputs         a list of buffers                          a function from a position to an `Operand`
Tensors        a list of buffers of any rank, or None     a table from which `Strided` reaches single elements
a dataclass    a mapping or an object with its fields     the dataclass
=============  =========================================  ==========================================================

Arguments reach the kernel as 64-bit words. A kind writes its words when it is bound, and emits the code to read them.
"""

import dataclasses
import enum
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

import torch

from anystride.core import symbolic
from anystride.core.layouts import padded
from anystride.core.plan import Buffer, Plan
from anystride.jit import pairs, strided, transfer
from anystride.jit.control import Var, loop
from anystride.jit.function import computed_in
from anystride.jit.grid import Affine, Grid
from anystride.jit.operands import Operand
from anystride.jit.scratch import Scratch
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, minimum, where
from anystride.jit.views import View, bounds_of, local

MAX_AXES = 64  # of more than one program each, which no 64-bit count of programs can exceed
MAX_COORDINATES = 256
STREAMED_BYTES = 48 << 20
"""A result this large would leave the caches before anything read it, so its old lines need not be fetched."""

_INTEGERS = int, symbolic.Symbol


class Added(NamedTuple):
    """For an `Output` whose `store` is to add to what is there."""

    buffer: Buffer


class Paired(NamedTuple):
    """For an `Input` whose `load` is to write the paired format. It is `native` if it holds bfloat16."""

    buffer: Buffer


@dataclass
class Binding:
    """A launch whose arguments are being written."""

    plan: Plan
    grid: Grid
    dtype: torch.dtype
    target: Target
    scratch_bytes: int = 0
    moving: list[Affine] = dataclasses.field(default_factory=lambda: [Affine(0)])
    """The coordinates that depend on the program, after one that stands for all the others."""


@dataclass(frozen=True)
class ProgramId:
    """The place in the grid at which arguments are being read."""

    frame: View
    scratch: Value
    coordinates: View
    rank: Value
    sizes: View
    continues: Value
    """Whether this thread will run the next program too."""
    steps: View
    """For each of `Binding.moving`, a row with its step along each axis."""
    distances: View | None = None

    def distance(self, row: Value) -> Value:
        """How far a coordinate has moved from its value in the first program."""
        if self.distances is not None:
            return self.distances.get(row)
        total = Var(0)
        for axis in loop(0, self.rank):
            total.value += self.coordinates.get(axis) * self.steps.get(row, axis)
        return total.value

    def with_distances(self, count: Value) -> "ProgramId":
        """A kernel may have dozens of coordinates. A loop for each would be a fifth of its time to compile."""
        distances = local(torch.int64, MAX_COORDINATES)
        for row in loop(0, count):
            distances.set(row, self.distance(row))
        return replace(self, distances=distances)

    def following(self) -> "ProgramId":
        coordinates, carried = local(torch.int64, MAX_AXES), Var(1)
        for axis in loop(0, self.rank):
            index = self.coordinates.get(axis) + carried.value
            wraps = index == self.sizes.get(axis)
            coordinates.set(axis, where(wraps, 0, index))
            carried.value = wraps.to(torch.int64)
        return replace(self, coordinates=coordinates, distances=None)


class Kind:
    words: int = 1
    takes: ClassVar[tuple[type, ...]]
    expected: ClassVar[str]

    def check(self, name: str, argument: object) -> None:
        if not isinstance(argument, self.takes):
            raise TypeError(f"{name} is {argument!r}, but {self.expected} is expected")

    def write(self, binding: Binding, argument: Any) -> Sequence[Any]:
        return [argument]

    def read(self, program: ProgramId, words: View) -> Any:
        return words.get(0)


class _Int(Kind):
    takes, expected = _INTEGERS, "an integer that is the same in all programs, unlike a Coordinate,"


class _Flag(Kind):
    takes, expected = (bool,), "a truth value"

    def read(self, program: ProgramId, words: View) -> Value:
        return words.get(0) != 0


class _Float(Kind):
    takes, expected = (float, symbolic.Real), "a float"

    def read(self, program: ProgramId, words: View) -> Value:
        return words.get(0).bits_as(torch.float64).to(computed_in())


class _Coordinate(Kind):
    words, takes, expected = 3, (*_INTEGERS, Affine), "an integer"

    def write(self, binding: Binding, argument: Any) -> Sequence[Any]:
        x = argument if isinstance(argument, Affine) else Affine(argument)
        if not x.steps:
            return x.start, 0, x.most
        if len(binding.moving) == MAX_COORDINATES:
            raise ValueError(f"a kernel's arguments are expected to hold fewer than {MAX_COORDINATES} coordinates")
        binding.moving.append(x)
        return x.start, len(binding.moving) - 1, x.most

    def read(self, program: ProgramId, words: View) -> Value:
        return minimum(words.get(0) + program.distance(words.get(1)), words.get(2))


class _Tile(Kind):
    words, takes, expected = 4, (Scratch,), "a Scratch"

    def write(self, binding: Binding, argument: Scratch) -> Sequence[Any]:
        strides = argument.strides(binding.dtype)
        offset, size = binding.scratch_bytes, argument.planes * strides[0]
        binding.scratch_bytes += size
        return offset, size, *strides

    def read(self, program: ProgramId, words: View) -> View:
        offset, size, plane, row = map(words.get, range(4))
        pointer = words.elsewhere(program.scratch + offset).pointer
        return View(pointer, (plane, row, computed_in().itemsize), bounds_of(pointer, size), computed_in())


class _Table(Kind):
    words, takes, expected = 2, (list,), "a list of rows"

    def write(self, binding: Binding, argument: Sequence[Sequence[int]]) -> Sequence[Any]:
        return binding.plan.place(*[word for row in argument for word in row]), 8 * len(argument and argument[0])

    def read(self, program: ProgramId, words: View) -> View:
        return replace(program.frame.at(words.get(0)), strides=(words.get(1), 8))


_Word = enum.IntEnum("_Word", "ADDRESS SIZE MOVER ADDS NATIVE PLANE ROW COLUMN OFFSET", start=0)


@dataclass
class _Operand(Kind):
    access: str
    optional: bool = False
    streams: bool = True
    words, takes, expected = _Word.OFFSET + _Coordinate.words, (Buffer,), "a Buffer"

    def check(self, name: str, argument: object) -> None:
        if argument is not None or not self.optional:
            wrapped = isinstance(argument, Added if self.access == "store" else Paired)
            super().check(name, argument.buffer if wrapped else argument)  # type: ignore[attr-defined]

    def write(self, binding: Binding, argument: Buffer | Added | Paired | None) -> Sequence[Any]:
        if argument is None:
            return binding.plan.place(0), *[0] * (_Word.OFFSET - 1), *_Coordinate().write(binding, 0)
        x, adds = argument if isinstance(argument, Buffer) else argument.buffer, isinstance(argument, Added)
        if len(x.strides) > 3 or x.dtype.is_complex or (x.negated and self.access in ("store", "view")):
            raise TypeError(f"a kernel is given {x}, but at most three real axes are expected, negated only if loaded")
        mover, dtype, target = -1, binding.dtype, binding.target
        if isinstance(argument, Paired):
            mover, dtype = pairs.loader(x.dtype, x.negated, target), torch.bfloat16
        elif self.access == "load":
            mover = transfer.loader(x.dtype, x.negated, dtype, target)
        elif self.access == "store":
            mover = transfer.storer(x.dtype, dtype, target, self.streams and not adds and x.nbytes >= STREAMED_BYTES)
        strides = [stride * x.dtype.itemsize for stride in padded(x.strides, 3, 0)]
        offset = _Coordinate().write(binding, x.offset * x.dtype.itemsize)
        return x.address, x.nbytes, mover, adds, x.dtype == dtype and not x.negated, *strides, *offset

    def read(self, program: ProgramId, words: View) -> Operand:
        tensor = words.elsewhere(program.frame.get(words.get(_Word.ADDRESS)))
        block = tensor.moved(_Coordinate().read(program, words.at(_Word.OFFSET)))
        strides = tuple(map(words.get, (_Word.PLANE, _Word.ROW, _Word.COLUMN)))
        bounds, flags = bounds_of(tensor.pointer, words.get(_Word.SIZE)), map(words.get, (_Word.ADDS, _Word.NATIVE))
        return Operand(block.pointer, strides, bounds, words.get(_Word.MOVER), *[flag != 0 for flag in flags])


class _Following(_Operand):
    """It is never loaded, so its `mover` says only whether it is `present`."""

    def read(self, program: ProgramId, words: View) -> Operand:
        return replace(super().read(program.following(), words), mover=program.continues.to(torch.int64))


class _Inputs(Kind):
    takes, expected, _each = (list,), "a list of buffers", _Operand("load")

    def write(self, binding: Binding, argument: Sequence[Buffer]) -> Sequence[Any]:
        return [binding.plan.place(*[word for x in argument for word in self._each.write(binding, x)])]

    def read(self, program: ProgramId, words: View) -> Callable[[Index], Operand]:
        return lambda n: self._each.read(program, program.frame.at(words.get(0) + n * self._each.words))


class _Tensors(Kind):
    words, takes, expected = 2, (list,), "a list of buffers"

    def write(self, binding: Binding, argument: Sequence[Buffer | None]) -> Sequence[Any]:
        length = strided.row_length(max([len(x.shape) for x in argument if x], default=0))
        start = len(binding.plan.words)
        for x in argument:
            binding.plan.place(*strided.row_of(x, len(binding.plan.words), length))
        return start, 8 * length

    def read(self, program: ProgramId, words: View) -> View:
        return _Table().read(program, words)


class Record(Kind):
    """The parameters of a function, or the fields of a dataclass. Those that are only keywords are constants."""

    def __init__(self, make: Callable[..., Any], names: Sequence[str]) -> None:
        annotations = typing.get_type_hints(make, include_extras=True)
        self._make, self._kinds = make, {name: _kind_of(name, annotations.get(name)) for name in names}
        self.words = sum(kind.words for kind in self._kinds.values())

    def check(self, name: str, argument: object) -> None:
        given = _fields_of(argument)
        if given.keys() != self._kinds.keys():
            missing, unknown = sorted(self._kinds.keys() - given), sorted(given.keys() - self._kinds)
            raise TypeError(f"{name} is given the wrong arguments: {missing} are missing, and {unknown} are unknown")
        for field, kind in self._kinds.items():
            kind.check(f"{name}.{field}", given[field])

    def write(self, binding: Binding, argument: object) -> Sequence[Any]:
        given = _fields_of(argument)
        return [word for name, kind in self._kinds.items() for word in kind.write(binding, given[name])]

    def read(self, program: ProgramId, words: View, **constants: object) -> Any:
        fields, position = {}, 0
        for name, kind in self._kinds.items():
            fields[name], position = kind.read(program, words.at(position)), position + kind.words
        return self._make(**fields, **constants)


def _fields_of(argument: object) -> Mapping[str, Any]:
    return argument if isinstance(argument, Mapping) else getattr(argument, "__dict__", {})


def _kind_of(name: str, annotation: Any) -> Kind:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return Record(annotation, [field.name for field in dataclasses.fields(annotation)])
    kind = getattr(annotation, "__metadata__", [None])[0]
    if not isinstance(kind, Kind):
        raise TypeError(f"the parameter {name} is annotated with {annotation}, but a kernel's type is expected")
    return kind


Int: TypeAlias = Annotated[Value, _Int()]
Flag: TypeAlias = Annotated[Value, _Flag()]
Float: TypeAlias = Annotated[Value, _Float()]
Coordinate: TypeAlias = Annotated[Value, _Coordinate()]
Tile: TypeAlias = Annotated[View, _Tile()]
Table: TypeAlias = Annotated[View, _Table()]
Tensors: TypeAlias = Annotated[View, _Tensors()]
Input: TypeAlias = Annotated[Operand, _Operand("load")]
Output: TypeAlias = Annotated[Operand, _Operand("store")]
Direct: TypeAlias = Annotated[Operand, _Operand("view")]
Following: TypeAlias = Annotated[Operand, _Following("ahead")]
MaybeInput: TypeAlias = Annotated[Operand, _Operand("load", optional=True)]
MaybeOutput: TypeAlias = Annotated[Operand, _Operand("store", optional=True)]
MaybeCached: TypeAlias = Annotated[Operand, _Operand("store", optional=True, streams=False)]
MaybeDirect: TypeAlias = Annotated[Operand, _Operand("view", optional=True)]
Inputs: TypeAlias = Annotated[Callable[[Index], Operand], _Inputs()]
