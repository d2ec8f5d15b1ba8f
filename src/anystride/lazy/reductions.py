"""Each public reduction in terms of the operator, and the keywords that they share."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.allocation import check_fits
from anystride.core.layouts import Shape
from anystride.core.operands import check_operands, check_writable, flag, summing_type
from anystride.core.operators import unwatched
from anystride.expr.algebra import concat, interleave
from anystride.expr.graph import Node, constant, spread, to_text
from anystride.lazy.autograd import reduce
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
    ranges: tuple[Tensor, ...]
    out: Any
    double: bool
    """Whether to compute in float64."""
    backend: str | None

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Options":
        for name in keywords.keys() - {
            "ranges",
            "out",
            "backend",
            "dtype_acc",
            "use_double_acc",
            "sum_scheme",
            *_TUNING,
        }:
            raise TypeError(f"{name} is given, but a reduction has no such keyword")
        accumulator = str(keywords.get("dtype_acc", "auto")).removeprefix("torch.")
        scheme = keywords.get("sum_scheme", "auto")
        if accumulator not in ("auto", "float16", "bfloat16", "float32", "float64"):
            raise ValueError(f"dtype_acc is {accumulator!r}, but 'auto' or a floating type is expected")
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


class Call:
    """Reductions of some bound formulas over i (0), over j (1), or over neither (None)."""

    def __init__(self, bound: Bound, side: int | None, options: Options) -> None:
        self._bound, self._ranges, numbers = bound, options.ranges, bound.leaves[-1]
        self._axis = None if side is None else len(bound.sizes) - 2 + side
        self._wide, self._backend = numbers.dtype, backends.choose(options.backend, numbers.device)
        if options.ranges and any(x.shape[-3] > 1 and x.shape[-2] > 1 for x in bound.leaves):
            raise ValueError("ranges are given, but then no variable is expected to vary along both i and j")

    def total(self, leaves: Sequence[Tensor] | None = None) -> Tensor:
        """The sum of one formula, or of a complex one's two parts. Other leaves may stand in for the bound ones."""
        roots, dtype = self._bound.roots, self._bound.dtype
        if len(roots) == 1:
            return self._run(roots, "sum", dtype, leaves=leaves)[0]
        pairs = self._run([interleave(*roots)], "sum", torch.promote_types(dtype, torch.float32))[0]
        return torch.view_as_complex(pairs.unflatten(-1, (pairs.shape[-1] // 2, 2)))

    def no_columns(self) -> Tensor:
        """A sum of width 0. It is cut from a sum over no pairs, so that it has a sum's shape, type and derivatives."""
        bound, axis = self._bound, self._axis
        assert axis is not None
        leaves = [x if x.shape[axis] == 1 else x.narrow(axis, 0, 0) for x in bound.leaves]
        empty = bound._replace(leaves=leaves, sizes=(*bound.sizes[:axis], 0, *bound.sizes[axis + 1 :]))
        return Call(empty, axis - len(bound.sizes) + 2, Options((), None, False, self._backend)).total()[..., :0]

    def log_sum_exp(self) -> Tensor:
        f, *weights = self._bound.roots
        (weight,) = weights or [constant(1)]
        mass, peak = self._run([spread(f, max(f.width, weight.width)), weight], "softmax", self._wide)
        return torch.where(peak == math.inf, peak, peak + mass.log()).to(self._bound.dtype)

    def softmax_average(self) -> Tensor:
        f, weights = self._bound.roots
        exponents = f if f.width == 1 else concat(f, f)
        weights = concat(constant(1, f.width), spread(weights, max(f.width, weights.width)))
        averages = self._run([exponents, weights], "average", self._wide)[0][..., f.width :]
        return averages.to(self._bound.dtype, copy=True, memory_format=torch.contiguous_format)

    def selection(self, name: str, keep: int) -> Tensor | tuple[Tensor, Tensor]:
        (f,), (sign, wanted), axis = self._bound.roots, SELECTIONS[name], self._axis
        assert axis is not None
        if "K" in name and not 1 <= keep <= self._bound.sizes[axis]:
            raise ValueError(
                f"K is {keep}, but one from 1 to the {self._bound.sizes[axis]} entries reduced is expected"
            )
        count, leaves = int(keep), self._bound.leaves
        found = self._run(
            [f * sign], "least" if "K" in name else "min", self._bound.dtype, count, [x.detach() for x in leaves]
        )
        values, indices = found[0] * sign, found[1].clamp(min=0)
        if wanted != "index" and self._bound.sizes[axis] and not unwatched(leaves):
            values = torch.where(found[1] < 0, values, self._at(indices, found[1] < 0, count))
        if "K" in name and f.width > 1:
            values, indices = (x.unflatten(-1, (count, f.width)) for x in (values, indices))
        return values if wanted == "value" else indices if wanted == "index" else (values, indices)

    def _at(self, indices: Tensor, absent: Tensor, count: int) -> Tensor:
        """The formula at these indices, so that derivatives need no second pass over all pairs."""
        (f,), axis, (*batch, rows, picks) = self._bound.roots, self._axis, indices.shape
        leaves = []
        for x in self._bound.leaves:
            x = x if axis == len(batch) + 1 else x.transpose(-3, -2)
            if x.shape[-2] > 1:
                index = indices if x.shape[-3] > 1 else indices.flatten(-2).unsqueeze(-2)
                # Backward adds up the picks of each entry one by one, in the type gathered from.
                source = x.to(summing_type(x)) if x.requires_grad and x.shape[-3] == 1 else x
                picked = source.expand(*batch, -1, -1, -1).gather(
                    -2, index[..., None].expand(*index.shape, x.shape[-1])
                )
                x = picked.to(x.dtype).reshape(*batch, rows, picks, x.shape[-1])
            # Where ranges leave no entry, the pair that stands in must not send back even a NaN.
            leaves.append(torch.where(absent[..., None], x.detach(), x) if self._ranges else x)
        whole = self._launch([f], leaves, (), "sum", 1, (*batch, rows, picks), (), self._bound.dtype)[0]
        # Each pick keeps its own component. That is `diagonal`, whose backward Inductor miscompiles in PyTorch 2.11.
        return whole.reshape(*batch, rows, count, f.width**2)[..., :: f.width + 1].flatten(-2)

    def _run(
        self,
        roots: Sequence[Node],
        kind: str,
        dtype: torch.dtype,
        keep: int = 1,
        leaves: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        reduced = () if self._axis is None else (self._axis,)
        results = self._launch(
            roots, leaves or self._bound.leaves, self._ranges, kind, keep, self._bound.sizes, reduced, dtype
        )
        return [x.squeeze(reduced) if reduced and x.ndim > 1 else x for x in results]

    def _launch(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Tensor],
        ranges: Sequence[Tensor],
        kind: str,
        keep: int,
        sizes: Shape,
        reduced: Shape,
        dtype: torch.dtype,
    ) -> Sequence[Tensor]:
        text, used = to_text(roots)
        settings = Settings(text, kind, keep, sizes, reduced, (), self._wide, dtype, self._backend)
        if leaves[-1].is_cpu and not torch.compiler.is_dynamo_compiling():
            check_fits("the result", settings.layouts[0].shape, dtype)
        return reduce([leaves[number] for number in used or [-1]], ranges, settings)


def check_out(out: object, bound: Bound, name: str, side: int | None, keep: int, last: Shape | None) -> None:
    """`last` has the result's sizes after M or N, where they don't follow from the formula."""
    check_operands({"the variables": bound.leaves[-1], "out": out})
    assert isinstance(out, Tensor) and side is not None
    wanted, width = SELECTIONS.get(name, (1, "value"))[1], max(root.width for root in bound.roots)
    if wanted == "both":
        raise TypeError("out is given, but this reduction has two results")
    if last is None:
        last = (width,) if "K" not in name else (keep, width) if width > 1 else (keep,)
    shape, dtype = (*bound.sizes[:-2], bound.sizes[-1 - side], *last), torch.int64 if wanted == "index" else bound.dtype
    if name == "sum" and len(bound.roots) > 1:
        dtype = torch.promote_types(dtype, torch.complex64)
    if tuple(out.shape) != shape or out.dtype != dtype:
        raise ValueError(f"out is {out.dtype} of shape {tuple(out.shape)}, but {dtype} of shape {shape} is expected")
    if out.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling() and out.is_leaf:
        raise ValueError("out is a leaf that requires a gradient, but a tensor that may be overwritten is expected")
    if out.numel():
        check_writable("out", out, {f"variable {n}": x for n, x in enumerate(bound.leaves)})
