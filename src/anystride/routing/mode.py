"""Routing unmodified code's calls of PyTorch to anystride."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anystride import ragged
from anystride.attention.api import is_causal_bias, scaled_dot_product_attention
from anystride.attention.flex import flex_attention
from anystride.contraction.api import einsum, tensordot
from anystride.core import backends, internals, versions
from anystride.core.layouts import broadcast
from anystride.core.operands import autocast_type, flag, is_integer
from anystride.core.operators import is_jit_tracing
from anystride.core.sharding import is_sharded
from anystride.dense import api as products
from anystride.routing import cuda, flex
from anystride.routing.calls import reason_to_leave, tried


@contextlib.contextmanager
def accelerate(*, dense: bool = False) -> Iterator[None]:
    """Within the block, this thread's calls of PyTorch's attention, `flex_attention` on the CPU, `einsum`, `tensordot`,
    nested `bmm` and `grouped_mm` run on anystride. A call that anystride does not support goes to PyTorch, and so does
    one on a GPU for which PyTorch has a fused kernel.

    >>> import anystride, torch
    >>> layer, x = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True), torch.randn(2, 10, 32)
    >>> with anystride.trace() as launches:
    ...     with anystride.accelerate():
    ...         loss = layer(x).sum()
    ...     loss.backward()
    >>> [launch.op for launch in launches]
    ['attention', 'attention_backward']

    With `dense`, so do `linear`, `matmul`, `@`, `mm`, `bmm`, `addmm` and `baddbmm`. It also serves as a decorator.
    """
    if torch.compiler.is_compiling():  # The compiler recomputes what it has traced.
        with _Routing(flag("dense", dense)):
            yield
        return
    internals.around_recomputation(_as_in_forward)
    with _Routing(flag("dense", dense)), flex.hooked():
        yield


def _einsum(equation: str, *operands: Any) -> Tensor:
    if len(_tensors_in(operands)) < 2:
        raise TypeError("PyTorch may return a view of a single operand, and callers write through it")
    result: Tensor = einsum(equation, *operands)
    return result


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Tensor | None = None) -> Tensor:
    summed = operator.index(dims) if is_integer(dims) else len(dims[0]) if isinstance(dims, list | tuple) else None
    if out is not None or (summed in (None, a.ndim, b.ndim) and autocast_type(a.device.type)):
        raise TypeError("it has an `out`, or autocast would not reach PyTorch's, which makes no matrix product here")
    return tensordot(a, b, dims)


def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    if not (input.is_nested or mat2.is_nested):
        raise TypeError("neither operand is nested, and dense is not set")
    return ragged.bmm(input, mat2)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    return ragged.grouped_mm(a, b, offs=offs, bias=bias, out_dtype=out_dtype)


def _flex_attention(query: Tensor, *arguments: Any, **keywords: Any) -> Any:
    if not query.is_cpu:
        raise ValueError("PyTorch has kernels of its own on this device")
    try:
        return flex_attention(query, *arguments, **keywords)
    except TypeError as error:
        if query.requires_grad and torch.is_grad_enabled():  # PyTorch would refuse it too, and hide our reason.
            raise NotImplementedError(f"{error}. PyTorch's own flex_attention has no backward on the CPU") from error
        raise


_ROUTES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    flex.stock: _flex_attention,
    functional.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.einsum: _einsum,
    torch.tensordot: _tensordot,
    torch.bmm: _bmm,
    Tensor.bmm: _bmm,
    versions.GROUPED_MM: _grouped_mm,
}


def _same_type(*tensors: Tensor | None) -> None:
    """We take some mixtures that PyTorch refuses."""
    if len({x.dtype for x in tensors if x is not None}) > 1 and not autocast_type("cpu"):
        raise TypeError("the operands differ in dtype")


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _same_type(input, weight, bias)
    return products.linear(input, weight, bias)


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    _same_type(input, other)
    return products.matmul(input, other)


def _check_rank(rank: int, a: Tensor, b: Tensor) -> None:
    if not a.ndim == b.ndim == rank or a.shape[:-2] != b.shape[:-2] or not a.shape[-1] == b.shape[-2] > 1:
        raise ValueError("the operands' shapes do not fit, or there is nothing to sum")


def _of_rank(rank: int, input: Tensor, mat2: Tensor) -> Tensor:
    _check_rank(rank, input, mat2)
    return _matmul(input, mat2)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not mat1.ndim == mat2.ndim == 2 or beta != 1 or alpha != 1:
        return _add_product(2, input, mat1, mat2, beta, alpha)
    return _linear(mat1, mat2.mT, input)


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _add_product(3, input, batch1, batch2, beta, alpha)


def _add_product(rank: int, input: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    _same_type(input, a, b)
    shape = (*a.shape[:-1], *b.shape[-1:])
    if broadcast(input.shape, shape) != shape or alpha == 0 or (beta == 0 and input.requires_grad):
        raise ValueError("input does not broadcast to the product, or a factor is 0")
    _check_rank(rank, a, b)
    product = einsum("...mk,...kn->...mn", a, b, alpha=alpha)  # A half type may overflow before it is scaled.
    return product if beta == 0 else torch.add(product, input, alpha=beta).to(product.dtype)


_PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "mm": functools.partial(_of_rank, 2),
    "bmm": functools.partial(_of_rank, 3),
    "addmm": _addmm,
    "baddbmm": _baddbmm,
}
_DENSE = {getattr(owner, name): ours for name, ours in _PRODUCTS.items() for owner in (torch, Tensor)}
_DENSE |= {functional.linear: _linear, Tensor.__matmul__: _matmul}


def _routed(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], dense: bool) -> Any:
    tensors = _tensors_in([*arguments, *keywords.values()])
    dense = dense and function in _DENSE and not (function in _ROUTES and any([x.is_nested for x in tensors]))  # noqa: C419
    if is_jit_tracing() or internals.within_a_custom_forward():
        # Reentrant checkpointing runs a custom forward again outside the block, where dropout would draw other bits.
        reason: str | None = "it is within torch.jit.trace, or the forward of an autograd.Function"
    elif dense:
        factors = tensors[1:] + tensors[:1] if _DENSE[function] in (_addmm, _baddbmm) else tensors
        reason = reason_to_leave(factors, _width(factors, function is functional.linear))
    else:
        reason = _unsuited(tensors)
        if reason is None and tensors[0].is_cuda and backends.named(None) is None:
            reason = cuda.reason_to_leave(function, arguments, keywords)
    name = "" if torch.compiler.is_compiling() else function.__name__.strip("_")
    result = tried(name, reason, (_DENSE if dense else _ROUTES)[function], arguments, keywords)
    return function(*arguments, **keywords) if result is None else result


def _width(factors: Sequence[Tensor], transposed: bool) -> int:
    """Of a product's result."""
    ordinary = len(factors) > 1 and not factors[1].is_nested and factors[1].ndim > 1
    return factors[1].shape[-2 if transposed else -1] if ordinary else 1


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    flat = [y for x in arguments for y in (x if isinstance(x, list | tuple) else [x])]
    return [x for x in flat if isinstance(x, Tensor)]


