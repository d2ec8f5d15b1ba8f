"""Lazy reductions under the names of `pykeops`, for PyTorch and for NumPy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from anystride.compat._modules import provide
from anystride.core.operands import integer
from anystride.lazy import clusters
from anystride.lazy.arrays import NumpyLazyTensor, to_arrays, to_tensors
from anystride.lazy.parser import alias, parse
from anystride.lazy.ranges import swap_axes
from anystride.lazy.reductions import Options, reduction_named
from anystride.lazy.tensor import Deferred, LazyTensor, variable

_TUNING = ("dtype_acc", "use_double_acc", "sum_scheme", "enable_chunks", "rec_multVar_highdim")
"""Arguments that KeOps's classes take in this order."""
_CLUSTER: dict[str, list[Callable[..., Any]]] = {
    "grid_cluster": [clusters.grid_cluster],
    "matrix": [clusters.from_matrix],
    "utils": [
        clusters.sort_clusters,
        clusters.cluster_ranges,
        clusters.cluster_centroids,
        clusters.cluster_ranges_centroids,
        swap_axes,
    ],
}
"""The helpers in each module of `cluster`."""


class Genred:
    """A reduction of a formula string, to be called with a tensor for each alias. It keeps only strings."""

    _front: ClassVar[type[LazyTensor]] = LazyTensor
    _later = ("cuda_type", *_TUNING, "use_fast_math")
    """The arguments after `formula2`."""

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
        self._keywords = _named(self._later, later, keywords, before=7)
        self._name = reduction_named(reduction_op, formula2 is not None)
        self.formula, self.aliases, self.axis = _checked(formula, aliases, axis)
        self.reduction_op, self.formula2 = reduction_op, formula2
        self.opt_arg = integer("opt_arg", opt_arg) if "K" in self._name else opt_arg
        self._deferred()
        Options.of(self._keywords)

    def _deferred(self) -> Callable[..., Any]:
        texts = (self.formula,) if self.formula2 is None else (self.formula, self.formula2)
        keep = self.opt_arg if "K" in self._name else None
        return _reduction_of(self._front, texts, self.aliases, self._name, self.axis, keep)  # type: ignore[arg-type]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._deferred()(*arguments, **self._keywords | keywords)


@functools.lru_cache(maxsize=256)
def _reduction_of(
    front: type[LazyTensor], texts: tuple[str, ...], aliases: tuple[str, ...], name: str, axis: int, keep: int | None
) -> Callable[..., Any]:
    (formula, *weight), declared = parse(texts, aliases)
    joined = front(formula)._real(name, lambda f, *_: f, *weight)
    return Deferred(joined, name, axis, {}, next(iter(weight), None), keep, declared)


class KernelSolve:
    """Solves formula(x) = b, summed along `axis`, where b is passed in the place of the alias `varinvalias`."""

    _front: ClassVar[type[LazyTensor]] = LazyTensor
    _later: ClassVar[tuple[str, ...]] = (*_TUNING, "dtype", "cuda_type", "use_fast_math")
    """The arguments after `axis`."""

    def __init__(
        self, formula: str, aliases: Sequence[str], varinvalias: str, axis: int = 0, *later: Any, **keywords: Any
    ) -> None:
        self._keywords = _named(self._later, later, keywords, before=4)
        self._keywords.pop("opt_arg", None)  # which KeOps takes for NumPy, and has no use for
        Options.of(self._keywords)
        self.formula, self.aliases, self.axis = _checked(formula, aliases, axis)
        self.varinvalias = str(varinvalias).strip()
        try:
            unknown = parse((formula, self.varinvalias), self.aliases)[0][1]._parts[0]
        except ValueError:
            parse((formula,), self.aliases)  # A fault of the formula's own is the one to report.
            unknown = None
        if unknown is None or unknown.op != "leaf" or unknown.detail.source.kind != self.axis:
            raise ValueError(
                f"varinvalias is {varinvalias!r}, but the name of a {('Vi', 'Vj')[self.axis]} alias is expected"
            )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        formulas, declared = parse((self.formula, self.varinvalias), self.aliases)
        formula, unknown = map(self._front, formulas)
        solve, _ = formula._solver(unknown, unknown, declared, self._keywords)
        return solve(*arguments, **keywords)


class NumpyGenred(Genred):
    _front = NumpyLazyTensor


class NumpyKernelSolve(KernelSolve):
    _front = NumpyLazyTensor
    _later = ("dtype", "opt_arg", *_TUNING, "use_fast_math")


class _ComplexFormulas(type):
    """KeOps has a class for complex formulas. Ours are ordinary LazyTensors, which this class makes and recognises."""

    _front: type[LazyTensor]

    def __call__(cls, x: Any, axis: int | None = None) -> LazyTensor:
        return cls._front(x, axis, is_complex=True)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, cls._front) and bool(x.is_complex)


def _named(names: Sequence[str], later: Sequence[Any], keywords: dict[str, Any], before: int) -> dict[str, Any]:
    """The keywords, with the positional arguments that follow the first `before`."""
    if len(later) > len(names):
        raise TypeError(f"{before + len(later)} arguments are given, but at most {before + len(names)} are expected")
    return dict(zip(names, later, strict=False), **keywords)


