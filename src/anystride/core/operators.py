"""The one way in which operators are registered with PyTorch. It rests on private names.

The public routes each fail somewhere: under `torch.func.jvp` a `custom_op` silently gives zeros, and an
`autograd.Function` that has a `jvp` does not compile whole. So the derivatives are registered as the operator's own
autograd kernel, as those of built-in operators are. Nothing here imports the compiler.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy
import torch
from numpy.typing import NDArray
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from anystride.core import versions
from anystride.core.layouts import may_overlap

Tensors: TypeAlias = Sequence[torch.Tensor | None]
Results: TypeAlias = tuple[torch.Tensor, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Settings = TypeVar("_Settings")
_library = torch.library.Library("anystride", "DEF")
_ELEMENT = bytearray(16)


@dataclass(slots=True)
class Call:
    """A call of an operator, as its derivatives see it."""

    tensors: Tensors
    settings: Sequence[Any]
    results: Results
    """Those that the operator keeps."""


@dataclass(frozen=True)
class Rules:
    """What defines an operator. Its arguments are tensors, which may be None, and then settings."""

    compute: Callable[[Tensors, Sequence[Any]], Results]
    fake: Callable[[Tensors, Sequence[Any]], Results]
    """Uninitialised results, with the very shapes, strides and types that `compute` gives."""
    batch: Callable[[int, Sequence[int | None], Tensors, Sequence[Any]], Results]
    """For `vmap`: from the batch's size and each tensor's batch axis, results with that axis first."""
    backward: Callable[[Call, Tensors, Sequence[bool]], Tensors]
    """From the results' gradients, the gradient of each tensor that needs one. None stands for zeros."""
    tangents: Callable[[Call, Tensors], Tensors]
    """From the tensors' tangents, those of the results. None stands for zeros."""
    kept_results: tuple[int, ...] = ()
    """The positions of results that the derivatives need."""
    held: tuple[int, ...] = ()
    """The positions of small tensors that are filled in later. Hooks and checkpointing would replace a saved one."""
    unread: Callable[[Sequence[bool], Any], Sequence[int]] | None = None
    """From which gradients are needed and the settings, the positions of tensors whose values backward will not use.
    Those are not saved, so they may be freed, or changed in place."""
    alone: Callable[[Tensors, Sequence[Any]], Results] | None = None
    """In place of `compute` where no derivative can follow. It may leave out the constant results, which come last."""
    constant_results: tuple[int, ...] = ()
    """The positions of results that have no derivative."""
    waits: bool = False
    """Whether a call may read a table on the host, so that the compiler must keep it out of CUDA graphs."""


