"""Each public reduction in terms of the operator, and the keywords that they share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.layouts import Shape
from anystride.core.operands import check_operands, check_writable, compute_type, flag
from anystride.core.operators import unwatched
from anystride.expr.algebra import concat, interleave
from anystride.expr.graph import cached_text, constant, from_text, spread, to_text
from anystride.lazy.autograd import reduce
from anystride.lazy.picks import pick
from anystride.lazy.problem import Settings
from anystride.lazy.ranges import as_tensors
from anystride.lazy.variables import Bound

SELECTIONS = {
    "min": (1, "value"),
    "max": (-1, "value"),
    "argmin": (1, "index"),
    "argmax": (-1, "index"),
    "min_argmin": (1, "both"),
    "max_argmax": (-1, "both"),
    "Kmin": (1, "value"),
    "argKmin": (1, "index"),
    "Kmin_argKmin": (1, "both"),
}
"""The sign with which each looks for the least, and what it returns."""

_KEYWORDS = ("ranges", "out", "backend", "dtype_acc", "use_double_acc", "sum_scheme")
_TUNING = ("device_id", "enable_chunks", "rec_multVar_highdim", "use_fast_math", "optional_flags", "dtype", "cuda_type")
_KEOPS_BACKENDS = re.compile(r"auto|CPU|GPU(_[12]D)?(_host|_device)?")
_SCHEMES = ("auto", "direct_sum", "block_sum", "kahan_scheme")


def reduction_named(name: object, weighted: bool) -> str:
    """Ours for one of KeOps's, such as "LogSumExp" or "Min_ArgMin"."""
    names = {x.lower().replace("_", ""): x for x in ("sum", "logsumexp", "sumsoftmaxweight", *SELECTIONS)}
    key = str(name).lower().replace("_", "")
    found = (names | {"softmax": "sumsoftmaxweight", "logsumexpweight": "logsumexp"}).get(key)
    if found is None:
        raise ValueError(f"reduction_op is {name!r}, but one of {list(names.values())} is expected")
    if key != "logsumexp" and weighted != (found in ("sumsoftmaxweight", "logsumexp")):
        given, expected = ("a", "none") if weighted else ("no", "one")
        raise ValueError(f"{name} is given {given} second formula, but {expected} is expected")
    return found


class Options(NamedTuple):
    ranges: tuple[Tensor, ...] = ()
    out: Any = None
    double: bool = False
    """Whether to compute in float64."""
    backend: str | None = None

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Options":
        for name in keywords:
            if name not in _KEYWORDS and name not in _TUNING:
                raise TypeError(f"{name} is given, but a reduction has no such keyword")
        accumulator = str(keywords.get("dtype_acc", "auto")).removeprefix("torch.")
        scheme = keywords.get("sum_scheme", "auto")
        if accumulator not in ("auto", "float16", "bfloat16", "float32", "float64"):
            raise ValueError(f"dtype_acc is {accumulator!r}, but 'auto' or a floating dtype is expected")
        if scheme not in _SCHEMES:
            raise ValueError(f"sum_scheme is {scheme!r}, but one of {_SCHEMES} is expected")
        ranges, backend = keywords.get("ranges"), keywords.get("backend")
        double = keywords.get("use_double_acc") is not None and flag("use_double_acc", keywords["use_double_acc"])
        return Options(
            () if ranges is None or (isinstance(ranges, tuple) and not ranges) else as_tensors(ranges),
            keywords.get("out"),
            double or accumulator == "float64" or scheme == "kahan_scheme",
            None if isinstance(backend, str) and _KEOPS_BACKENDS.fullmatch(backend) else backend,
        )


@cached_text
def _rewritten(text: str, count: int, reduction: str) -> str:
    """The operator's formulas for a reduction of these, which have `count` leaves."""
    f, *others = from_text(text)
    second = others[0] if others else constant(1)
    width = max(f.width, second.width)
    if reduction == "complex sum":
        roots = [interleave(f, second)]
    elif reduction == "logsumexp":
        roots = [spread(f, width), second]
    elif reduction == "average":
        roots = [f if f.width == 1 else concat(f, f), concat(constant(1, f.width), spread(second, width))]
    else:  # The greatest values are the least of the negated formula.
        roots = [-f]
    return to_text(roots, range(count))[0]


