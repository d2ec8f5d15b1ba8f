"""A mod as Triton functions, which the kernels take as constants.

Each has the parameters `score, gradient, at, tensors, numbers, real`. `at` holds the leaves from the batch's index on.
Every value is a tile with size 1 along what it does not depend on, so broadcasting does the hoisting. Faults are not
reported, since that would wait for the device.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import triton.language as tl

from anystride.attention.mods import SUMS, Leaf, Mod, gradient_terms, leaves
from anystride.expr.gpu.emitter import compiled, definition
from anystride.expr.graph import Node, ordered
from anystride.expr.typed import LARGEST, ROWS, offset
from anystride.gpu.language import converted, on_gpu
from anystride.gpu.views import View

_PARAMETERS = "score, gradient, at, tensors, numbers, real: tl.constexpr"
_LEAVES = {Leaf.SCORE: "score", Leaf.GRADIENT: "gradient"}
_BY_TYPE = "div", "pow", "atan2", "fmod"  # whose functions do not widen one argument to the other's type
_HALF, _TAG = 1 << 32, (1 << 40) + 1
_LARGEST, _ON_DEVICE_TAG = tl.constexpr(LARGEST), tl.constexpr(_TAG)


def words_of(numbers: Sequence[int]) -> tuple[int, ...]:
    """Two for each number. All are large and odd, since Triton compiles anew for 1, multiples of 16 and small ones."""
    return tuple([2 * half + _TAG for n in numbers for half in (n // _HALF, n % _HALF)])


@on_gpu
def number(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.zeros((1, 1), tl.int64) + ((high - _ON_DEVICE_TAG) << 31) + ((low - _ON_DEVICE_TAG) >> 1)


@on_gpu
def element(view: View, offsets: tl.tensor, real: tl.constexpr) -> tl.tensor:
    x = tl.load(view.pointer + offsets)
    if view.pointer.dtype.element_ty == tl.int1:
        x = x != 0
    elif x.dtype.is_floating():
        if x.dtype != tl.float64:
            x = converted(x, real)
    else:
        x = x.to(tl.int64)
    if view.negated is not None:
        x = -x
    return x


@on_gpu
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype.is_floating() and not dtype.is_floating():
        x = tl.where(x > -_LARGEST, tl.where(x < _LARGEST, x, _LARGEST), -_LARGEST)
    return x.to(dtype)


@on_gpu
def narrowed(x: tl.tensor, real: tl.constexpr) -> tl.tensor:
    if x.dtype.is_floating():
        x = x.to(real)
    return x


@on_gpu
def add(view: View, offsets: tl.tensor, terms: tl.tensor) -> None:
    """Terms for one element are summed within the tile first. Between programs only an atomic will do."""
    if offsets.shape[0] == 1:
        terms = tl.sum(terms, 0)[None, :]
    if offsets.shape[1] == 1:
        terms = tl.sum(terms, 1)[:, None]
    tl.atomic_add(view.pointer + offsets, terms.to(view.pointer.dtype.element_ty), terms != 0, sem="relaxed")


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Node, str] = {}

    def name(self, root: Node) -> str:
        for node in ordered([root], self._names):
            text = self._expression(node)
            self._names[node] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[node]} = {text}")
        return self._names[root]

    def _expression(self, node: Node) -> str:
        op, detail, arguments = node.op, node.detail, [self._names[x] for x in node.arguments]
        if op == "leaf":
            return _LEAVES.get(detail) or f"at[{int(detail) - Leaf.BATCH}]"
        if op == "constant":
            return f"tl.full((1, 1), float('{float(detail)!r}'), real)"
        if op in ("integer", "double", "real"):
            word = f"number(numbers[{2 * int(detail)}], numbers[{2 * int(detail) + 1}])"
            return word if op == "integer" else f"{word}.to(tl.float64, bitcast=True){'.to(real)' * (op == 'real')}"
        if op in ("size", "stride"):
            place = 2 * int(detail[1]) + (op == "stride")
            return f"tl.zeros((1, 1), tl.int64) + tensors[{int(detail[0])}].strides[{place}]"
        if op == "load":
            return f"element(tensors[{int(detail)}], {self.name(offset(detail, node.arguments))}, real)"
        if op == "cast":
            return f"cast({arguments[0]}, {_DTYPES[detail]})"
        if op in _BY_TYPE:
            arguments = [f"({arguments[n]} + tl.zeros_like({arguments[1 - n]}))" for n in range(2)]
        return ROWS[op].triton.format(*arguments)

    def compiled(self) -> Any:
        # Triton tells functions apart by name.
        name = "mod_" + hashlib.sha256(repr(self.lines).encode()).hexdigest()[:16]
        helpers = {"number": number, "element": element, "cast": cast, "narrowed": narrowed, "add": add}
        return compiled(definition(name, _PARAMETERS, self.lines), [name], **helpers)[0]


_DTYPES = {"real": "real", **{name: f"tl.{name}" for name in ("int32", "int64", "float32", "float64")}}


@functools.lru_cache(maxsize=256)
def values_of(text: str, with_slope: bool) -> Any:
    """Gives the mod's value, and its slope if asked."""
    source, mod = _Source(), Mod.of(text)
    value, slope = source.name(mod.value), source.name(mod.slope if with_slope else mod.value)
    source.lines.append(f"return narrowed({value}, real), narrowed({slope}, real)")
    return source.compiled()


@functools.lru_cache(maxsize=256)
def gradients_of(text: str, slots: tuple[int, ...]) -> Any:
    """Adds to the gradients of these captured tensors."""
    source, mod, given = _Source(), Mod.of(text), leaves()
    for load, term in gradient_terms(mod.value, mod.loads(slots)).items():
        offsets = source.name(offset(SUMS + load.detail, (given[Leaf.SPLIT], *load.arguments)))
        terms = source.name(term)
        source.lines.append(f"add(tensors[{SUMS + load.detail}], {offsets}, {terms})")
    source.lines.append("return")
    return source.compiled()