class Operator:
    """`torch.ops.anystride.<name>`, known to autograd in both modes, to `torch.func` and to `torch.compile`."""

    def __init__(self, name: str, tensors: str, settings: str, results: int, rules: Rules) -> None:
        self._rules, self._count, self._single = rules, tensors.count(",") + 1, results == 1
        returns = ", ".join(["Tensor"] * results)
        # Results take their strides from the operands', so the compiler must pass those that it traced with.
        tags = [versions.EXACT_STRIDES, *versions.NOT_IN_GRAPHS * rules.waits]
        _library.define(f"{name}({tensors}, {settings}) -> ({returns})", tags=tags)
        self.overload = getattr(torch.ops.anystride, name).default
        self._derivatives, self._alone = _derivatives(name, rules), rules.alone or rules.compute

        _library.impl(name, self._adapt(rules.compute), "CompositeExplicitAutograd")
        _library.impl(name, self._differentiable, "Autograd", with_keyset=True)
        for lazy_bit in ("Conjugate", "Negative"):  # or the dispatcher would copy such operands first
            _library.impl(name, torch.library.fallthrough_kernel, lazy_bit)
        torch.library.register_fake(self.overload, self._adapt(rules.fake), lib=_library)
        torch.library.register_vmap(self.overload, self._batched, lib=_library)

    def __call__(self, tensors: Tensors, settings: Sequence[Any]) -> Results:
        if torch.compiler.is_compiling() or _profiling() or not _unobserved(tensors):
            return self.as_tuple(self.overload(*tensors, *settings))
        return self.direct(tensors, settings)

    def direct(self, tensors: Tensors, settings: Sequence[Any]) -> Results:
        """Go round the dispatcher, for tensors that are known to be plain."""
        if _grad_enabled() and _any_requires_grad(*tensors):
            results: Results = self._derivatives.apply(None, settings, *tensors)
            return results
        return self._alone(tensors, settings)

    def as_tuple(self, results: Any) -> Results:
        return (results,) if self._single else tuple(results)

    def as_returned(self, results: Tensors) -> Any:
        return results[0] if self._single else tuple(results)

    def split(self, arguments: Sequence[Any]) -> tuple[Tensors, Sequence[Any]]:
        return arguments[: self._count], arguments[self._count :]

    def _adapt(self, rule: Callable[[Tensors, Sequence[Any]], Results]) -> Callable[..., Any]:
        return lambda *arguments: self.as_returned(rule(*self.split(arguments)))

    def _batched(self, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
        return self.as_returned(self._rules.batch(info.batch_size, axes[: self._count], *self.split(arguments))), 0

    def _differentiable(self, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        recording = torch.is_grad_enabled()

        def beneath_autograd(tensors: Tensors, settings: Sequence[Any]) -> Results:
            # `apply` switches both modes off, but outer levels of `torch.func` still need them.
            with (
                torch.set_grad_enabled(recording),
                forward_ad._set_fwd_grad_enabled(True),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return self.as_tuple(
                    self.overload.redispatch(keys & torch._C._after_autograd_keyset, *tensors, *settings)
                )

        tensors, settings = self.split(arguments)
        if _unobserved(tensors) and not is_recorded(tensors):  # as in the code that `torch.compile` generates
            return self.as_returned(self._rules.compute(tensors, settings))
        with enable_single_level_autograd_function():
            return self.as_returned(self._derivatives.apply(beneath_autograd, settings, *tensors))


class _Unread(NamedTuple):
    """What backward needs to know of a contiguous CPU tensor whose values it will not use."""

    shape: torch.Size
    dtype: torch.dtype

    @staticmethod
    def of(x: torch.Tensor) -> "_Unread | torch.Tensor":
        """A gradient takes its operand's strides, so a tensor with others is held. So is a parameter, which is free."""
        return _Unread(x.shape, x.dtype) if type(x) is torch.Tensor and x.is_cpu and x.is_contiguous() else x.detach()

    def stand_in(self) -> torch.Tensor:
        """One element, expanded."""
        return torch.frombuffer(_ELEMENT, dtype=self.dtype).as_strided(self.shape, [0] * len(self.shape))


def _derivatives(name: str, rules: Rules) -> Any:
    kept_results, constant_results = rules.kept_results, rules.constant_results

    def forward(ctx: Any, dispatch: Callable[..., Results] | None, settings: Sequence[Any], *tensors: Any) -> Results:
        """With no way to dispatch, the call is a direct one."""
        results = (dispatch or rules.compute)(tensors, settings)
        kept = [*tensors, *[results[position] for position in kept_results]]
        if dispatch:
            ctx.save_for_forward(*kept)
        held: dict[int, Any] = {position: tensors[position] for position in rules.held}
        for position in rules.unread(ctx.needs_input_grad[2:], settings) if rules.unread else ():
            if (x := tensors[position]) is not None:
                held[position], kept[position] = _Unread.of(x), None
        ctx.call = settings, held
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        if rules.alone and not dispatch:
            return results[: -len(constant_results)]
        ctx.mark_non_differentiable(*[results[position] for position in constant_results])
        return results

    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Tensors:
        saved: Any = ctx.saved_tensors
        needed, (settings, held) = ctx.needs_input_grad[2:], ctx.call
        if held:
            saved = list(saved)
            for position, x in held.items():
                saved[position] = x.stand_in() if type(x) is _Unread else x
        if (first := gradients[0]) is not None and first.is_sparse:
            gradients = first.to_dense(), *gradients[1:]
        count = len(needed)
        return None, None, *rules.backward(Call(saved[:count], settings, saved[count:]), gradients, needed)

    def jvp(ctx: Any, _: None, __: None, *tangents: torch.Tensor | None) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            saved = ctx.saved_tensors
            primals: list[Any] = [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in saved]
            call = Call(primals[: len(tangents)], ctx.call[0], tuple(primals[len(tangents) :]))
            return tuple(rules.tangents(call, tangents))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    methods["_compiled_autograd_key"] = staticmethod(torch.autograd.Function._compiled_autograd_key)
    return type(name.title().replace("_", ""), (_SingleLevelFunction,), methods)


def composite(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """Register a function of other operators, so that `torch.jit.trace` records it as one call."""
    _library.define(f"{name}{schema}")
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.anystride, name).default


def settings_from(kind: Callable[..., _Settings], given: Sequence[Any]) -> _Settings:
    """A named tuple of settings, from itself or from the dispatcher's arguments, which have lists for tuples."""
    if type(given) is kind:
        return given  # type: ignore[return-value]
    return kind(*[tuple(x) if isinstance(x, list) else x for x in given])


def samples(size: int, axes: Sequence[int | None], tensors: Tensors) -> list[list[Any]]:
    """The tensors of each sample under `vmap`. An empty batch has one sample of zeros, to learn the shapes from."""

    def sample(x: torch.Tensor | None, axis: int | None, number: int) -> torch.Tensor | None:
        return x if x is None or axis is None else x.select(axis, number) if size else x.sum(axis, dtype=x.dtype)

    return [[sample(*pair, number) for pair in zip(tensors, axes, strict=True)] for number in range(max(size, 1))]


def one_by_one(
    operator: Operator, size: int, axes: Sequence[int | None], tensors: Tensors, settings: Sequence[Any]
) -> Results:
    """For a `batch` rule: a call for each sample."""
    results = [operator.as_tuple(operator.overload(*call, *settings)) for call in samples(size, axes, tensors)]
    return tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))


def push_forward(formula: Callable[[Tensors], Tensors], tensors: Tensors, tangents: Tensors) -> Tensors:
    """For a `tangents` rule: the derivative along these tangents of a formula in plain PyTorch."""
    with forward_ad._set_fwd_grad_enabled(True):
        primals = [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in tensors]
        duals = [x if x is None or dot is None else _dual(x, dot) for x, dot in zip(primals, tangents, strict=True)]
        return [None if y is None else forward_ad.unpack_dual(y, level=0).tangent for y in formula(duals)]


def _dual(x: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    """A dual tensor's two parts share one layout, which must not overlap. PyTorch mostly hands them over so."""
    if x.stride() != tangent.stride() or may_overlap(tuple(x.shape), x.stride()):
        x, tangent = x.contiguous(), tangent.contiguous()
    dual: torch.Tensor = forward_ad.make_dual(x, tangent, level=0)
    return dual


def pull_back(
    formula: Callable[[Tensors], Tensors], tensors: Tensors, gradients: Tensors, needed: Sequence[bool]
) -> Tensors:
    """For a `backward` rule: the needed gradients of a formula in plain PyTorch."""
    varied = {n: x for n, x in enumerate(tensors) if x is not None and needed[n]}

    def reached(given: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        results = formula([given.get(n, x) for n, x in enumerate(tensors)])
        return {n: y for n, y in enumerate(results) if y is not None and gradients[n] is not None}

    if not varied or all(gradient is None for gradient in gradients):
        return [None] * len(tensors)
    # `torch.func` refuses to run under saved-tensor hooks, such as `save_on_cpu`'s, so they are set aside meanwhile.
    autograd, hooks = torch._C._autograd, []
    try:
        while (top := versions.top_saved_tensor_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            hooks.append(top)
        results, backward, *_ = torch.func.vjp(reached, varied)
        found: dict[int, torch.Tensor] = backward({n: gradients[n] for n in results})[0] if results else {}
    finally:
        for pack, unpack in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(pack, unpack)
    return [found.get(n) for n in range(len(tensors))]


def dispatch_keys(*names: str) -> int:
    keys = [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names]
    return int(functools.reduce(torch.DispatchKeySet.__or__, keys).raw_repr())


_UNUSUAL_FOR_THREAD = ~dispatch_keys("BackendSelect", "ADInplaceOrView")
UNUSUAL_FOR_CPU = ~dispatch_keys("CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView", "Conjugate", "Negative")
_UNUSUAL_FOR_TENSOR = UNUSUAL_FOR_CPU & ~dispatch_keys("CUDA", "AutogradCUDA", "AutocastCUDA")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_keys_of_thread, _keys_of_tensor = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_keys
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_grad_enabled, _any_requires_grad = torch.is_grad_enabled, versions.any_requires_grad
_profiling, _in_function_mode = torch._C._autograd._profiler_enabled, torch._C._is_torch_function_mode_enabled


def _unobserved(tensors: Tensors, unusual: int = _UNUSUAL_FOR_TENSOR) -> bool:
    """Whether nothing but plain autograd would see the call. Going round the dispatcher then saves most of the cost
    of a small one."""
    if _keys_of_thread().raw_repr() & _UNUSUAL_FOR_THREAD or forward_ad._current_level >= 0 or _in_function_mode():
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or _keys_of_tensor(x).raw_repr() & unusual):
            return False
    return True


def are_plain(tensors: Sequence[Any], required: int) -> bool:
    """Whether these are strided CPU tensors that only plain autograd is watching. After so many, any may be None."""
    if torch.compiler.is_compiling() or _profiling():
        return False
    for x in tensors[:required]:
        if x is None:
            return False
    return _unobserved(tensors, UNUSUAL_FOR_CPU)


def is_plain_inference(tensors: Sequence[Any]) -> bool:
    """Whether nothing in this thread would see a call on these tensors, if they are plain ones."""
    if _is_dynamo_compiling() or (_grad_enabled() and _any_requires_grad(*tensors)):
        return False
    unusual = _keys_of_thread().raw_repr() & _UNUSUAL_FOR_THREAD
    return not (unusual or forward_ad._current_level >= 0 or _in_function_mode() or _profiling())


def is_recorded(tensors: Tensors) -> bool:
    """Whether autograd would record a call on these tensors."""
    return _grad_enabled() and _any_requires_grad(*tensors)


def is_eager(tensors: Tensors) -> bool:
    """Whether these are plain tensors that nothing but plain autograd is following."""
    return not torch.compiler.is_compiling() and _unobserved(tensors)


def unwatched(tensors: Tensors) -> bool:
    """Whether these are plain tensors that no part of PyTorch is following, so that a kernel may write in place."""
    return not torch.compiler.is_compiling() and _unobserved(tensors) and not is_recorded(tensors)


def within_two_derivatives() -> bool:
    """Whether `torch.func` is taking a second derivative. It cannot then run `pull_back` within another rule."""
    if torch.compiler.is_compiling():
        return False
    kinds = torch._C._functorch.TransformType
    return sum(x.key() in (kinds.Grad, kinds.Jvp) for x in torch._C._functorch.get_interpreter_stack() or ()) > 1


def on_host(table: torch.Tensor) -> NDArray[numpy.int64]:
    """The integers of a small tensor, also from within `torch.func`'s derivatives."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(table):
        if functorch.is_batchedtensor(table):
            raise RuntimeError(
                "offsets that vary under vmap are supported only up to first derivatives in reverse mode"
            )
        table = functorch.get_unwrapped(table)
    copies: list[NDArray[numpy.int64]] = getattr(table, "_anystride_copies", [])
    if not copies:
        with torch._C._DisableFuncTorch():
            copies.append(table.numpy(force=True).astype(numpy.int64, copy=False))
    return copies[0]


def read_once(table: torch.Tensor) -> torch.Tensor:
    """Mark a table that nothing will change, so that backward need not wait for the device to read it again.

    A user's own tensor is never marked: a kernel may rewrite it, and leave no trace in its version.
    """
    if not torch.compiler.is_compiling() and has_memory(table):
        table._anystride_copies = []  # type: ignore[attr-defined]
    return table


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


def has_memory(tensor: torch.Tensor) -> bool:
    """False for meta and fake tensors, and for the wrappers of `torch.func`."""
    return type(tensor) in _PLAIN and not tensor.is_meta and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def evaluated_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
