"""What `torch.exp(lazy)`, `tensor - lazy` and the like mean, in eager code and as `torch.compile` presents them."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core.operators import evaluated_while_compiling
from anystride.lazy.expression import Expression

_METHODS = {
    **dict.fromkeys(("add", "__add__", "__radd__"), "__add__"),
    **dict.fromkeys(("sub", "__sub__"), "__sub__"),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), "__mul__"),
    **dict.fromkeys(("div", "true_divide", "truediv", "__truediv__"), "__truediv__"),
    **dict.fromkeys(("pow", "__pow__"), "__pow__"),
    **dict.fromkeys(("bitwise_or", "or_", "__or__", "__ror__"), "__or__"),
    **dict.fromkeys(("rsub", "__rsub__"), "__rsub__"),
    **dict.fromkeys(("__rdiv__", "__rtruediv__"), "__rtruediv__"),
    **{name: f"__{op}__" for op in ("neg", "lt", "le", "gt", "ge", "eq", "ne") for name in (op, f"__{op}__")},
    "__rpow__": "__rpow__",
}
"""For each name that PyTorch has for an operator, the first operand's method."""
_FUNCTIONS = frozenset(
    "abs acos angle asin atan atan2 clamp conj cos erf exp floor log logsumexp relu round rsqrt sigmoid sign sin sinc "  # noqa: SIM905
    "sqrt square sum tanh".split()
)
"""Those of `torch` that are methods of the same name."""

TENSOR_ON_THE_LEFT = (
    "@ is given a LazyTensor on its right, but it is expected on the left: write (lazy.T @ tensor.mT).mT, "
    "or lazy.T @ vector"
)


def dispatch(front: Any, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The result of a function of PyTorch's, or NotImplemented. `front` is the class of the formula among them."""
    name = getattr(function, "__name__", "")
    if name == "cat":
        return front.cat(*arguments, **keywords)
    if not arguments:
        return NotImplemented
    first, *others = arguments
    if name in _FUNCTIONS:
        # A reduction would take it for KeOps's keyword, and ignore it.
        if (dtype := keywords.get("dtype")) is not None and dtype != front(first).dtype:
            raise TypeError(f"dtype is {dtype}, but torch.{name} of a LazyTensor keeps its own, {front(first).dtype}")
        return getattr(front(first), name)(*others, **keywords)
    if keywords:
        return NotImplemented
    if name in _METHODS:
        return getattr(front(first), _METHODS[name])(*others)
    if name in ("real", "imag"):
        return getattr(first, name)
    if name in ("matmul", "__matmul__", "__rmatmul__"):
        left, right = first, others[0]
        if name == "__rmatmul__" or (torch.compiler.is_dynamo_compiling() and _compiler_swapped_matmul()):
            left, right = right, left
        if isinstance(left, Tensor):
            raise TypeError(TENSOR_ON_THE_LEFT)
        return left.__matmul__(right)
    return NotImplemented


@evaluated_while_compiling
def _compiler_swapped_matmul() -> bool:
    """Whether the `tensor.matmul(lazy)` that TorchDynamo is tracing was written `lazy @ tensor`.

    Dynamo puts the tensor first, and unlike with other operators does not switch to the reflected method. The only
    record of the swap is a local variable in its own frame. Should a release rename that, the answer is no, which
    leads to an error or a graph break and never to the wrong product.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_handle_insert_op_in_graph":
        frame = frame.f_back
    if frame is None:
        return False
    builtin, moved = frame.f_locals.get("self"), frame.f_locals.get("tmp")
    is_matmul = getattr(builtin, "fn", None) in (operator.matmul, operator.imatmul)
    return is_matmul and isinstance(getattr(moved, "value", None), Expression)
