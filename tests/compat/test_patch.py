"""`patch` on PyTorch's own modules, and what it promises of every model."""

import concurrent.futures
import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anystride
from anystride import routing

pytestmark = pytest.mark.usefixtures("routed_whatever_the_speed")


def model():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3, bias=False))


def patched(stock):
    ours = copy.deepcopy(stock)
    anystride.patch(ours)
    return ours


def ops_of(function, *arguments, **keywords):
    with anystride.trace(skipped=True) as launches:
        function(*arguments, **keywords)
    return [(x.op, x.backend) for x in launches]


def assert_agree(stock, call):
    """In results and gradients. Returns the operators that ran."""

    def run(module):
        results = [x for x in torch.utils._pytree.tree_leaves(call(module)) if x is not None]
        loss = sum(x.sin().sum() for x in results)
        return results, torch.autograd.grad(loss, list(module.parameters())) if loss.requires_grad else ()

    with anystride.trace() as launches:
        found = run(patched(stock))
    assert_close(found, run(stock), rtol=1e-4, atol=1e-5)
    return {x.op.removesuffix("_backward") for x in launches}


def test_only_the_speed_changes():
    stock, x, seen = model(), torch.randn(5, 6), []
    stock[0].register_forward_hook(lambda *_: seen.append(1))
    assert assert_agree(stock, lambda m: m(x)) == {"linear"} and len(seen) == 2
    ours = patched(stock)
    assert_close(ours.state_dict(), stock.state_dict())
    assert type(ours[0]) is nn.Linear and repr(ours) == repr(stock)


def test_patching_twice_changes_nothing_and_unpatch_restores_all():
    ours = model()
    before = [set(vars(module)) for module in ours.modules()]
    assert anystride.patch(ours) == anystride.patch(ours)
    anystride.unpatch(ours)
    assert [set(vars(module)) for module in ours.modules()] == before and not ops_of(ours, torch.randn(6))
    with pytest.raises(TypeError, match="model is of type"):
        anystride.patch(ours.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate):
    ours, x = patched(model()), torch.randn(6)
    twin = duplicate(duplicate(ours))
    nn.init.zeros_(twin[2].weight)
    assert ops_of(twin, x) == [("linear", "cpu")] * 2 and ours(x).any() and not twin(x).any()


def test_a_pickle_loads_without_anystride(tmp_path, python):
    ours = patched(model())
    torch.save((ours, ours(torch.ones(6))), tmp_path / "model.pt")
    script = f"""
        import sys, torch
        class Absent:
            def find_spec(name, *_):
                if name.startswith("anystride"):
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, Absent)
        model, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        print(torch.allclose(model(torch.ones(6)), expected, atol=1e-6), "anystride" in sys.modules)
    """
    assert python(script) == "True False"


def test_a_replica_uses_its_own_weights():
    replica = patched(nn.Linear(2, 2, bias=False))._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(2), None
    assert torch.equal(replica(torch.ones(2)), torch.ones(2))


