"""What each of two processes does in `test_distributed`. It prints the outcome of every check as JSON."""

import copy
import json
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import anystride
from anystride import Vi, Vj, ragged

OFFSETS = torch.tensor([0, 2, 2, 7])


def attention(**options):
    return lambda *x: anystride.scaled_dot_product_attention(*x, **options)


def einsum(equation):
    return lambda *x: anystride.einsum(equation, *x)


def pair_bias(s, q, z, mask, w_z, w_g, w_o, b_o):
    return anystride.attention_pair_bias(s, q[0], q[1], q[2], z, mask, 2, w_z, w_g, w_o, b_proj_o=b_o, inf=2.0)


def pair_bias_rows(s, q, k, z, w_z, w_g, w_o):
    return anystride.attention_pair_bias(s, q, k, k, z, None, 2, w_z, w_g, w_o)


def update(direction):
    def function(x, mask, p_in, g_in, p_out, g_out, norm):
        weights = {"p_in_weight": p_in, "g_in_weight": g_in, "p_out_weight": p_out, "g_out_weight": g_out}
        return anystride.triangle_multiplicative_update(x, direction, mask, norm, **weights)

    return function


def gaussian(x, y, b):
    return (-Vi(x).sqdist(Vj(y)) / 2.5).exp() @ b


QKV, POINTS = [(3, 4, 5, 6), (3, 4, 7, 6), (3, 4, 7, 2)], [(7, 3), (9, 3), (9, 2)]
PAIR = [(4, 5, 6), (3, 4, 2, 5, 3), (2, 5, 5, 4), (2, 5), (2, 4), (6, 6), (7, 6), (7,)]
UPDATE = [(2, 5, 5, 4), (2, 5, 5), (6, 4), (6, 4), (4, 3), (4, 4), (4,)]
TRIANGLE = [(1, 5, 2, 5, 3)] * 3 + [(1, 1, 2, 5, 5)]
WHOLE = [None] * 5

# The function, its operands' shapes and sharded axes, the result's placement, and the collectives of forward.
CASES = {
    "attention by batch": (attention(is_causal=True), [*QKV, (4, 5, 7)], [0, 0, 0, None], "S(0)", 0),
    "attention by heads": (attention(), [*QKV, (4, 5, 7)], [1, 1, 1, 0], "S(1)", 0),
    "attention by grouped heads": (attention(enable_gqa=True), [QKV[0], *[(3, 2, 7, 6)] * 2], [1, 1, 1], "S(1)", 0),
    "attention with one head of keys": (attention(), [QKV[0], *[(3, 1, 7, 6)] * 2], [1, None, None], "S(1)", 0),
    "attention by queries": (attention(), QKV, [2, None, None], "S(2)", 0),
    "causal attention gathers its queries": (attention(is_causal=True), QKV, [2, None, None], "R", 1),
    "triangle attention by rows": (anystride.triangle_attention, TRIANGLE, [1, 1, 1, None], "S(1)", 0),
    "triangle attention by heads": (anystride.triangle_attention, TRIANGLE, [2, 2, 2, 2], "S(2)", 0),
    "pair bias by batch": (pair_bias, PAIR, [0, 1, 0, 0, *WHOLE[:4]], "S(0)", 0),
    "pair bias by heads": (pair_bias, PAIR, [None, 2, None, None, 0, 0, 1, None], "R", 1),
    "pair bias by rows": (
        pair_bias_rows,
        [(1, 5, 6), (1, 2, 5, 3), (1, 2, 5, 3), (1, 5, 5, 4), *PAIR[4:7]],
        [1, 2, None, 1, *WHOLE[:3]],
        "S(1)",
        0,
    ),
    "update by batch": (update("outgoing"), UPDATE, [0, 0, *WHOLE], "S(0)", 0),
    "outgoing update by rows": (update("outgoing"), UPDATE, [1, 1, *WHOLE], "S(1)", 1),
    "incoming update by rows": (update("incoming"), UPDATE, [1, 1, *WHOLE], "S(1)", 1),
    "a free label": (einsum("iaj,jk->kai"), [(5, 2, 3), (3, 4)], [0, None], "S(2)", 0),
    "a summed label": (einsum("iaj,jk->kai"), [(5, 2, 3), (3, 4)], [2, 0], "P(sum)", 0),
    "the smaller operand moves": (einsum("ij,jk->ik"), [(2, 3), (3, 9)], [0, 1], "S(1)", 1),
    "a chain": (einsum("ij,jk,kl->il"), [(9, 3), (3, 4), (4, 5)], [0, None, None], "S(0)", 0),
    "a diagonal": (einsum("ii,ij->j"), [(4, 4), (4, 3)], [0, None], "R", 1),
    "tensordot": (lambda a, b: anystride.tensordot(a, b, 1), [(2, 5), (5, 3)], [1, 0], "P(sum)", 0),
    "ragged columns": (
        lambda x, w, b: ragged.segment_matmul(x, OFFSETS, w, b),
        [(7, 4), (3, 4, 5), (3, 5)],
        [None, 2, 1],
        "S(1)",
        0,
    ),
    "ragged depth": (lambda x, w: ragged.segment_matmul(x, OFFSETS, w), [(7, 4), (3, 4, 5)], [1, 1], "P(sum)", 0),
    "ragged heads": (lambda *x: ragged.varlen_attention(*x, OFFSETS, OFFSETS), [(7, 3, 4)] * 3, [1, 1, 1], "S(1)", 0),
    "lazy rows": (gaussian, POINTS, [0, None, None], "S(0)", 0),
    "lazy columns": (gaussian, POINTS, [None, 0, 0], "P(sum)", 0),
    "lazy log-sum-exp": (lambda x, y: (Vi(x) | Vj(y)).logsumexp(1), POINTS[:2], [0, 0], "S(0)", 1),
    "lazy neighbours": (lambda x, y: Vi(x).sqdist(Vj(y)).Kmin_argKmin(3, 1), POINTS[:2], [0, None], "S(0)", 0),
    "an empty shard": (einsum("ij,jk->ik"), [(1, 3), (3, 4)], [0, None], "R", 1),
}


