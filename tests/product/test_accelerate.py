import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anystride
from anystride.core import versions
from anystride.routing import cuda
from tests.ragged.cases import jagged, randn, strided_nested

LAYER = torch.nn.MultiheadAttention(8, 2, batch_first=True)
ENDS = torch.tensor([8, 16], dtype=torch.int32)


class Logged(torch.Tensor):
    pass


def ops_of(function, *operands, dense=False):
    """What ran on anystride, after checking the result and the gradients against PyTorch's."""

    def run():
        result = function(*operands)
        wanted = [x for x in operands if x.requires_grad]
        return result, *(torch.autograd.grad(result, wanted, result.detach().contiguous()) if wanted else ())

    with anystride.trace() as launches, anystride.accelerate(dense=dense):
        found = run()
    assert_close(found, run(), rtol=1e-4, atol=1e-4)
    return {launch.op.removesuffix("_backward") for launch in launches}


@pytest.mark.parametrize(
    ("op", "function", "shapes"),
    [
        ("attention", F.scaled_dot_product_attention, [(2, 5, 4), (2, 7, 4), (2, 7, 3), (5, 7)]),
        (
            "attention",
            lambda x: F.scaled_dot_product_attention(x, value=x, key=x, is_causal=True, scale=2),
            [(2, 5, 4)],
        ),
        (
            "attention",
            lambda q, k: F.scaled_dot_product_attention(q, k, k, causal_lower_right(5, 7)),
            [(1, 2, 5, 4), (1, 2, 7, 4)],
        ),
        ("attention", lambda x: LAYER(x, x, x, need_weights=False, attn_mask=x[0, :, :5])[0], [(2, 5, 8)]),
        ("contraction", lambda *x: torch.einsum("ij,jk,kl", *x), [(2, 3), (3, 4), (4, 5)]),
        ("contraction", lambda *x: torch.einsum("ij,jk", list(x)), [(2, 3), (3, 4)]),
        ("contraction", lambda a, b: torch.einsum(a, [0, 1], b, [1, 2], [2, 0]), [(2, 3), (3, 4)]),
        ("contraction", lambda a, b: torch.tensordot(a, b, ([0], [1])), [(2, 3), (4, 2)]),
        ("ragged_product", lambda a, b, w: torch.bmm(jagged([a, b]), w).values(), [(2, 3), (4, 3), (2, 3, 5)]),
        (
            "ragged_product",
            lambda a: strided_nested([a, a[:1]]).bmm(strided_nested([a.T] * 2)).to_padded_tensor(0),
            [(2, 3)],
        ),
        ("ragged_product", lambda x, w: F.grouped_mm(x, w, offs=ENDS), [(16, 8), (2, 8, 4)]),
        (None, torch.bmm, [(2, 3, 4), (2, 4, 5)]),
        (None, lambda x: LAYER(x, x, x)[0], [(2, 5, 8)]),
        (None, lambda x: torch.einsum("ij,jk", x.as_subclass(Logged), x), [(3, 3)]),
        (None, lambda x: torch.einsum("ij,jk", x.long(), x.long()) * x, [(3, 3)]),
    ],
)
def test_a_call_is_routed_or_left_alone(op, function, shapes):
    assert ops_of(function, *(randn(*shape) for shape in shapes)) == ({op} if op else set())


def test_views_and_out_stay_pytorchs():
    x, out = torch.ones(3, 3), torch.empty(0)
    with anystride.accelerate():
        torch.einsum("ii->i", x).zero_()
        torch.tensordot(x, x, 1, out=out)
    assert x.trace() == 0 and torch.equal(out, x @ x)


def test_a_bad_call_gets_pytorchs_error():
    with anystride.accelerate(), pytest.raises(RuntimeError, match="einsum"):
        torch.einsum("ij,jk", torch.ones(2, 3), torch.ones(4, 5))


def test_it_nests_ends_and_belongs_to_its_thread():
    def product():
        return torch.einsum("i,i", torch.ones(3), torch.ones(3))

    with anystride.trace() as launches, concurrent.futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), anystride.accelerate(), anystride.accelerate():
            product()
            pool.submit(product).result()
            raise KeyError
        product()
        anystride.accelerate()(product)()
    assert len(launches) == 2


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(reentrant, inside):
    def attend(values):
        return F.scaled_dot_product_attention(torch.zeros(1, 30, 1), torch.zeros(1, 30, 1), values, dropout_p=0.5)

    values = torch.eye(30)[None].requires_grad_()
    with anystride.trace() as launches:
        with anystride.accelerate():
            result = checkpoint(attend, values, use_reentrant=reentrant)
            if inside:
                result.sum().backward()
        if not inside:
            result.sum().backward()
    assert_close(values.grad[0, :, 0], result[0].sum(0))
    assert len(launches) == (0 if reentrant else 3)


def test_a_composable_checkpoint_recomputes_on_anystride():
    from torch.distributed._composable import checkpoint as checkpointed

    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.5, batch_first=True)
    x, grad_output = torch.randn(2, 9, 16, requires_grad=True), torch.randn(2, 9, 16)

    def gradient():
        torch.manual_seed(0)
        with anystride.accelerate():
            result = layer(x)
        return torch.autograd.grad(result, x, grad_output)[0]

    expected = gradient()
    checkpointed(layer)
    with anystride.trace() as launches:
        assert torch.equal(gradient(), expected)
    assert [launch.op for launch in launches] == ["attention", "attention", "attention_backward"]


