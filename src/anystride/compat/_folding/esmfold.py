"""`patch`'s rows for transformers' ESMFold."""

from typing import Any

from torch import Tensor

from anystride.compat._folding import openfold
from anystride.compat._folding.recognising import Table, linear, norm, stock
from anystride.folding.layers import pair_bias
from anystride.folding.pieces import in_pieces

TABLE = Table(
    "transformers.models.esm.modeling_esmfold",
    "chunk_size inplace_safe _inplace_chunk_size use_memory_efficient_kernel use_lma",
)


@TABLE.fuses("EsmFoldResidueMLP", children="mlp", runs="linear, in pieces")
def transition(module: Any, x: Tensor) -> Tensor:
    normalise, first, activation, second, dropout = stock(module.mlp, "Sequential")
    stock(activation, "ReLU")

    def of_rows(rows: Tensor, layers: Any) -> Tensor:
        normalise, first, second = layers
        result: Tensor = second(first(normalise(rows), "relu"))
        return result

    layers = norm(normalise), linear(first), linear(second)
    result: Tensor = x + dropout(in_pieces(of_rows, [x], layers, first.out_features))
    return result


@TABLE.fuses(
    "EsmFoldTriangleMultiplicativeUpdate",
    children=openfold.UPDATE_CHILDREN + openfold.SEPARATE,
    runs="triangle_multiplicative_update",
)
def triangle_update(
    module: Any,
    z: Tensor,
    mask: Tensor | None = None,
    inplace_safe: bool = False,
    _add_with_inplace: bool = False,
    *_: Any,
    **__: Any,
) -> Tensor:
    return openfold.triangle_update(module, z, mask, inplace_safe and _add_with_inplace)


@TABLE.fuses("EsmFoldTriangleAttention", children="layer_norm linear mha", runs="triangle attention")
def triangle_attention(module: Any, x: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return openfold.triangle_attention(module, module.linear, x, mask)


@TABLE.fuses("EsmFoldPairToSequence", children="layernorm linear", runs="pair bias")
def pair_to_sequence(module: Any, pairwise_state: Tensor) -> Tensor:
    return pair_bias(pairwise_state, norm(module.layernorm), linear(module.linear)).movedim(-3, -1)