def check_case(mesh, function, shapes, axes, placement, collectives):
    plain = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    placed = [[Replicate() if axis is None else Shard(axis)] for axis in axes]
    spread = [
        distribute_tensor(x.detach(), mesh, where).requires_grad_() for x, where in zip(plain, placed, strict=True)
    ]
    with CommDebugMode() as forward:
        function(*spread)
    with anystride.trace() as launches:
        found = function(*spread)
    expected = function(*plain)
    found, expected = ([x] if torch.is_tensor(x) else list(x) for x in (found, expected))
    assert (str(found[0].placements[0]), forward.get_total_counts()) == (placement, collectives), (
        found[0].placements,
        forward.get_comm_counts(),
    )
    assert {(launch.backend, launch.copied) for launch in launches} == {("cpu", 0)}
    found = [x.full_tensor() for x in found]
    assert_close(found, expected)
    gradients = [
        torch.autograd.grad(sum(y.sin().sum() for y in x), of) for x, of in ((found, spread), (expected, plain))
    ]
    assert_close([x.full_tensor() for x in gradients[0]], gradients[1])


def backward_gathers_nothing(mesh):
    q, k, v = (distribute_tensor(torch.randn(4, 2, 5, 3), mesh, [Shard(0)]).requires_grad_() for _ in range(3))
    bias = distribute_tensor(torch.randn(2, 5, 5), mesh, [Replicate()]).requires_grad_()
    result = anystride.scaled_dot_product_attention(q, k, v, bias)
    with CommDebugMode() as backward:
        gradients = torch.autograd.grad(result, (q, bias), result.detach())
    assert backward.get_total_counts() == 0 and [str(x.placements[0]) for x in gradients] == ["S(0)", "P(sum)"]


def dropout_differs_between_shards_and_not_between_replicas(mesh):
    def kept(placement, seed):
        torch.manual_seed(seed)
        q, v = torch.zeros(1, 30, 1), torch.eye(30)[None].requires_grad_()
        q, values = (DTensor.from_local(x, mesh, [placement]) for x in (q, v))
        result = anystride.scaled_dot_product_attention(q, q, values, dropout_p=0.5).to_local()
        assert_close(torch.autograd.grad(result.sum(), v)[0][0, :, 0], result[0].sum(0))  # Backward drew the same.
        both = [torch.empty(1, 30, 30) for _ in range(2)]
        dist.all_gather(both, result.detach())
        return ((both[0] != 0) == (both[1] != 0)).float().mean()

    assert 0.4 < kept(Shard(0), 0) < 0.6 and kept(Replicate(), dist.get_rank()) == 1


