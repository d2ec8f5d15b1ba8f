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
from anystride.contraction.api import einsum, tensordot
from anystride.core import backends, internals
from anystride.core.operands import autocast_type, is_integer
from anystride.core.operators import is_jit_tracing
from anystride.core.sharding import is_sharded


@contextlib.contextmanager
def accelerate() -> Iterator[None]:
    """Within the block, this thread's calls of PyTorch's attention, `einsum`, `tensordot`, nested `bmm` and
    `grouped_mm` run on anystride. A call that anystride does not support goes to PyTorch, as it would have.

    >>> import anystride, torch
    >>> layer, x = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True), torch.randn(2, 10, 32)
    >>> with anystride.trace() as launches:
    ...     with anystride.accelerate():
    ...         loss = layer(x).sum()
    ...     loss.backward()
    >>> [launch.op for launch in launches]
    ['attention', 'attention_backward']

    It also serves as a decorator.
    """
    if not torch.compiler.is_compiling():  # The compiler recomputes what it has traced.
        internals.around_recomputation(_as_in_forward)
    with _Routing():
        yield


class _Unsupported(TypeError):
    pass


def _einsum(equation: str, *operands: Any) -> Tensor:
    if len(_tensors_in(operands)) < 2:
        raise _Unsupported  # PyTorch may return a view, and callers write through it.
    return einsum(equation, *operands)


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Tensor | None = None) -> Tensor:
    summed = operator.index(dims) if is_integer(dims) else len(dims[0]) if isinstance(dims, list | tuple) else None
    if out is not None or (summed in (None, a.ndim, b.ndim) and autocast_type(a.device.type)):
        raise _Unsupported  # Autocast reaches PyTorch's only where that makes a matrix product.
    return tensordot(a, b, dims)


def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    if not (input.is_nested or mat2.is_nested):
        raise _Unsupported
    return ragged.bmm(input, mat2)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    return ragged.grouped_mm(a, b, offs=offs, bias=bias, out_dtype=out_dtype)


_ROUTES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.einsum: _einsum,
    torch.tensordot: _tensordot,
    torch.bmm: _bmm,
    Tensor.bmm: _bmm,
    internals.GROUPED_MM: _grouped_mm,
}


def _routed(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    # Reentrant checkpointing runs a custom forward again outside the block, where dropout would draw other bits.
    left_alone = is_jit_tracing() or internals.within_a_custom_forward()
    if not left_alone and _suit_us(_tensors_in([*arguments, *keywords.values()])):
        try:
            return _ROUTES[function](*arguments, **keywords)
        except (TypeError, ValueError):  # Our checks come before any kernel, and before any random draw.
            pass
    return function(*arguments, **keywords)


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    flat = [y for x in arguments for y in (x if isinstance(x, list | tuple) else [x])]
    return [x for x in flat if isinstance(x, Tensor)]


def _suit_us(tensors: Sequence[Tensor]) -> bool:
    """Another library's subclass may mean something else by a call, and PyTorch is better than our `reference`."""
    if not tensors or not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        return False
    known = [internals.is_ordinary(x) or x.is_nested or is_sharded(x) or is_causal_bias(x) for x in tensors]
    device, named = tensors[0].device, backends.named(None)
    tuned = named or backends.tuned_for(device.type)
    usable = not backends.obstacle(tuned, device.type, device.index)
    return all(known) and usable and (named is not None or tuned != "reference")


@functools.cache
def _multi_head_attention() -> Callable[..., Any]:
    """PyTorch's own code, with our attention among its globals: a mode is off while it handles the outer call."""
    stock = functional.multi_head_attention_forward

    def attention(*arguments: Any, **keywords: Any) -> Any:
        return _routed(functional.scaled_dot_product_attention, arguments, keywords)

    names = stock.__globals__ | {"scaled_dot_product_attention": attention}
    return types.FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__)


class _Routing(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if function in _ROUTES:
            return _routed(function, arguments, keywords or {})
        if function is functional.multi_head_attention_forward and not torch.compiler.is_compiling():
            function = _multi_head_attention()
        return function(*arguments, **(keywords or {}))


def _as_in_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpointing runs a function again during backward, which may be outside the block."""
    return accelerate()(function) if any(isinstance(x, _Routing) for x in internals.function_modes()) else function