class Call:
    """Reductions of some bound formulas over i (0), over j (1), or over neither (None)."""

    def __init__(self, bound: Bound, side: int | None, options: Options) -> None:
        self._bound, self._ranges = bound, options.ranges
        self._reduced: Shape = () if side is None else (len(bound.sizes) - 2 + side,)
        self._backend = backends.choose(options.backend, bound.leaves[-1].device)
        if options.ranges and any(x.shape[-3] > 1 and x.shape[-2] > 1 for x in bound.leaves):
            raise ValueError("ranges are given, but then no variable is expected to vary along both i and j")

    def total(self, leaves: Sequence[Tensor] | None = None) -> Tensor:
        """The sum of one formula, or of a complex one's two parts. Other leaves may stand in for the bound ones."""
        if len(self._bound.widths) == 1:
            return self._run(None, "sum", self._bound.dtype, leaves=leaves)[0]
        pairs = self._run("complex sum", "sum", compute_type(self._bound.dtype))[0]
        return torch.view_as_complex(pairs.unflatten(-1, (pairs.shape[-1] // 2, 2)))

    def no_columns(self) -> Tensor:
        """A sum of width 0. It is cut from a sum over no pairs, so that it has a sum's shape, dtype and derivatives."""
        bound, (axis,) = self._bound, self._reduced
        leaves = [x if x.shape[axis] == 1 else x.narrow(axis, 0, 0) for x in bound.leaves]
        empty = bound._replace(leaves=leaves, sizes=(*bound.sizes[:axis], 0, *bound.sizes[axis + 1 :]))
        return Call(empty, axis - len(bound.sizes) + 2, Options(backend=self._backend)).total()[..., :0]

    def log_sum_exp(self) -> Tensor:
        row_sum, row_max = self._run("logsumexp", "softmax", self._bound.compute_dtype)
        return torch.where(row_max.isposinf(), row_max, row_max + row_sum.log()).to(self._bound.dtype)

    def softmax_average(self) -> Tensor:
        averages = self._run("average", "average", self._bound.compute_dtype)[0][..., self._bound.widths[0] :]
        return averages.to(self._bound.dtype, copy=True, memory_format=torch.contiguous_format)

    def selection(self, name: str, keep: int) -> Tensor | tuple[Tensor, Tensor]:
        (width,), leaves, (sign, wanted) = self._bound.widths, self._bound.leaves, SELECTIONS[name]
        size = self._bound.sizes[self._reduced[0]]
        if "K" in name and not 1 <= keep <= size:
            raise ValueError(f"K is {keep}, but one from 1 to the {size} entries reduced is expected")
        count, watched, kind = int(keep), not unwatched(leaves), "least" if "K" in name else "min"
        detached = [x.detach() for x in leaves] if watched else leaves
        values, places = self._run("negated" if sign < 0 else None, kind, self._bound.dtype, count, detached)
        values, indices = -values if sign < 0 else values, places.clamp(min=0)
        if wanted != "index" and size and watched:
            absent = places < 0
            values = torch.where(absent, values, self._at(indices, absent, count))
        if "K" in name and width > 1:
            values, indices = (x.unflatten(-1, (count, width)) for x in (values, indices))
        return values if wanted == "value" else indices if wanted == "index" else (values, indices)

    def _at(self, indices: Tensor, absent: Tensor, count: int) -> Tensor:
        """The formula at these indices, so that derivatives need no second pass over all pairs."""
        bound, (axis,), (*batch, rows, picks) = self._bound, self._reduced, indices.shape
        leaves = []
        for x in bound.leaves:
            x = x if axis == len(batch) + 1 else x.transpose(-3, -2)
            x = pick(x, indices) if x.shape[-2] > 1 else x
            # Where ranges leave no entry, the pair that stands in must not send back even a NaN.
            leaves.append(torch.where(absent[..., None], x.detach(), x) if self._ranges else x)
        sizes, (width,) = (*batch, rows, picks), bound.widths
        settings = Settings(bound.text, "sum", 1, sizes, (), (), bound.compute_dtype, bound.dtype, self._backend)
        whole = reduce(leaves, (), settings)[0]
        # Each pick keeps its own component. That is `diagonal`, whose backward Inductor miscompiles in PyTorch 2.11.
        return whole.reshape(*batch, rows, count, width**2)[..., :: width + 1].flatten(-2)

    def _run(
        self, rewrite: str | None, kind: str, dtype: torch.dtype, keep: int = 1, leaves: Sequence[Tensor] | None = None
    ) -> Sequence[Tensor]:
        bound, reduced = self._bound, self._reduced
        text = bound.text if rewrite is None else _rewritten(bound.text, len(bound.leaves), rewrite)
        settings = Settings(text, kind, keep, bound.sizes, reduced, (), bound.compute_dtype, dtype, self._backend)
        results = reduce(leaves or bound.leaves, self._ranges, settings)
        return [x.squeeze(reduced[0]) for x in results] if reduced else results


def check_out(out: object, bound: Bound, name: str, side: int | None, keep: int, last: Shape | None) -> None:
    """`last` has the result's sizes after M or N, where they don't follow from the formula."""
    check_operands({"the variables": bound.leaves[-1], "out": out})
    assert isinstance(out, Tensor) and side is not None
    wanted, width = SELECTIONS.get(name, (1, "value"))[1], max(bound.widths)
    if wanted == "both":
        raise TypeError("out is given, but this reduction has two results")
    if last is None:
        last = (width,) if "K" not in name else (keep, width) if width > 1 else (keep,)
    shape, dtype = (*bound.sizes[:-2], bound.sizes[-1 - side], *last), torch.int64 if wanted == "index" else bound.dtype
    if name == "sum" and len(bound.widths) > 1:
        dtype = torch.promote_types(dtype, torch.complex64)
    if tuple(out.shape) != shape or out.dtype != dtype:
        raise ValueError(f"out is {out.dtype} of shape {tuple(out.shape)}, but {dtype} of shape {shape} is expected")
    if out.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling() and out.is_leaf:
        raise ValueError("out is a leaf that requires a gradient, but a tensor that may be overwritten is expected")
    if out.numel():
        check_writable("out", out, {f"variable {n}": x for n, x in enumerate(bound.leaves)})