def two_axes_of_a_mesh(_):
    for shape in ((2, 1), (1, 2)):
        mesh, plain = init_device_mesh("cpu", shape), [torch.randn(shape) for shape in QKV]
        found = anystride.scaled_dot_product_attention(
            *(distribute_tensor(x, mesh, [Shard(0), Shard(1)]) for x in plain)
        )
        assert found.placements == (Shard(0), Shard(1))
        assert_close(found.full_tensor(), anystride.scaled_dot_product_attention(*plain))


def compiled_whole(mesh):
    def function(x, y):
        product = anystride.einsum("bij,jk->bik", x, y)
        return product, anystride.scaled_dot_product_attention(y, y, y, dropout_p=1e-12)

    plain = torch.randn(4, 5, 3), torch.randn(3, 6)
    spread = [distribute_tensor(x, mesh, [where]) for x, where in zip(plain, (Shard(0), Replicate()), strict=True)]
    found = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(*spread)
    assert_close([x.full_tensor() for x in found], function(*plain))


def out_is_of_the_operands_kind(mesh):
    x = distribute_tensor(torch.randn(4, 3), mesh, [Shard(0)])
    with pytest.raises(TypeError, match="a DTensor is expected"):
        anystride.einsum("ij->ij", x, out=torch.empty(4, 3))
    assert_close(anystride.einsum("ij->ij", x, out=x * 3, beta=1).full_tensor(), 4 * x.full_tensor())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.weight = torch.nn.Parameter(torch.randn(6, 6)), torch.nn.Parameter(torch.randn(4, 4))
        self.experts = torch.nn.Parameter(torch.randn(2, 4, 4))

    def forward(self, x):
        x = anystride.scaled_dot_product_attention(x, x, x, self.bias.T)
        x = anystride.einsum("bld,ed->ble", x, self.weight)
        x = ragged.grouped_mm(x[0], self.experts, offs=torch.tensor([2, 6]))
        return gaussian(x, self.weight, self.weight).sum()


def trained(wrap):
    def check(mesh):
        model, data = Model(), torch.randn(2, 1, 6, 4)
        alone = copy.deepcopy(model)
        wrap(model, mesh)(data[dist.get_rank()]).backward()
        ((alone(data[0]) + alone(data[1])) / 2).backward()
        found = [x.grad.full_tensor() if isinstance(x, DTensor) else x.grad for x in model.parameters()]
        assert_close(found, [x.grad for x in alone.parameters()])

    return check


def patched_and_trained(wrap):
    def check(mesh):
        alone = torch.nn.TransformerEncoderLayer(128, 4, 256, dropout=0, activation="gelu", batch_first=True)
        model, data, weights = copy.deepcopy(alone), torch.randn(2, 4, 80, 128), torch.randn(128)
        anystride.patch(model)
        with anystride.trace() as launches:
            (wrap(model, mesh)(data[dist.get_rank()]) @ weights).mean().backward()
        assert {"linear_backward", "attention_backward"} <= {launch.op for launch in launches}
        (alone(data.flatten(0, 1)) @ weights).mean().backward()
        found = [x.grad.full_tensor() if isinstance(x, DTensor) else x.grad for x in model.parameters()]
        assert_close(found, [x.grad for x in alone.parameters()], rtol=1e-4, atol=1e-5)

    return check


def ddp(model, _):
    KEPT.append(torch.nn.parallel.DistributedDataParallel(model))
    return KEPT[-1]


def fsdp(model, mesh):
    """A child that is a unit of its own has its weight only while it is being called."""
    for part in [x for name, x in model.named_children() if name == "linear1"] + [model]:
        fully_shard(part, mesh=mesh)
    return model


CHECKS = {
    **{name: lambda mesh, case=case: check_case(mesh, *case) for name, case in CASES.items()},
    **{x.__name__: x for x in (backward_gathers_nothing, dropout_differs_between_shards_and_not_between_replicas)},
    "compiled": compiled_whole,
    "out": out_is_of_the_operands_kind,
    "two axes of a mesh": two_axes_of_a_mesh,
    **{wrap.__name__: trained(wrap) for wrap in (ddp, fsdp)},
    **{f"patched, {wrap.__name__}": patched_and_trained(wrap) for wrap in (ddp, fsdp)},
}
KEPT = []  # DDP's hooks go when it does.


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            outcomes[name] = check(mesh)
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
