"""`patch`'s rows for diffusers, whose attention modules hand each call to a processor."""

import types
from typing import Any

import torch
from diffusers.models import attention_dispatch

from anystride.compat._rebinding import ATTENTION, names_in, rebound
from anystride.compat._rows import library_of, replacing
from anystride.core import tracing

_REGISTRY, _NATIVE = attention_dispatch._AttentionBackendRegistry, attention_dispatch.AttentionBackendName.NATIVE
_DISPATCH = "dispatch_attention_fn"


def _dispatch(*arguments: Any, backend: Any = None, **keywords: Any) -> Any:
    """diffusers' native back end becomes ours. Any other that the user has chosen stays."""
    plain = keywords.pop("parallel_config", None) if keywords.get("parallel_config") is None else True
    if (
        plain is None
        and "attention_kwargs" not in keywords
        and (backend or _REGISTRY.get_active_backend()[0]) == _NATIVE
    ):
        return rebound(_REGISTRY._backends[_NATIVE])(*arguments, **keywords)
    tracing.skip("attention", "another of diffusers' back ends is chosen")
    return attention_dispatch.dispatch_attention_fn(*arguments, backend=backend, **keywords)


class _Processor:
    """A processor's own code, with our attention. The module reads the signature of its `__call__`."""

    def __init__(self, module: Any) -> None:
        code = rebound(type(module.processor).__call__, **{_DISPATCH: _dispatch})
        self._module, self.__dict__["__call__"] = module, types.MethodType(code, module.processor)

    def __call__(self, _: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return vars(self)["__call__"](self._module, *arguments, **keywords)


class _Attention:
    """The module as its `forward` sees it, with that processor."""

    def __init__(self, module: Any) -> None:
        self._module, self.processor = module, _Processor(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def attention(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """The processor is looked up on every call, since users change it."""
    ours = not torch.compiler.is_compiling() and _is_known(type(module.processor).__call__)
    if not ours:
        tracing.skip("attention", "its processor is not one of diffusers' own that call PyTorch's attention")
    return type(module).forward(_Attention(module) if ours else module, *arguments, **keywords)


def _is_known(call: Any) -> bool:
    return library_of(call) == "diffusers" and not {ATTENTION, _DISPATCH}.isdisjoint(names_in(call))


def _has_processor(module: Any) -> bool:
    forward = type(module).forward
    return library_of(forward) == "diffusers" and "processor" in names_in(forward) and "super" not in names_in(forward)


ROWS = [replacing(_has_processor, attention, "attention")]
