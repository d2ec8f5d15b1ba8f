import pytest
import torch
from torch import ones

import anystride
from tests.pair.cases import attention_operands, pair_bias, pair_bias_operands, update_operands

OPERATORS = {
    "bias": (pair_bias, lambda: pair_bias_operands(M=3)),
    "attention": (anystride.triangle_attention, attention_operands),
    "update": (anystride.triangle_multiplicative_update, update_operands),
}
CASES = [
    ("bias", {"multiplicity": 2}, ValueError, "multiplicity is 2, but s has 6 samples for z's batch of 2"),
    ("bias", {"multiplicity": 3.0}, TypeError, "multiplicity is 3.0, but an integer"),
    ("bias", {"z": ones(4, 7, 11, 5)}, ValueError, "z has a batch of 4, but a divisor of the 6 samples"),
    (
        "bias",
        {"z": ones(2, 11, 7, 5)},
        ValueError,
        r"z has shape \(2, 11, 7, 5\), but \(B, U, V, C\) = \(2, 7, 11, 5\)",
    ),
    ("bias", {"compute_pair_bias": False}, ValueError, r"\(B, U, V, H\) = \(2, 7, 11, 3\)"),
    ("bias", {"is_cached_z_proj": True}, ValueError, r"\(B, H, U, V\) = \(2, 3, 7, 11\)"),
    ("bias", {"mask": ones(3, 11)}, ValueError, r"mask has shape \(3, 11\)"),
    ("bias", {"num_heads": 4}, ValueError, "num_heads is 4"),
    ("bias", {"w_proj_z": None}, TypeError, "w_proj_z is None, but a tensor"),
    ("bias", {"w_proj_o": ones(12, 9)}, ValueError, "w_proj_o has shape"),
    ("bias", {"b_proj_g": ones(1)}, ValueError, "b_proj_g has shape"),
    ("bias", {"w_ln_z": ones(4)}, ValueError, "w_ln_z has shape"),
    ("bias", {"v": ones(6, 3, 10, 4)}, ValueError, "v has shape"),
    ("bias", {"s": ones(7, 6)}, ValueError, "s has shape"),
    ("bias", {"w_proj_g": ones(12, 6).double()}, TypeError, "w_proj_g has dtype torch.float64"),
    ("bias", {"z": ones(2, 7, 11, 5, device="meta")}, ValueError, "z is on meta"),
    ("bias", {"inf": float("inf")}, ValueError, "inf is inf"),
    ("bias", {"inf": 1e39}, ValueError, "finite in float32"),
    ("bias", {"eps": -1}, ValueError, "eps is -1"),
    ("attention", {"bias": ones(2, 1, 3, 11, 7)}, ValueError, r"bias has shape .* but \(B, 1, H, Q, K\)"),
    ("attention", {"bias": None}, TypeError, "bias is None"),
    ("attention", {"mask": ones(5, 11)}, ValueError, "mask has shape"),
    ("attention", {"q": ones(3, 7, 4)}, ValueError, "q has shape"),
    ("attention", {"k": ones(2, 5, 3, 11, 5)}, ValueError, "k has shape"),
    ("attention", {"k": ones(2, 5, 3, 11, 4).half()}, TypeError, "k has dtype"),
    ("attention", {"kv_lengths": ones(2, 5, 1, 1, 1).int()}, ValueError, "both given"),
    ("attention", {"mask": None, "kv_lengths": ones(2, 5, 1, 1, 1)}, TypeError, "kv_lengths has dtype"),
    ("attention", {"mask": None, "kv_lengths": ones(2, 5).int()}, ValueError, "kv_lengths has shape"),
    ("update", {"direction": "inward"}, ValueError, "direction is 'inward', but 'outgoing' or 'incoming'"),
    ("update", {"precision": "exact"}, ValueError, "precision is 'exact'"),
    ("update", {"g_out_weight": None}, TypeError, "g_out_weight is None"),
    ("update", {"x": ones(2, 7, 6, 5)}, ValueError, "x has shape"),
    ("update", {"mask": ones(2, 7)}, ValueError, "mask has shape"),
    ("update", {"mask": ones(2, 7, 7) * 1j}, TypeError, "mask has dtype"),
    ("update", {"p_in_weight": ones(7, 5)}, ValueError, "even first size"),
    ("update", {"p_out_weight": ones(3, 5)}, ValueError, r"p_out_weight has shape \(3, 5\), but \(C, D\) = \(5, 3\)"),
    ("update", {"norm_out_bias": ones(5)}, ValueError, "norm_out_bias has shape"),
    ("update", {"backend": "gpu"}, ValueError, "backend is 'gpu'"),
]


@pytest.mark.parametrize(("name", "change", "error", "message"), CASES)
def test_bad_input_raises_before_any_kernel(name, change, error, message):
    operator, operands = OPERATORS[name]
    with anystride.trace() as launches, pytest.raises(error, match=message):
        operator(**operands() | change)
    assert not launches


def test_the_registered_operator_checks_its_own_arguments():
    with pytest.raises(ValueError, match="value_norm_weight has shape"):
        torch.ops.anystride.pair_bias(
            ones(1, 2, 3, 4), ones(3), None, ones(5, 4), None, 0.1, torch.float32, "cpu", False, True, ""
        )