def test_a_reentrant_checkpoint_recomputes_with_the_same_strides():
    def layer(x):
        return F.dropout(torch.einsum("bhqk,bkhd->bqhd", torch.eye(5).expand(2, 3, 5, 5), x))

    x = torch.ones(2, 5, 3, 6, requires_grad=True)
    with anystride.accelerate():
        result = checkpoint(layer, x, use_reentrant=True)
    result.sum().backward()
    assert torch.equal(x.grad, result)


@pytest.mark.parametrize("dims", [2, 1, ([1], [1]), ([0, 1], [0, 1])])
def test_autocast_gives_pytorchs_type(dims):
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.tensordot(torch.eye(3), torch.eye(3), dims)
        with anystride.accelerate():
            assert_close(torch.tensordot(torch.eye(3), torch.eye(3), dims), expected)


def test_the_old_tracer_is_left_alone():
    with anystride.accelerate():
        traced = torch.jit.trace(lambda x: torch.einsum("ij,jk", x, x), torch.ones(2, 2))
    assert torch.equal(traced(torch.eye(2)), torch.eye(2))


def test_compiled_code_is_routed(fresh_compiler):
    def layer(x):
        return torch.einsum("bld,bmd->blm", F.scaled_dot_product_attention(x, x, x), x)

    assert ops_of(torch.compile(layer, fullgraph=True, backend="aot_eager"), randn(2, 5, 4)) == {
        "attention",
        "contraction",
    }


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_the_block_may_lie_inside_a_compiled_function(fresh_compiler, compiler):
    def attend(x):
        return torch.einsum("bij,bik->bjk", x, torch.nn.functional.scaled_dot_product_attention(x, x, x))

    def with_a_block(x):
        with anystride.accelerate():
            return attend(x)

    x = torch.randn(2, 5, 4, requires_grad=True)
    for function in (with_a_block, anystride.accelerate()(attend)):
        with anystride.trace() as launches:
            found = torch.compile(function, fullgraph=True, backend=compiler)(x)
        assert [launch.op for launch in launches] == ["attention", "contraction"]
        torch.testing.assert_close(found, attend(x))
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, attend(x))))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 3, 4), (5, 4), (5,)]),
        (lambda a, b: a @ b, [(2, 3, 4), (4,)]),
        (lambda a, b: torch.matmul(a, other=b), [(4,), (2, 4, 3)]),
        (torch.Tensor.mm, [(3, 4), (4, 5)]),
        (torch.bmm, [(2, 3, 4), (2, 4, 5)]),
        (torch.addmm, [(3, 1), (3, 4), (4, 5)]),
        (lambda *x: torch.addmm(*x, beta=0.5, alpha=-2), [(5,), (3, 4), (4, 5)]),
        (lambda *x: torch.baddbmm(*x, alpha=3), [(3, 5), (2, 3, 4), (2, 4, 5)]),
        (lambda a, b: torch.baddbmm(torch.tensor(torch.nan), a, b, beta=0), [(2, 3, 4), (2, 4, 5)]),
        (lambda x: LAYER(x, x, x)[0], [(2, 5, 8)]),
    ],
)
def test_dense_products_are_routed_only_when_asked(function, shapes, routed_whatever_the_speed):
    operands = [randn(*shape) for shape in shapes]
    assert ops_of(function, *operands, dense=True) and not ops_of(function, *operands)


def test_calls_that_are_left_to_pytorch_are_traced_only_when_asked(routed_whatever_the_speed):
    x, out = torch.ones(3, 3), torch.empty(3, 3)
    with anystride.trace(skipped=True) as skipped, anystride.trace() as launches, anystride.accelerate(dense=True):
        torch.mm(x, x, out=out)
        assert torch.equal(x.long() @ x.long(), out.long())
        with pytest.raises(RuntimeError):
            torch.bmm(x[None], x.expand(2, 3, 3))
    assert not launches and [(x.op, x.backend) for x in skipped] == [(op, "torch") for op in ("mm", "matmul", "bmm")]
    assert "'out'" in skipped[0].reason


def test_a_half_product_is_scaled_before_it_is_rounded(routed_whatever_the_speed):
    a = torch.full((1, 8, 64), 40.0, dtype=torch.float16)
    with anystride.accelerate(dense=True), anystride.trace() as launches:
        assert (torch.baddbmm(a[0, 0, 0], a, a.mT, beta=0, alpha=0.125) == 12800).all() and launches


@pytest.mark.skipif(versions.GROUPED_MM is None, reason="this PyTorch has no grouped_mm")
def test_which_calls_on_a_gpu_are_left_to_pytorch(monkeypatch):
    def left(function, *arguments, **keywords):
        return cuda.reason_to_leave(function, arguments, keywords) is not None

    x, fused = torch.empty(2, 2, 16, 16, dtype=torch.bfloat16), []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "SDPAParams", lambda *call: call)
    for name in ("cudnn", "flash", "efficient"):
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{name}_attention", lambda _, name=name: name in fused)
    assert not left(F.scaled_dot_product_attention, x, x, x, scale=1.0)
    fused.append("efficient")
    assert left(F.scaled_dot_product_attention, x, x, x) and left(torch.einsum, "ij,jk", x, x) and not left(torch.bmm)
    rows, weights = x[0, 0], x[0]
    taken = (rows.float(), weights.float()), (rows, weights[..., ::2]), (rows, weights, None, rows)
    assert left(versions.GROUPED_MM, rows, weights.mT) and not any(left(versions.GROUPED_MM, *call) for call in taken)
