"""The three pair operators under the names of `cuequivariance_torch`."""

import enum
from collections.abc import Callable
from typing import Any

from torch import Tensor

from anystride.compat._modules import provide
from anystride.core.operands import is_integer
from anystride.pair import pair_bias, self_attention
from anystride.pair.triangle import triangle_attention, triangle_multiplicative_update

_POSITIONAL = 18  # the arguments up to attn_scale, which the first two generations share
_NEWEST = {"single_repr", "pair_repr", "w_ln_a", "w_proj_q", "w_proj_k", "w_proj_v"}


TriMulPrecision = enum.IntEnum("TriMulPrecision", "NONE DEFAULT TF32 TF32x3 IEEE", start=-1)


def attention_pair_bias(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    """Takes the calls of cuEquivariance 0.6, of 0.7 to 0.10, and of 0.11 and later."""
    if _NEWEST & keywords.keys() or (len(arguments) > 3 and is_integer(arguments[3])):
        return self_attention.self_attention_pair_bias(*arguments, **keywords)
    last = arguments[_POSITIONAL:]
    oldest = "multiplicity" in keywords or (len(last) > 1 and not isinstance(last[1], bool))
    names = ("compute_pair_bias", "multiplicity") if oldest else ("return_z_proj", "is_cached_z_proj")
    if len(last) > len(names):
        raise TypeError(f"{len(arguments)} arguments are given by position, but at most {_POSITIONAL + 2} are expected")
    ours: Callable[..., tuple[Tensor, Tensor | None]] = pair_bias.attention_pair_bias
    return ours(*arguments[:_POSITIONAL], **dict(zip(names, last, strict=False)), **keywords)


def install() -> None:
    names = attention_pair_bias, triangle_attention, triangle_multiplicative_update, TriMulPrecision
    operators, root, kernels = {x.__name__: x for x in names}, "cuequivariance_torch", "cuequivariance_ops_torch"
    provide(
        {
            root: operators,
            f"{root}.primitives": {},
            f"{root}.primitives.triangle": operators,
            kernels: {"TriMulPrecision": TriMulPrecision},
            # OpenFold3 runs its own code up to this many tokens.
            f"{kernels}.triangle_attention": {"CUEQ_TRIATTN_FALLBACK_THRESHOLD": 0},
        }
    )