def _checked(formula: str, aliases: Sequence[str], axis: int) -> tuple[str, tuple[str, ...], int]:
    if not isinstance(formula, str) or isinstance(aliases, str) or not all(isinstance(x, str) for x in aliases):
        raise TypeError("formula is expected to be a string, and aliases a list of strings")
    if integer("axis", axis) not in (0, 1):
        raise ValueError(f"axis is {axis!r}, but 0 for i or 1 for j is expected")
    return formula, tuple(aliases), integer("axis", axis)


def _generic(genred: type[Genred], reduction: str, formula: str, output: str, *aliases: str, **keywords: Any) -> Genred:
    _, (_, width, kind) = alias(output, 0)
    return genred(formula, aliases, reduction, 1 - kind, opt_arg=width, **keywords)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def converted(*arguments: Any, **keywords: Any) -> Any:
        return to_arrays(function(*to_tensors(arguments), **{name: to_tensors(x) for name, x in keywords.items()}))

    return converted


def _var(front: type[LazyTensor], x_or_ind: Any, dim: int | None = None, cat: int | None = None) -> LazyTensor:
    return front(x_or_ind, cat) if dim is None else variable(front, integer("cat", cat), x_or_ind, dim)


def _test_bindings(genred: type[Genred], library: str) -> bool:
    """KeOps's check of an installation."""
    points = genred._front._returned(torch.tensor([[0.0], [3.0]], dtype=torch.float32, device="cpu"))
    works: bool = genred("SqDist(x, y)", ["x = Vi(1)", "y = Vj(1)"], axis=1)(points, points).tolist() == [[9], [9]]
    print(f"anystride's stand-in for pykeops {'works' if works else 'does not work'} with {library}")
    return works


def _front_end(library: str, genred: type[Genred], solve: type[KernelSolve]) -> dict[str, dict[str, Any]]:
    """The contents of `pykeops.torch` or `pykeops.numpy`, and of the modules beneath it."""
    front, reductions = genred._front, ("Sum", "LogSumExp", "ArgMin", "ArgKMin")
    generic = {f"generic_{name.lower()}": functools.partial(_generic, genred, name) for name in reductions}
    lazy = {
        "LazyTensor": front,
        "ComplexLazyTensor": _ComplexFormulas("ComplexLazyTensor", (), {"_front": front}),
        **{name: functools.partial(variable, front, kind) for kind, name in enumerate(("Vi", "Vj", "Pm"))},
    }
    helpers = {
        f".cluster.{module}": {x.__name__: _on_arrays(x) if library == "numpy" else x for x in functions}
        for module, functions in _CLUSTER.items()
    }
    modules: dict[str, dict[str, Any]] = {
        "": {**lazy, **generic, "Genred": genred, "KernelSolve": solve},
        ".lazytensor": {},
        ".lazytensor.LazyTensor": {**lazy, "Var": functools.partial(_var, front)},
        ".generic": {},
        ".generic.generic_red": {"Genred": genred},
        ".generic.generic_ops": generic,
        ".operations": {"KernelSolve": solve},
        ".test_install": {f"test_{library}_bindings": functools.partial(_test_bindings, genred, library)},
        ".cluster": {name: x for contents in helpers.values() for name, x in contents.items()},
        **helpers,
    }
    return {f"pykeops.{library}{name}": contents for name, contents in modules.items()}


def _nothing_to_do(*_: Any, **__: Any) -> None:
    """KeOps's build steps and its compiler's messages have no counterpart."""


def _build_folder() -> str:
    from anystride.jit import cache  # which loads LLVM

    return str(cache.directory())


def install() -> None:
    for_torch = _front_end("torch", Genred, KernelSolve)
    for_numpy = _front_end("numpy", NumpyGenred, NumpyKernelSolve)
    found = {"torch_found": True, "numpy_found": True, "get_build_folder": _build_folder}
    config = {"gpu_available": torch.cuda.is_available(), **found}
    shared = {
        "__version__": "2.3",
        "verbose": False,
        "get_build_folder": _build_folder,
        **dict.fromkeys(("set_build_folder", "check_health", "show_cuda_status"), _nothing_to_do),
    }
    provide(
        {
            "pykeops": {
                **shared,
                **found,
                **dict.fromkeys(("set_verbose", "clean_pykeops"), _nothing_to_do),
                **for_torch["pykeops.torch.test_install"],
                **for_numpy["pykeops.numpy.test_install"],
                "default_device_id": 0,
            },
            "pykeops.config": config,
            "pykeops.common": {},
            "pykeops.common.lazy_tensor": {
                "GenericLazyTensor": LazyTensor,
                "ComplexGenericLazyTensor": for_torch["pykeops.torch"]["ComplexLazyTensor"],
            },
            **for_torch,
            **for_numpy,
            "keopscore": {**shared, "clean_keops": _nothing_to_do},
            "keopscore.config": config,
        }
    )
