"""The variables of a user's formula, and their binding to the leaves of an operator's."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from anystride.core.allocation import CPU
from anystride.core.layouts import Shape, broadcast
from anystride.core.operands import (
    FLOATING,
    HALF,
    INTEGERS,
    REAL,
    autocast_type,
    check_operands,
    compute_type,
    refuse_jit_tracing,
)
from anystride.expr.algebra import extract
from anystride.expr.graph import Node, cached_text, from_text, leaf, ordered, substituted, to_text
from anystride.lazy.integers import EXACT_BELOW, exact_types

PARAMETER = 2
"""The kind of a variable that is indexed by neither i (0) nor j (1)."""
MOST_TENSORS, MOST_NODES, MOST_DEPTH = 32, 4000, 1000
_MOST_FILLED = 32


@dataclass(eq=False)
class Source:
    """A tensor of (..., M or 1, N or 1, D); or some numbers; or the position and kind of a later argument."""

    width: int
    tensor: Tensor | None = None
    numbers: tuple[float, ...] = ()
    position: int | None = None
    kind: int = PARAMETER
    whole: bool = False
    """Whether the numbers were given as integers."""

    @property
    def is_large(self) -> bool:
        """Whether float32 might round its integers."""
        return self.whole and max(map(abs, self.numbers)) >= EXACT_BELOW[torch.float32]


class Variable(NamedTuple):
    """The key of a leaf."""

    source: Source
    part: str = ""
    """Of a complex tensor: "real" or "imag"."""
    transposed: bool = False


def spaced(x: Tensor, kind: int) -> Tensor:
    """From (..., length, D), or a parameter's (..., D), to (..., M or 1, N or 1, D)."""
    return x.unsqueeze(-2 - kind) if kind != PARAMETER else (x if x.ndim else x[None])[..., None, None, :]


def given(placeholders: Sequence[Source], arguments: Sequence[object]) -> dict[Source, Tensor]:
    """Each placeholder's tensor among a call's arguments."""
    count = 1 + max([-1, *[source.position or 0 for source in placeholders]])
    if len(arguments) != count:
        raise TypeError(f"{len(arguments)} arguments are given, but {count} are expected")
    tensors = {}
    for source in placeholders:
        name, x = f"argument {source.position}", arguments[source.position or 0]
        if source.kind == PARAMETER and isinstance(x, numbers.Real):
            x = torch.tensor(float(x), dtype=torch.float64, device="cpu")
        check_operands({name: x})
        assert isinstance(x, Tensor)
        if x.is_complex():
            raise TypeError(f"{name} has dtype {x.dtype}, but a real one is expected")
        if (x.shape[-1] if x.ndim else 1) != source.width or (source.kind != PARAMETER and x.ndim < 2):
            expected = ("(..., M, {})", "(..., N, {})", "(..., {})")[source.kind].format(source.width)
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but {expected} is expected")
        while source.kind == PARAMETER and x.ndim > 1 and x.shape[0] == 1:  # which makes no batch
            x = x[0]
        tensors[source] = spaced(x, source.kind)
    return tensors


class Formulas:
    """The graph of one reduction, walked once. It has a complex formula's two parts, or a formula and its weight."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.roots, self.nodes = roots, ordered(roots)
        self.text, keys = to_text(roots, nodes=self.nodes)
        self.variables: list[Variable] = keys
        self.sources = [x.source for x in self.variables]


class Bound(NamedTuple):
    """Formulas in the operator's terms: a text, and a tensor of one rank for each of its leaves."""

    text: str
    widths: Sequence[int]
    """Of each formula."""
    leaves: Sequence[Tensor]
    variables: Sequence[Variable]
    """Of the first leaves. A last one holds the formulas' plain numbers, if they have any or have no tensor."""
    sizes: Shape
    dtype: torch.dtype
    """The result's real, floating dtype: the tensors', unless that would round the formula's integers."""
    compute_dtype: torch.dtype


def spanned(sizes: Shape, tensors: Mapping[Source, Tensor]) -> Shape:
    """A formula's sizes, once its placeholders have these tensors."""
    for source, x in tensors.items():
        own = tuple(x.shape[:-1])
        if (wider := broadcast(sizes, own)) is None:
            raise ValueError(f"argument {source.position} spans {own}, which does not fit the others' {sizes}")
        sizes = wider
    return sizes


