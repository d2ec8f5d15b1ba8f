"""Lazy reductions under the names of `pykeops`, for PyTorch and for NumPy."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy
import torch

from anystride.compat._modules import provide
from anystride.lazy import clusters
from anystride.lazy.parser import alias, parse
from anystride.lazy.ranges import swap_axes
from anystride.lazy.reductions import Options, reduction_named
from anystride.lazy.tensor import LazyTensor, variable
from anystride.lazy.variables import sources_of

_LATER = (
    "cuda_type",
    "dtype_acc",
    "use_double_acc",
    "sum_scheme",
    "enable_chunks",
    "rec_multVar_highdim",
    "use_fast_math",
)
"""Genred's arguments after `formula2`."""
_CLUSTER = (
    "grid_cluster",
    "from_matrix",
    "sort_clusters",
    "cluster_ranges",
    "cluster_centroids",
    "cluster_ranges_centroids",
)


def _tensors(x: Any) -> Any:
    """Arrays as tensors. Only one that PyTorch cannot view, such as a reversed one, is copied."""
    if isinstance(x, tuple | list):
        return type(x)(map(_tensors, x))
    if not isinstance(x, numpy.ndarray):
        return x
    viewable = x.flags.writeable and x.dtype.isnative and all(n >= 0 and n % x.itemsize == 0 for n in x.strides)
    return torch.from_numpy(x if viewable else x.astype(x.dtype.newbyteorder("=")))


def _arrays(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return type(x)(map(_arrays, x))
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else x


class NumpyLazyTensor(LazyTensor):
    _converted = staticmethod(_tensors)
    _returned = staticmethod(_arrays)

    @property
    def dtype(self) -> Any:
        return super().dtype and torch.empty(0, dtype=super().dtype).numpy().dtype


class Genred:
    """A reduction of a formula string, to be called with a tensor for each alias. It keeps only strings."""

    _front: ClassVar[type[LazyTensor]] = LazyTensor

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: Any = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        *later: Any,
        **keywords: Any,
    ) -> None:
        if len(later) > len(_LATER):
            raise TypeError(f"{7 + len(later)} arguments are given, but at most {7 + len(_LATER)} are expected")
        self._name = reduction_named(reduction_op, formula2 is not None)
        keywords = dict(zip(_LATER, later, strict=False), **keywords)
        self.formula, self.aliases, self.axis = _checked(formula, aliases, axis)
        self.formula2, self.opt_arg, self._keywords = formula2, opt_arg, keywords
        self._deferred()

    def _deferred(self) -> Callable[..., Any]:
        texts = (self.formula,) if self.formula2 is None else (self.formula, self.formula2)
        (formula, *weight), _, declared = parse(texts, self.aliases)
        joined = self._front(formula)._real(self._name, lambda f, *_: f, *weight)
        sources = sources_of([x._parts[0] for x in declared])
        return joined._deferred(self._name, self.axis, self._keywords, next(iter(weight), None), self.opt_arg, sources)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._deferred()(*arguments, **keywords)


class KernelSolve:
    """Solves formula(x) = b, summed along `axis`, where b is passed in the place of the alias `varinvalias`."""

    _front: ClassVar[type[LazyTensor]] = LazyTensor

    def __init__(self, formula: str, aliases: Sequence[str], varinvalias: str, axis: int = 0, **keywords: Any) -> None:
        self.formula, self.aliases, self.axis = _checked(formula, aliases, axis)
        self.varinvalias, self._keywords = varinvalias.strip(), keywords
        Options.of(keywords)
        unknown = parse((formula,), self.aliases)[1].get(self.varinvalias)
        if unknown is None or sources_of(unknown._parts)[0].kind != axis:
            raise ValueError(
                f"varinvalias is {varinvalias!r}, but the name of a {('Vi', 'Vj')[axis]} alias is expected"
            )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        (formula,), names, _ = parse((self.formula,), self.aliases)
        unknown = self._front(names[self.varinvalias])
        return self._front(formula).solve(unknown, unknown, **self._keywords, **keywords)(*arguments)


class NumpyGenred(Genred):
    _front = NumpyLazyTensor


class NumpyKernelSolve(KernelSolve):
    _front = NumpyLazyTensor


def _checked(formula: str, aliases: Sequence[str], axis: int) -> tuple[str, tuple[str, ...], int]:
    if not isinstance(formula, str) or isinstance(aliases, str) or not all(isinstance(x, str) for x in aliases):
        raise TypeError("formula is expected to be a string, and aliases a list of strings")
    if axis not in (0, 1):
        raise ValueError(f"axis is {axis!r}, but 0 for i or 1 for j is expected")
    return formula, tuple(aliases), int(axis)


def _generic(genred: type[Genred], reduction: str, formula: str, output: str, *aliases: str, **keywords: Any) -> Genred:
    _, (_, width, kind) = alias(output, 0)
    return genred(formula, aliases, reduction, 1 - kind, opt_arg=width, **keywords)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def converted(*arguments: Any, **keywords: Any) -> Any:
        return _arrays(function(*_tensors(arguments), **{name: _tensors(x) for name, x in keywords.items()}))

    return converted


def _front_end(genred: type[Genred], solve: type[KernelSolve]) -> dict[str, Any]:
    front, reductions = genred._front, ("Sum", "LogSumExp", "ArgMin", "ArgKMin")
    return {
        **{"LazyTensor": front, "ComplexLazyTensor": front, "Genred": genred, "KernelSolve": solve},
        **{name: functools.partial(variable, front, kind) for kind, name in enumerate(("Vi", "Vj", "Pm"))},
        **{f"generic_{name.lower()}": functools.partial(_generic, genred, name) for name in reductions},
    }


def _nothing_to_do(*_: Any, **__: Any) -> None:
    """KeOps's build folder and its compiler's messages have no counterpart."""


def install() -> None:
    helpers = {name: getattr(clusters, name) for name in _CLUSTER} | {"swap_axes": swap_axes}
    config = {"gpu_available": torch.cuda.is_available(), "torch_found": True, "numpy_found": True}
    housekeeping = dict.fromkeys(("set_verbose", "clean_pykeops", "set_build_folder"), _nothing_to_do)
    provide(
        {
            "pykeops": {"__version__": "2.3", "verbose": False, **housekeeping},
            "pykeops.config": config,
            "pykeops.torch": _front_end(Genred, KernelSolve),
            "pykeops.torch.cluster": helpers,
            "pykeops.numpy": _front_end(NumpyGenred, NumpyKernelSolve),
            "pykeops.numpy.cluster": {name: _on_arrays(helper) for name, helper in helpers.items()},
            "keopscore": {"__version__": "2.3", "verbose": False, "config": types.SimpleNamespace(**config)},
        }
    )