def test_a_module_that_is_not_what_it_seems_is_left():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    stock = nn.Sequential(Doubled(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
    stock[2].forward = torch.neg
    x = torch.randn(3, 4)
    expected, report = stock(x), anystride.patch(stock)
    assert not report.replaced and list(report.left) == ["0", "1", "2"] and "own forward" in str(report)
    assert torch.equal(stock(x), expected)


def test_a_later_parametrisation_is_obeyed():
    ours, x = patched(nn.Linear(4, 4)), torch.randn(3, 4)
    nn.utils.parametrize.register_parametrization(ours, "weight", nn.Tanh())
    assert torch.equal(ours(x), nn.functional.linear(x, ours.weight, ours.bias))
    assert ops_of(ours, x) == [("linear", "torch")]


def test_what_we_cannot_take_goes_to_pytorch_with_a_reason():
    ours = patched(nn.Linear(4, 2))
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    with anystride.trace(skipped=True) as launches, anystride.trace() as ran:
        assert ours(nested).is_nested and ours.to("meta")(torch.ones(4, device="meta")).is_meta
    assert not ran and ["ordinary" in launches[0].reason, "meta" in str(launches[1])] == [True, True]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        patched(nn.Linear(4, 2))(torch.ones(3, 5))


def test_a_dtype_that_pytorch_has_better_instructions_for_is_left(monkeypatch):
    monkeypatch.setattr(routing.calls, "SLOWER", frozenset([torch.bfloat16]))
    ours = patched(nn.Linear(4, 2).bfloat16())
    assert [ops_of(ours, torch.ones(rows, 4).bfloat16())[0][1] for rows in (1, 50)] == ["cpu", "torch"]


def test_a_small_call_that_needs_a_gradient_is_left(monkeypatch):
    monkeypatch.undo()
    ours = patched(nn.Linear(256, 256))
    assert [ops_of(ours, torch.ones(rows, 256))[0][1] for rows in (2, 2000)] == ["torch", "cpu"]


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_keeps_only_what_it_reads(transposed):
    def residual(module):
        torch.manual_seed(0)
        x = torch.randn(4, 4, requires_grad=True)
        h = (x.T if transposed else x) * 1
        h += module(h)
        with torch.no_grad():
            module.bias += 1
        return torch.autograd.grad(h.sin().sum(), (x, module.bias))

    stock, saved = nn.Linear(4, 4), []
    stock.weight.requires_grad_(False)
    ours = patched(stock)
    assert_close(residual(ours), residual(stock))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda _: None):
        ours(torch.ones(100, 4, requires_grad=True))
    assert sum(saved) == 16


def test_a_sparse_gradient():
    stock, x, picks = nn.Linear(4, 5, bias=False), torch.randn(3, 4), torch.tensor([[0], [4], [2]])
    assert assert_agree(stock, lambda m: m(x).gather(1, picks, sparse_grad=True)) == {"linear"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_unpatches():
    stock, x = model(), torch.randn(6)
    assert torch.equal(torch.jit.script(patched(stock))(x), stock(x))


def test_later_changes_to_a_module_are_obeyed():
    ours, x = patched(nn.TransformerEncoderLayer(4, 2, 8, 0.0)), torch.randn(3, 4)
    ours._ff_block = torch.zeros_like
    assert_close(ours(x), nn.TransformerEncoderLayer.forward(ours, x))
    ours.linear1.__class__ = type("Negated", (nn.Linear,), {"forward": lambda _, y: -y})
    assert torch.equal(ours.linear1(x), -x)


def test_unpatch_reaches_a_forward_that_has_been_wrapped():
    ours = patched(nn.Linear(4, 4))
    ours._old_forward, ours.forward = ours.forward, lambda x: ours._old_forward(x)
    anystride.unpatch(ours)
    assert not ops_of(ours, torch.ones(4))


def test_threads_checkpoints_autocast_and_functional_calls():
    stock, x = model(), torch.randn(5, 6, requires_grad=True)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert assert_agree(stock, lambda m: pool.submit(m, x).result()) == {"linear"}
    assert assert_agree(stock, lambda m: checkpoint(m, x, use_reentrant=False)) == {"linear"}
    ours = patched(stock)
    for module in (ours, stock):
        checkpoint(module, x, use_reentrant=True).sum().backward()
    assert_close(ours[0].weight.grad, stock[0].weight.grad)
    with torch.autocast("cpu"):
        assert_close(ours(x), stock(x), rtol=0.05, atol=0.02)
    zeros = {name: torch.zeros_like(p) for name, p in ours.named_parameters()}
    assert not torch.func.functional_call(ours, zeros, x).any()


def test_a_compiled_model_is_one_graph(fresh_compiler):
    stock, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.randn(2, 5, 8)
    assert assert_agree(stock, lambda m: torch.compile(m, fullgraph=True, backend="aot_eager")(x)) == {
        "linear",
        "attention",
    }


@pytest.mark.parametrize("layout", ["batch first", "length first", "unbatched"])
@pytest.mark.parametrize("options", [{}, {"bias": False, "kdim": 6, "vdim": 4}])
def test_multihead_attention(layout, options):
    stock = nn.MultiheadAttention(8, 2, batch_first=layout == "batch first", **options)
    batch = () if layout == "unbatched" else (3,)
    q, k, v = (torch.randn(*batch, n, width) for n, width in ((5, 8), (7, stock.kdim), (7, stock.vdim)))
    q, k, v = (x.transpose(0, 1) if layout == "length first" else x for x in (q, k, v))
    hidden = (torch.rand(*batch, 7) < 0.4) & (torch.arange(7) > 0)
    masks = [
        {},
        {"key_padding_mask": hidden, "attn_mask": torch.ones(5, 7, dtype=torch.bool).triu(1), "is_causal": True},
        {"attn_mask": torch.ones(5, 7, dtype=torch.bool).triu(1), "is_causal": True},
        {
            "key_padding_mask": -3.0 * hidden,
            "attn_mask": torch.randn(6 if batch else 2, 5, 7),
            "average_attn_weights": False,
        },
    ]
    for given, weights in itertools.product(masks, (False, True)):
        ops = assert_agree(stock, lambda m, given=given, weights=weights: m(q, k, v, need_weights=weights, **given))
        assert ops == {"linear", "contraction" if weights else "attention"}


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("options", [{"batch_first": True}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("inference", [False, True])
def test_a_whole_transformer(options, inference):
    stock, x = nn.Transformer(8, 2, 2, 1, 16, 0.0, **options).train(not inference), torch.randn(5, 5, 8)
    padding, mask = torch.arange(5) >= torch.tensor([5, 2, 3, 4, 5])[:, None], stock.generate_square_subsequent_mask(5)
    with torch.set_grad_enabled(not inference):
        for given in ({"src_mask": mask, "tgt_mask": mask}, {"src_key_padding_mask": padding}):
            assert assert_agree(stock, lambda m, given=given: m(x, x, **given)) == {"linear", "attention"}
