"""From a network and its operands to a result: the schedule of steps, and alpha, beta and `out`."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.contraction import autograd, programs
from anystride.contraction.network import Path, Step, steps_of
from anystride.contraction.notation import Network
from anystride.contraction.problem import OPERANDS, Settings
from anystride.contraction.promotion import category, promoted, with_parts_of
from anystride.core import backends
from anystride.core.allocation import check_fits
from anystride.core.layouts import Shape
from anystride.core.operands import HALF, autocast_type, check_writable, is_hashable
from anystride.core.operators import Tensors, is_recorded, unwatched
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.sharding import is_sharded
from anystride.runtime import Program


class Context(NamedTuple):
    """What a schedule depends on, beside its network and its operands' shapes."""

    dtypes: tuple[torch.dtype, ...]
    device: torch.device
    backend: str | None
    """The one that the call or the thread names."""
    autocast: torch.dtype | None
    scalars: tuple[torch.dtype, ...]
    """The types of alpha and beta, where they are not the integers that they default to."""
    sharded: bool = False
    result: torch.dtype | None = None
    """The result's dtype, if it is not for PyTorch's promotion to decide."""


Schedule = tuple[tuple[tuple[int, ...], Settings], ...]
"""For each step, the numbers of its tensors and the operator's settings."""
Maker = Callable[[tuple[Any, Context], Sequence[Shape]], Schedule]
"""Makes a schedule from a public function's arguments, the context and the operands' shapes."""


def schedule(network: Network, path: Path, shapes: Sequence[Shape], context: Context) -> Schedule:
    steps = steps_of(network, shapes, path)
    final = context.result or promoted(list(zip(shapes, context.dtypes, strict=True)), context.scalars)
    if category(final) < 2:
        if backends.choose(context.backend or "reference", context.device) != "reference":
            raise RuntimeError(f"backend is {context.backend!r}, which cannot run this call: all operands are integers")
        backend = "reference"
    else:
        backend = backends.choose(context.backend, context.device)
        # On the CPU, `torch.einsum` is cast only through the matrix products that it makes.
        cast = context.autocast is not None and (context.device.type != "cpu" or any(map(_is_product, steps)))
        if context.autocast is not None and cast and final.is_floating_point and final != torch.float64:
            final = context.autocast

    found: list[tuple[tuple[int, ...], Settings]] = []
    complexes = [dtype.is_complex for dtype in context.dtypes]
    for step in steps:
        complexes.append(any(complexes[number] for number in step.tensors))
        last = len(found) == len(steps) - 1
        dtype = final if last or category(final) < 2 else with_parts_of(final, complexes[-1])
        if context.device.type == "cpu" and not context.sharded:
            check_fits("the result" if last else f"the intermediate of step {len(found) + 1}", step.shape, dtype)
        first, second = (*step.operands, ())[:2]
        order = tuple(range(len(step.shape)))
        typed = dtype, backend, final if final in HALF else None
        found.append((step.tensors, Settings(first, second, step.result, step.shape, order, 1, *typed)))
    return tuple(found)


def _is_product(step: Step) -> bool:
    summed = [
        {label for label, size in zip(labels, shape, strict=True) if size != 1 and label not in step.result}
        for labels, shape in zip(step.operands, step.shapes, strict=True)
    ]
    return len(summed) == 2 and bool(summed[0] & summed[1])


def scalar_type(name: str, scalar: Any, device: torch.device) -> torch.dtype:
    """Check alpha or beta, and give the type with which it takes part in promotion."""
    if isinstance(scalar, Tensor):
        if scalar.ndim != 0 or scalar.device not in (device, torch.device("cpu")):
            given = f"shape {tuple(scalar.shape)} on {scalar.device}"
            raise ValueError(f"{name} has {given}, but a number or a 0-dimensional tensor on {device} is expected")
        return scalar.dtype
    if name == "beta" and isinstance(scalar, numbers.Complex) and scalar == 0:
        return torch.bool
    if isinstance(scalar, numbers.Integral):
        return torch.bool if scalar in (0, 1) else torch.int64
    if isinstance(scalar, numbers.Complex):
        default = torch.get_default_dtype()
        return default if isinstance(scalar, numbers.Real) else with_parts_of(default, True)
    raise TypeError(f"{name} is {scalar!r}, but a number or a 0-dimensional tensor is expected")


class Request(NamedTuple):
    make: Maker
    arguments: Any
    autocast: torch.dtype | None
    backend: str = "cpu"


