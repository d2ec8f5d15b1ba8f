"""Binds plans to the kernel or to PyTorch's matrix product, keeps them by layout, and runs them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.contraction import library
from anystride.contraction.axes import RESULT, Axis, Run, axes_of, in_chunks
from anystride.contraction.gpu import kernel
from anystride.contraction.gpu.plan import Groups, Mode, Plan, plan_contraction, tiles_of
from anystride.contraction.problem import OPERANDS, Settings, accumulation_type
from anystride.core.allocation import allocate
from anystride.core.axes import extent
from anystride.core.layouts import Layout, layouts_from, signature
from anystride.core.operands import HALF, check_storage, reaches_of
from anystride.core.operators import Tensors
from anystride.gpu.launch import Launch, Scalar
from anystride.gpu.machine import Machine, Types, machine_for, types_for
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import sizes_of, strides_of, view_of

_NAMES = (*OPERANDS, "out")
_SCALARS = ("alpha_real", "alpha_imaginary", "beta_real", "beta_imaginary")
_FEWEST_STEPS, _PARTIAL_BYTES = 8, 16_000_000  # of a chunk, and of all chunks' results together


class _Options(NamedTuple):
    alpha: str
    beta: str
    blas: bool
    precision: str | None


def contract(operands: Tensors, settings: Settings) -> Tensor:
    assert operands[0] is not None
    result = allocate(settings.layout, operands[0].device)
    contract_into(operands, settings, result, 0)
    return result


def contract_into(
    operands: Tensors, settings: Settings, out: Tensor, beta: complex, precision: str | None = None
) -> None:
    tensors, alpha = (*operands, out), settings.alpha
    kinds = ("" if x == plain else "complex" if x.imag else "real" for x, plain in ((alpha, 1), (beta, 0)))
    options = _Options(next(kinds), next(kinds), library.takes(alpha, beta) and precision is None, precision)
    reaches, cleared, run = _program(signature(tensors), settings._replace(alpha=1), options, machine_for(out.device))
    check_storage(tensors, reaches)
    if cleared:
        out.mul_(beta) if beta else out.zero_()
    run(operands[0], operands[1], out, alpha, beta)


def _parts(layout: Layout) -> int:
    return 1 + layout.dtype.is_complex


@functools.lru_cache(maxsize=1024)
def _program(
    described: Any, settings: Settings, options: _Options, machine: Machine
) -> tuple[dict[int, tuple[str, int]], bool, Run]:
    """What the tensors reach, whether some of the result lies outside the sum, and what to run."""
    layouts = layouts_from(_NAMES, described)
    tensors, result = list(map(layouts.get, _NAMES)), layouts["out"]
    if not (result.dtype.is_floating_point or result.dtype.is_complex):
        raise TypeError(f"the result has type {result.dtype}, but a floating or complex one is expected")
    axes = axes_of(tensors, settings, _parts)
    if axes is None:
        return {}, True, lambda *_: None
    cleared = extent(axis for axis in axes if not axis.summed) < math.prod(result.shape)
    if options.blas and (matrices := library.as_matrices(tensors, axes, _parts(result))):
        return reaches_of(_NAMES, layouts), cleared, matrices.run

    operands = [x for x in tensors[:RESULT] if x]
    wide = accumulation_type(operands, result.dtype)
    coarse = next((dtype for dtype in (settings.precision, result.dtype) if dtype in HALF), wide)
    needed, factors = wide if wide == torch.float64 else coarse, [x.dtype.to_real() for x in operands]
    counts = [extent(axis for axis in axes if axis.summed)]
    types = types_for(machine, needed, factors, layouts.values(), counts, options.precision)
    return reaches_of(_NAMES, layouts), cleared, _bind(tensors, axes, wide, types, options, machine)


def _bind(
    tensors: Sequence[Layout | None],
    axes: Sequence[Axis],
    wide: torch.dtype,
    types: Types,
    options: _Options,
    machine: Machine,
) -> Run:
    complex_ = any(x and x.dtype.is_complex for x in tensors)
    plan, dtype = plan_contraction(axes, types, complex_, machine), wide.to_complex() if complex_ else wide
    sizes = Groups(*(extent(axes[n] for n in group) for group in plan.groups))
    elements = sizes.batch * sizes.rows * sizes.columns
    chunks = min(
        2 * machine.processors // tiles_of(sizes, plan.tiling),
        sizes.depth // (_FEWEST_STEPS * plan.tiling.depth),
        _PARTIAL_BYTES // (elements * dtype.itemsize),
    )
    if chunks < 2 or plan.route == "map":
        return _stage(tensors, axes, plan, types, options, machine)

    # Each chunk sums into its own dense copy of the result, and a second contraction sums over the chunks.
    scattering, gathering, step = in_chunks(axes, chunks, 1 + complex_)
    partials = Layout((chunks * elements,), (1,), dtype)
    plain = options._replace(alpha="", beta="")
    scatter = _stage((*tensors[:RESULT], partials), scattering, plan, types, plain, machine, (chunks, step))
    final = plan_contraction(gathering, types, complex_, machine)
    gather = _stage((partials, None, tensors[RESULT]), gathering, final, types, options, machine)

    def run(first: Tensor | None, second: Tensor | None, result: Tensor, alpha: complex, beta: complex) -> None:
        memory = allocate(partials, result.device)
        scatter(first, second, memory, 1, 0)
        gather(memory, None, result, alpha, beta)

    return run


def _stage(
    tensors: Sequence[Layout | None],
    axes: Sequence[Axis],
    plan: Plan,
    types: Types,
    options: _Options,
    machine: Machine,
    chunks: tuple[int, int] = (1, 0),
) -> Run:
    """`chunks` is their number, and the stride between their results."""
    groups = [[axes[n] for n in group] for group in plan.groups]
    views = [
        x and view_of(name, x, Groups(*(strides_of(group, position) for group in groups)))
        for position, (name, x) in enumerate(zip(_NAMES, tensors, strict=True))
    ]

    def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
        terms = extent(groups[-1]) // chunks[0] // (tiling.depth if plan.route == "sum" else 1)
        mode = Mode(types.summing(terms), tiling, plan.route, options.alpha, options.beta)
        programs = tiles_of(Groups(*map(extent, groups)), tiling) * chunks[0]
        return programs, (*views, Groups(*map(sizes_of, groups)), *chunks, *map(Scalar, _SCALARS), mode)

    launch = Launch(kernel.contract, machine, plan.tiling, bind)

    def run(first: Tensor | None, second: Tensor | None, result: Tensor, alpha: complex, beta: complex) -> None:
        numbers = map(float, (alpha.real, alpha.imag, beta.real, beta.imag))
        launch(dict(zip((*_NAMES, *_SCALARS), (first, second, result, *numbers), strict=True)))

    return run
