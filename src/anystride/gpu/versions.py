"""What older releases of Triton need before they compile our kernels. It goes when they are no longer supported."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction


def mend_nested_tuples() -> None:
    """Correct two faults of the compiler before 3.9. Code that they do not touch compiles as before."""
    if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
        return
    type_of, deserialize = tl.core._type_for_tuple_values, ASTFunction.deserialize

    def type_with_none(values: Sequence[Any], fields: Any = None) -> Any:
        """Or `view is None` raises where a field of the view is None."""
        return type_of([tl.constexpr(None) if x is None else x for x in values], fields)

    def retyped(value: Any) -> Any:
        """Or a tuple's type may say None for a constant deep inside it, and a loop then finds None there."""
        if isinstance(value, tl.tuple):
            value.type = type_with_none(list(map(retyped, value.values)), value.type.fields)
        return value

    tl.core._type_for_tuple_values = type_with_none
    ASTFunction.deserialize = lambda *arguments: retyped(deserialize(*arguments))


class Constants:
    """A named tuple of constants. Triton 3.6 loses track of one unless it is marked, and takes real tuples apart."""

    def __init__(self, given: Any) -> None:
        self._given = given
        for name, value in given._asdict().items():
            setattr(self, name, tl.constexpr(Constants(value) if isinstance(value, tuple) else value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._given == other._given

    def __hash__(self) -> int:
        return hash(self._given)

    def __repr__(self) -> str:
        return repr(self._given)