def contract_pair(make: Maker, arguments: Any, operands: Sequence[Tensor]) -> Tensor | None:
    """The short way for two plain CPU tensors. It gives None if they need more than one step of a kernel."""
    if not backends.HAS_CPU_KERNELS or not is_hashable(arguments):
        return None
    request = Request(make, arguments, autocast_type("cpu"))
    if not is_recorded(operands):
        result: Tensor | None = pair_program(operands, request)
        return result
    settings = _settings_of_pair(operands, request)
    return settings and autograd.contraction.direct(operands, settings)[0]


def only_step(plan: Plan, operands: Any, request: Request, result: torch.dtype | None = None) -> Settings | None:
    """The settings of a pair's contraction, if that is one step of a CPU kernel."""
    dtypes = tuple([x.dtype for x in operands])
    context = Context(dtypes, plan.device, None, request.autocast, (), result=result)
    (tensors, settings), *others = request.make((request.arguments, context), [x.shape for x in operands])
    return None if others or tensors != (0, 1) or settings.backend != "cpu" else settings


def _plan_pair(plan: Plan, operands: Buffers, request: Request) -> Buffer | None:
    if (settings := only_step(plan, operands, request)) is None:
        return None
    result = programs.plan_fresh(plan, operands, settings)
    plan.record("contraction", "cpu", OPERANDS, operands)
    return result


_settings_of_pair, pair_program = Program(only_step, names=OPERANDS), Program(_plan_pair, names=OPERANDS)


def evaluate(steps: Schedule, operands: Sequence[Tensor]) -> Tensor:
    return autograd.step(_all_but_last(steps, operands), steps[-1][1])


def evaluate_scaled(steps: Schedule, operands: Sequence[Tensor], out: Tensor | None, alpha: Any, beta: Any) -> Tensor:
    """beta · out + alpha · the contraction."""
    settings = steps[-1][1]
    scalars = [x for x in (alpha, beta) if isinstance(x, Tensor)]
    if out is not None:
        _check_out(out, settings, operands)
    elif isinstance(beta, Tensor) or beta != 0:
        raise ValueError(f"beta is {beta!r}, but with no out to multiply, 0 is expected")

    on_host = all(x.is_cpu for x in scalars)
    if settings.backend != "reference" and on_host and unwatched([*operands, *scalars, out]):
        settings = settings._replace(alpha=as_number(alpha))
        if out is None:
            return autograd.step(_all_but_last(steps, operands), settings)
        torch.autograd.graph.increment_version(out)
        autograd.accumulate(_all_but_last(steps, operands), settings, out, as_number(beta))
        return out

    # Autograd or the compiler has to see each part, and a tensor's value is not read on the host.
    final = settings.dtype
    if (out is not None or isinstance(alpha, Tensor)) and category(final) >= 2:
        settings = settings._replace(dtype=with_parts_of(final, final.is_complex))  # half types are rounded once
    if not isinstance(alpha, Tensor):
        settings = settings._replace(alpha=as_number(alpha))
    result = autograd.step(_all_but_last(steps, operands), settings)
    if isinstance(alpha, Tensor):
        result = result * alpha
    if out is None:
        return result.to(final)
    if isinstance(beta, Tensor):  # `where` also makes the copy of the old values that beta's gradient needs
        result = result + beta * torch.where((beta == 0) & ~out.isfinite(), 0, out.to(settings.dtype))
    elif beta != 0:
        result = result + beta * out.to(settings.dtype)
    return out.copy_(result.to(final))  # Between float32 and float16, PyTorch's `copy_` overlooks a negative bit.


def as_number(scalar: Any) -> complex:
    if isinstance(scalar, Tensor):
        return scalar.item()
    if isinstance(scalar, numbers.Integral):
        return int(scalar)
    return float(scalar) if isinstance(scalar, numbers.Real) else complex(scalar)


def _check_out(out: Tensor, settings: Settings, operands: Sequence[Tensor]) -> None:
    if is_sharded(out) != is_sharded(*operands):
        raise TypeError(f"out is of type {type(out).__name__}, but a DTensor is expected exactly if an operand is one")
    if tuple(out.shape) != settings.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result's, {settings.shape}, is expected")
    if out.dtype != settings.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result's, {settings.dtype}, is expected")
    if math.prod(settings.shape):
        check_writable("out", out, {f"operand {position}": x for position, x in enumerate(operands)})


def _all_but_last(steps: Schedule, operands: Sequence[Tensor]) -> Tensors:
    """Run every step but the last, freeing each intermediate once it is used, and give the last step's tensors."""
    tensors: list[Tensor | None] = list(operands)

    def take(numbers: tuple[int, ...]) -> Tensors:
        pair = tensors[numbers[0]], tensors[numbers[1]] if len(numbers) > 1 else None
        for number in numbers:
            tensors[number] = None
        return pair

    for numbers_, settings in steps[:-1]:
        tensors.append(autograd.step(take(numbers_), settings))
    return take(steps[-1][0])
