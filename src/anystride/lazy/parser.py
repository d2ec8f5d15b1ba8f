"""KeOps's formula strings, such as "Exp(-SqDist(x, y)) * b". They are parsed, with Python's precedence, never run."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from anystride.expr import algebra
from anystride.expr.graph import constant, spread
from anystride.lazy.tensor import LazyTensor
from anystride.lazy.variables import Source

MOST_CHARACTERS, MOST_NESTING = 20_000, 100

_TOKEN = re.compile(
    r"\s*(?:((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|([A-Za-z_]\w*)|(\*\*|[<>=!]=|[-+*/|<>()\[\],])|(\S))", re.ASCII
)
_ALIAS = re.compile(
    r"\s*(?:([A-Za-z_]\w*)\s*=)?\s*(Vi|Vj|Pm|Var)\s*\(((?:\s*\d{1,9}\s*,){0,2}\s*\d{1,9}\s*)\)\s*", re.ASCII
)
_KINDS = ("Vi", "Vj", "Pm")
_BINARY: dict[str, tuple[int, Callable[[Any, Any], Any], str]] = {
    "<": (1, operator.lt, "LessThan"),
    ">": (1, operator.gt, ""),
    "<=": (1, operator.le, "LessOrEqual"),
    ">=": (1, operator.ge, ""),
    "==": (1, operator.eq, "Equal"),
    "!=": (1, operator.ne, "NotEqual"),
    "|": (2, operator.or_, "Scalprod"),
    "+": (3, operator.add, "Add"),
    "-": (3, operator.sub, "Subtract"),
    "*": (4, operator.mul, "Mult"),
    "/": (4, operator.truediv, "Divide"),
    "**": (6, operator.pow, "Powf"),
}
"""Each operator's precedence, its meaning, and its name as a function if it has one."""
_EXPECTED = ("a list of integers", "an integer")
_SIGN = 5  # the precedence of a leading minus


def _nodes(build: Callable[..., Any]) -> Callable[..., LazyTensor]:
    return lambda x, *numbers: x._real("a function", lambda node: build(node, *numbers))


_complex = _nodes(algebra.deinterleave)


def _pairs(x: LazyTensor) -> LazyTensor:
    return x._derived((algebra.interleave(*x._parts),))


def _methods(names: str, signature: str) -> dict[str, tuple[str, Callable[..., Any]]]:
    return {name: (signature, getattr(LazyTensor, name.lower())) for name in names.split()}


FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    **_methods("Abs Acos Asin Atan Cos Erf Exp Floor Log Norm2 Normalize ReLU Rsqrt Sigmoid Sign Sin SinXDivX", "f"),
    **_methods("SqNorm2 Sqrt Square Step Tanh XLogX", "f"),
    **_methods("Sum Min Max ArgMin ArgMax", "f"),  # which are along D by default
    **_methods("Atan2 Concat MatVecMult SqDist TensorProd VecMatMult", "ff"),
    **_methods("Divergence Factorize Laplacian", "ff"),
    **_methods("Clamp Diff Grad IfElse Mod", "fff"),
    **_methods("Elem Round", "fn"),
    **{name: ("ff", combine) for _, combine, name in _BINARY.values() if name},
    "Minus": ("f", operator.neg),
    "Inv": ("f", lambda x: 1 / x),
    "Pow": ("fn", operator.pow),
    "ClampInt": ("fnn", LazyTensor.clamp),
    "IntCst": ("n", LazyTensor),
    "IntInv": ("n", lambda n: 1 / LazyTensor(n)),
    "RatCst": ("nn", lambda a, b: LazyTensor(a) / b),
    "Zero": ("n", lambda n: _nodes(lambda _: constant(0, n))(LazyTensor(0))),
    "Extract": ("fnn", LazyTensor.extract),
    "ExtractT": ("fnn", _nodes(algebra.embed)),
    "ElemT": ("fnn", _nodes(lambda x, width, place: algebra.embed(x, place, width))),
    "SumT": ("fn", _nodes(lambda x, width: spread(x, width) if x.width == 1 else algebra.embed(x, 0, 1))),
    "OneHot": ("fn", LazyTensor.one_hot),
    "WeightedSqDist": ("fff", lambda s, x, y: x.weightedsqdist(y, s)),
    **dict.fromkeys(
        ("WeightedSqNorm", "SqNormIso", "SqNormDiag", "SymSqNorm"), ("ff", lambda s, x: x.weightedsqnorm(s))
    ),
    "DiffClampInt": ("fnn", lambda x, low, high: (x >= low) * (x <= high)),
    "BSpline": ("ffn", LazyTensor.bspline),
    "GradMatrix": ("ff", LazyTensor.grad_matrix),
    "TraceOperator": ("ff", LazyTensor.trace_operator),
    "AutoFactorize": ("f", LazyTensor.auto_factorize),
    "TensorDot": ("ffllll?", LazyTensor.keops_tensordot),
    "Kron": ("ffll", LazyTensor.keops_kron),
    "ComplexReal": ("f", lambda x: _complex(x).real),
    "ComplexImag": ("f", lambda x: _complex(x).imag),
    "ComplexAbs": ("f", lambda x: _complex(x).abs()),
    "ComplexSquareAbs": ("f", lambda x: _complex(x).real ** 2 + _complex(x).imag ** 2),
    "ComplexAngle": ("f", lambda x: _complex(x).angle()),
    "Conj": ("f", lambda x: _pairs(_complex(x).conj())),
    "ComplexExp": ("f", lambda x: _pairs(_complex(x).exp())),
    "ComplexSum": ("f", lambda x: _pairs(_complex(x).sum(-1))),
    "ComplexSumT": ("fn", lambda x, width: _pairs(_complex(x)._each_part(lambda y: spread(y, width // 2)))),
    "ComplexExp1j": ("f", lambda x: _pairs(x.exp1j())),
    "Real2Complex": ("f", lambda x: _pairs(x.real2complex())),
    "Imag2Complex": ("f", lambda x: _pairs(x.imag2complex())),
    "ComplexRealScal": ("ff", lambda x, z: _pairs(x * _complex(z))),
    **{
        f"Complex{name}": ("ff", lambda a, b, combine=combine: _pairs(combine(_complex(a), _complex(b))))
        for _, combine, name in map(_BINARY.__getitem__, "+-*/")
    },
}
"""Each with its arguments: f for a formula, n for an integer, l for a list of integers, and ? for an optional list."""


def alias(text: str, position: int) -> tuple[str, tuple[int, int, int]]:
    """The name, and the position, width and kind, of "x = Vi(3)", "x = Vi(0, 3)" or "Var(0, 3, 0)"."""
    match = _ALIAS.fullmatch(text) if isinstance(text, str) and len(text) <= MOST_CHARACTERS else None
    numbers = tuple(map(int, match[3].split(","))) if match else ()
    if match is None or (len(numbers) == 3) != (match[2] == "Var"):
        raise ValueError(
            f"an alias is {text!r:.80}, but one like 'x = Vi(3)', 'y = Vj(1, 3)' or 'p = Pm(1)' is expected"
        )
    full = numbers if match[2] == "Var" else (*(position, *numbers)[-2:], _KINDS.index(match[2]))
    return match[1] or "", (full[0], full[1], full[2])


@functools.lru_cache(maxsize=256)
def parse(formulas: tuple[str, ...], aliases: tuple[str, ...]) -> tuple[list[LazyTensor], list[Source]]:
    """The formulas, on placeholders, and the placeholder of each alias."""
    variable = functools.cache(LazyTensor)
    names: dict[str, LazyTensor] = {}
    declared = [alias(text, position) for position, text in enumerate(aliases)]
    for name, described in declared:
        if name in names:
            raise ValueError(f"{name} has two aliases, but one is expected")
        names |= {name: variable(described)} if name else {}
    parsed = [_Parser(text, names, variable).formula() for text in formulas]
    return parsed, [variable(x)._parts[0].detail.source for _, x in declared]


class _Parser:
    def __init__(self, text: str, names: Mapping[str, LazyTensor], variable: Callable[[Any], LazyTensor]) -> None:
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"the formula has {len(text)} characters, but at most {MOST_CHARACTERS} are expected")
        self._text, self._names, self._next = text, names, 0
        found = [(x, x.lastindex or 0) for x in _TOKEN.finditer(text.rstrip())]
        self._tokens = [*((kind, x[kind], x.start(kind)) for x, kind in found), (0, "", len(text))]
        self._functions = FUNCTIONS | {
            "Var": ("nnn", lambda *numbers: variable(numbers)),
            **{name: ("nn", lambda *numbers, kind=n: variable((*numbers, kind))) for n, name in enumerate(_KINDS)},
        }

    def formula(self) -> LazyTensor:
        value = self._expression(0, 0)
        self._expect("", "an operator or the end")
        return self._applied(0, LazyTensor, value)  # type: ignore[no-any-return]

    def _fail(self, position: int, problem: str) -> NoReturn:
        near = self._text[max(position - 20, 0) : position + 20]
        raise ValueError(f"at position {position} of the formula, near {near!r}: {problem}") from None

    def _expect(self, wanted: str, described: str = "") -> None:
        if self._tokens[self._next][1] != wanted:
            self._unexpected(self._next, described or repr(wanted))
        self._next += 1

    def _unexpected(self, token: int, expected: str) -> NoReturn:
        _, text, position = self._tokens[token]
        self._fail(position, f"there is {repr(text) if text else 'nothing'}, but {expected} is expected")

    def _applied(self, position: int, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            self._fail(position, str(error))

    def _expression(self, least: int, depth: int) -> Any:
        """A formula; or a number or a list, where one stands alone."""
        value = self._operand(depth)
        while (sign := self._tokens[self._next][1]) in _BINARY and _BINARY[sign][0] >= least:
            position, (precedence, combine, _) = self._tokens[self._next][2], _BINARY[sign]
            self._next += 1
            right = self._expression(_SIGN if sign == "**" else precedence + 1, depth + 1)
            value = self._applied(position, combine, self._applied(position, LazyTensor, value), right)
        return value

    def _operand(self, depth: int) -> Any:
        kind, text, position = self._tokens[self._next]
        if depth > MOST_NESTING:
            self._fail(position, f"it is nested too deeply: at most {MOST_NESTING} levels are expected")
        self._next += 1
        if kind == 1:
            return int(text) if text.isdigit() and len(text) < 19 else float(text)
        if text in ("-", "+"):
            operand = self._expression(_SIGN, depth + 1)
            return self._applied(position, operator.neg, operand) if text == "-" else operand
        if text == "(":
            value = self._expression(0, depth + 1)
            self._expect(")")
            return value
        if text == "[":
            return self._arguments("]", depth)
        if kind != 2:
            self._unexpected(self._next - 1, "a name, a number or '('")
        if self._tokens[self._next][1] != "(":
            return self._names[text] if text in self._names else self._fail(position, f"{text} has no alias")
        self._next += 1
        if text not in self._functions and text != "Ind":
            self._fail(position, f"{text} is not a known function")
        return self._applied(position, self._call, text, self._arguments(")", depth))

    def _arguments(self, closing: str, depth: int) -> list[Any]:
        arguments: list[Any] = []
        while self._tokens[self._next][1] != closing:
            if arguments:
                self._expect(",", f"',' or {closing!r}")
            arguments.append(self._expression(0, depth + 1))
        self._next += 1
        return arguments

    def _call(self, name: str, arguments: Sequence[Any]) -> Any:
        signature, function = ("n" * len(arguments), lambda *x: list(x)) if name == "Ind" else self._functions[name]
        required = len(signature.rstrip("?"))
        if not required <= len(arguments) <= len(signature):
            raise TypeError(f"{name} is given {len(arguments)} arguments, but {required} are expected")
        for number, (kind, x) in enumerate(zip(signature, arguments, strict=False)):
            integers = [x] if kind == "n" else x if isinstance(x, list) else [None]
            if kind != "f" and not all(isinstance(n, int) for n in integers):
                raise TypeError(f"argument {number + 1} of {name} is expected to be {_EXPECTED[kind == 'n']}")
        return function(*(LazyTensor(x) if kind == "f" else x for kind, x in zip(signature, arguments, strict=False)))