def bind(formulas: Formulas, sizes: Shape, tensors: Mapping[Source, Tensor], double: bool) -> Bound:
    """`tensors` has the placeholders'. Numbers become a tensor, so that new values compile nothing."""
    refuse_jit_tracing("lazy reductions")
    nodes, text = formulas.nodes, formulas.text
    if len(nodes) > MOST_NODES:
        raise ValueError(f"the formula has {len(nodes)} operations, but at most {MOST_NODES} are expected")
    sizes = spanned(sizes, tensors)

    views: dict[Variable, Tensor] = {}
    plain: list[float] = []
    integers = False
    for variable in formulas.variables:
        source, part, transposed = variable
        if (view := tensors.get(source, source.tensor)) is not None:
            view = getattr(view, part) if part else view
            views[variable] = view.transpose(-3, -2) if transposed else view
            integers = integers or view.dtype in INTEGERS
        else:
            plain += source.numbers
            integers = integers or source.is_large
    if len(views) > MOST_TENSORS:
        raise ValueError(f"the formula has {len(views)} tensors, but at most {MOST_TENSORS} are expected")
    dtype, device = _common([*views.values(), *tensors.values()])
    if integers or (dtype in HALF and any(node.op == "argmin" for node in nodes)):
        large, dtype = exact_types(nodes, formulas.roots, views, dtype)
        double = double or large
    compute_dtype = torch.float64 if double else compute_type(dtype)

    rank = len(sizes) + 1
    leaves = [_placed(x, device, rank) for x in views.values()]
    if plain or not leaves:
        leaves.append(_numbers_on(device, plain or [0.0], compute_dtype).view(*[1] * (rank - 1), -1))
        text = with_numbers_last(text, tuple([x in views for x in formulas.variables]))
    return Bound(text, [root.width for root in formulas.roots], leaves, list(views), sizes, dtype, compute_dtype)


def _numbers_on(device: torch.device, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
    """A GPU is given a few as the arguments of kernels, since a CUDA graph cannot replay a copy from freed memory."""
    if device.type == "cuda" and len(numbers) <= _MOST_FILLED:
        return torch.stack([torch.full((), x, dtype=torch.float64, device=device) for x in numbers]).to(dtype)
    return torch.tensor(numbers, dtype=torch.float64, device=CPU).to(dtype).to(device, non_blocking=True)


def _placed(x: Tensor, device: torch.device, rank: int) -> Tensor:
    x = x if x.device == device else x.to(device, non_blocking=x.is_cpu)
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


@cached_text
def with_numbers_last(text: str, is_tensor: tuple[bool, ...]) -> str:
    """The leaves that aren't tensors become slices of one last leaf."""
    roots = from_text(text)
    widths = {x.detail: x.width for x in ordered(roots) if x.op == "leaf"}
    tensors = [n for n in range(len(is_tensor)) if is_tensor[n]]
    others = [n for n in range(len(is_tensor)) if not is_tensor[n]]
    *starts, count = itertools.accumulate([widths[n] for n in others], initial=0)
    slices = {n: extract(leaf("numbers", count), start, widths[n]) for n, start in zip(others, starts, strict=True)}
    return to_text(substituted(roots, lambda x: slices.get(x.detail, x)), tensors)[0]


def _common(tensors: Sequence[Tensor]) -> tuple[torch.dtype, torch.device]:
    """As in PyTorch, a single number has no say in either, unless there is nothing else."""
    kinds = [(x.dtype, x.device) for x in tensors]
    if kinds and kinds == kinds[:1] * len(kinds) and kinds[0][0] in FLOATING:
        return kinds[0]
    for x in tensors:
        if x.dtype not in REAL:
            raise TypeError(
                f"a variable has dtype {x.dtype}, but a floating, complex, integer or boolean one is expected"
            )
    deciding = [x for x in tensors if x.numel() != 1] or tensors
    device = check_operands({f"variable {n}": x for n, x in enumerate(deciding)}) if tensors else CPU
    dtypes = {x.dtype for x in deciding if x.dtype in FLOATING} or {x.dtype for x in tensors if x.dtype in FLOATING}
    if len(dtypes) > 1 and deciding is not tensors and not autocast_type(device.type):
        raise TypeError(f"the variables have the dtypes {sorted(map(str, dtypes))}, but one floating dtype is expected")
    return floating_type(tensors) or torch.get_default_dtype(), device


def floating_type(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """That of a formula on these real tensors, if any is floating."""
    floating = [x for x in tensors if x.dtype in FLOATING]
    dtypes = {x.dtype for x in floating if x.numel() != 1} or {x.dtype for x in floating}
    return next(iter(dtypes), None) if len(dtypes) < 2 else torch.float64 if torch.float64 in dtypes else torch.float32