def _unsuited(tensors: Sequence[Tensor]) -> str | None:
    """Another library's subclass may mean something else by a call, and PyTorch is better than our `reference`."""
    if not tensors or not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        return "its operands are integers"
    if not all([internals.is_ordinary(x) or is_causal_bias(x) or x.is_nested or is_sharded(x) for x in tensors]):  # noqa: C419
        return "an operand is of a subclass of Tensor"
    return backends.untuned(tensors[0].device)


@functools.cache
def _multi_head_attention(dense: bool) -> Callable[..., Any]:
    """PyTorch's own code, with our attention among its globals: a mode is off while it handles the outer call."""
    stock = functional.multi_head_attention_forward

    def attention(*arguments: Any, **keywords: Any) -> Any:
        return _routed(functional.scaled_dot_product_attention, arguments, keywords, False)

    def linear(*arguments: Any) -> Any:
        return _routed(functional.linear, arguments, {}, True)

    names = stock.__globals__ | {"scaled_dot_product_attention": attention}
    if dense:
        names["linear"] = linear
        for name in internals.IN_PROJECTIONS:
            names[name] = types.FunctionType(names[name].__code__, names, name, names[name].__defaults__)
    return types.FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__)


class _Routing(TorchFunctionMode):
    def __init__(self, dense: bool) -> None:
        super().__init__()
        self.dense = dense

    def __torch_function__(self, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if function in _ROUTES or (self.dense and function in _DENSE):
            return _routed(function, arguments, keywords or {}, self.dense)
        if function is functional.multi_head_attention_forward and not torch.compiler.is_compiling():
            function = _multi_head_attention(self.dense)
        return function(*arguments, **(keywords or {}))


def _as_in_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpointing runs a function again during backward, which may be outside the block."""
    modes = [x.dense for x in internals.function_modes() if isinstance(x, _Routing)]
    return accelerate(dense=any(modes))(function) if modes else function
