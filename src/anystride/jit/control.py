"""Loops, branches and variables that exist at run time. Python's own are unrolled while the kernel is written."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from anystride.jit.function import builder, current
from anystride.jit.values import Index, Number, Value, lift


class Var:
    """A value that loops and branches may update. It lives in a register."""

    def __init__(self, initial: Number) -> None:
        first = lift(initial)
        self._dtype, self._lanes = first.dtype, first.lanes
        self._slot = current().prologue.alloca(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Number) -> None:
        builder().store(lift(new, self._dtype, self._lanes).ir, self._slot)

    def __float__(self) -> float:
        raise TypeError("a Var is not a number: use its `.value`")


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """Run the block for as long as `condition()` holds."""
    b = builder()
    test, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    b.cbranch(condition().ir, body, after)
    b.position_at_end(body)
    yield
    b.branch(test)
    b.position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Like `range` with a positive step. The body is written once, so it must not `break`."""
    counter = Var(start)
    with repeat(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = Value(builder().add(index.ir, lift(step).ir, flags=["nsw"]))


def unravel(number: Value, rank: Index, size_of: Callable[[Value], Value]) -> Iterator[tuple[Value, Value]]:
    """Loop over the axes, fastest first, and give each with the index along it of the point with this number."""
    rest = Var(number)
    for axis in loop(0, rank):
        size = size_of(axis)
        index, rest.value = rest.value % size, rest.value // size
        yield axis, index


class when(ExitStack):
    """Run the block if the condition holds."""

    def __init__(self, condition: Value) -> None:
        super().__init__()
        self._condition = condition

    def __enter__(self) -> "when":
        self.enter_context(builder().if_then(self._condition.ir))
        return self

    def __bool__(self) -> bool:
        raise TypeError("`if when(condition):` would always hold: write `with when(condition):`")


@contextmanager
def cases() -> Iterator[Callable[..., AbstractContextManager[None]]]:
    """Run the first block whose condition holds::

    with cases() as case:
        with case(stride == 1): ...
        with case(): ...  # otherwise
    """
    b = builder()
    end = b.append_basic_block()

    @contextmanager
    def case(condition: Number = True) -> Iterator[None]:
        body, rest = b.append_basic_block(), b.append_basic_block()
        b.cbranch(lift(condition).ir, body, rest)
        b.position_at_end(body)
        yield
        b.branch(end)
        b.position_at_end(rest)

    yield case
    b.branch(end)
    b.position_at_end(end)
