"""Bad input raises before any kernel runs, naming the argument, what it got and what was expected."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import anystride
from tests.attention.cases import qkv, randn

ones = torch.ones

BAD = [
    ({"query": [[1.0]]}, TypeError, "query is of type list, but a tensor is expected"),
    ({"key": None}, TypeError, "key is of type NoneType"),
    ({"bias": 0.5}, TypeError, "bias is of type float"),
    ({"query": ones(10)}, ValueError, r"query has shape \(10,\), but at least two axes"),
    ({"key": ones(2, 3, 43, 11)}, ValueError, r"key has shape \(2, 3, 43, 11\), but its last size .* \(2, 3, 21, 10\)"),
    ({"value": ones(2, 3, 44, 13)}, ValueError, r"value has shape \(2, 3, 44, 13\), but its length .* key"),
    ({"key": ones(5, 3, 43, 10)}, ValueError, r"key has shape .* do not broadcast with \(2, 3\)"),
    ({"query": ones(2, 6, 21, 10)}, ValueError, "key has shape .* pass enable_gqa=True"),
    ({"query": ones(2, 7, 21, 10), "enable_gqa": True}, ValueError, "key has shape .* heads are expected to divide"),
    ({"query": ones(6, 21, 10), "key": ones(2, 43, 10), "enable_gqa": True}, ValueError, "value has 3 heads"),
    ({"attn_mask": ones(2, 21, 43)}, ValueError, r"attn_mask has shape \(2, 21, 43\), .* scores' \(2, 3, 21, 43\)"),
    ({"attn_mask": ones(4, 2, 3, 21, 43)}, ValueError, "attn_mask has shape .* does not broadcast"),
    ({"bias": ones(43, 21)}, ValueError, r"bias has shape \(43, 21\)"),
    ({"attn_mask": causal_lower_right(20, 43)}, ValueError, "attn_mask is a causal bias for 20 queries"),
    ({"bias": causal_lower_right(21, 43)}, TypeError, "bias is a CausalBias"),
    ({"key": ones(43, 10).double()}, TypeError, "key has dtype torch.float64, .* query, which has torch.float32"),
    ({"query": ones(21, 10).long()}, TypeError, "query has dtype torch.int64, but float32"),
    ({"value": ones(43, 13).cfloat()}, TypeError, "value has dtype torch.complex64"),
    ({"attn_mask": ones(43).long()}, TypeError, "attn_mask has dtype torch.int64, but bool, float32 or query's"),
    ({"attn_mask": ones(43).half()}, TypeError, "attn_mask has dtype torch.float16"),
    ({"bias": ones(43).bool()}, TypeError, "bias has dtype torch.bool, but float32"),
    ({"value": ones(43, 13, device="meta")}, ValueError, "value is on meta, but is expected on cpu"),
    ({"attn_mask": ones(21, 43).to_sparse()}, TypeError, "attn_mask has layout torch.sparse_coo"),
    ({"key": torch.nested.nested_tensor([ones(2, 10)], layout=torch.jagged)}, TypeError, "key is a nested tensor"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5, but a probability from 0 to 1"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    ({"dropout_p": math.nan}, ValueError, "dropout_p is nan"),
    ({"dropout_p": "0.1"}, TypeError, "dropout_p is '0.1', but a number"),
    ({"scale": math.inf}, ValueError, "scale is inf, but a finite number"),
    ({"scale": randn()}, TypeError, "scale is tensor.* but a number"),
    ({"softcap": 0}, ValueError, "softcap is 0.0, but a positive number"),
    ({"softcap": 1e39}, ValueError, "softcap is 1e.39, but a positive number"),
    ({"is_causal": "no"}, TypeError, "is_causal is 'no', but True or False"),
    ({"is_causal": ones(21, 43)}, TypeError, "is_causal is tensor"),
    ({"window": 5}, TypeError, r"window is 5, but a pair \(left, right\)"),
    ({"window": (1.5, 0)}, TypeError, r"window is \(1.5, 0\)"),
    ({"window": (-1, -1)}, ValueError, r"window is \(-1, -1\), which holds no key"),
    ({"backend": "gpu"}, ValueError, "backend is 'gpu', but 'cpu', 'triton', 'reference' or None"),
]


@pytest.mark.parametrize(("arguments", "kind", "message"), BAD, ids=[row[2][:30] for row in BAD])
def test_bad_input(arguments, kind, message):
    arguments = qkv() | {"dropout_p": 0.5} | arguments
    state = torch.get_rng_state()
    with anystride.trace() as launches, pytest.raises(kind, match=message):
        anystride.scaled_dot_product_attention(**arguments)
    assert not launches and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kept", [0, 100])
def test_an_operand_whose_memory_was_freed(kept):
    """As FSDP leaves its parameters between uses."""
    operands = qkv()
    result = anystride.scaled_dot_product_attention(**operands)
    operands["key"].untyped_storage().resize_(kept)
    for run in (lambda: anystride.scaled_dot_product_attention(**operands), result.sum().backward):
        with pytest.raises(RuntimeError, match=f"key .* storage has {kept} bytes"):
            run()


def test_the_registered_operator_checks_its_own_arguments():
    query, key, value = qkv().values()
    settings = None, None, None, None, 0.0, torch.float32, "cpu", None, True
    with pytest.raises(ValueError, match="mask has shape"):
        torch.ops.anystride.attention(query, key, value, ones(22, 43), None, None, *settings)
    with pytest.raises(TypeError, match=r"seed has dtype torch\.int8"):
        torch.ops.anystride.attention(query, key, value, None, None, torch.tensor(1, dtype=torch.int8), *settings)
    with pytest.raises(TypeError, match=r"key has dtype torch\.int64"):
        torch.ops.anystride.attention(query, key.long(), value, None, None, None, *settings)
    result, statistics = torch.ops.anystride.attention(query, key, value, None, None, None, *settings)
    with pytest.raises(ValueError, match="statistics has shape"):
        tensors = query, key, value, None, None, None, result, statistics[:1], result
        torch.ops.anystride.attention_backward(*tensors, *settings, "", "", [], False, [True] * 5 + [False])


@pytest.mark.parametrize("changed", ["query", "bias", "result"])
def test_a_change_in_place_before_backward_raises(changed):
    tensors = {name: x * 1 for name, x in (qkv() | {"bias": randn(43)}).items()}
    tensors["result"] = result = anystride.scaled_dot_product_attention(**tensors)
    tensors[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
