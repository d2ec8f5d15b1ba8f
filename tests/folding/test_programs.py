"""Each program's patched trunk, against its own eager code."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch

import anystride
from anystride.folding import outer, pieces
from tests.folding import programs
from tests.folding.programs import Batch, randomised

pytestmark = pytest.mark.usefixtures("routed_whatever_the_speed")
TRUNK = {"triangle_update", "attention", "gated_mlp", "pair_bias"}
CASES = {
    "boltz pairformer": (programs.boltz_pairformer, TRUNK),
    "boltz msa": (programs.boltz_msa, TRUNK | {"outer_product", "contraction"}),
    "boltz diffusion": (programs.boltz_diffusion, {"attention", "linear"}),
    "boltz atoms": (programs.boltz_atoms, {"attention", "linear"}),
    "boltz-1 pairformer": (programs.first_boltz_pairformer, TRUNK),
    "boltz-1 atoms": (programs.first_boltz_atoms, {"attention", "pair_bias"}),
    "openfold3 pairformer": (programs.openfold3_pairformer, TRUNK),
    "openfold3 fused projections": (partial(programs.openfold3_pairformer, fused=True), TRUNK),
    "openfold3 msa": (programs.openfold3_msa, TRUNK | {"outer_product"}),
    "openfold3 diffusion": (programs.openfold3_diffusion, {"attention", "gated_mlp"}),
    "openfold3 atoms": (partial(programs.openfold3_diffusion, (4, 8)), {"attention", "gated_mlp"}),
    "protenix pairformer": (programs.protenix_pairformer, TRUNK),
    "protenix msa": (programs.protenix_msa, TRUNK | {"outer_product"}),
    "protenix diffusion": (programs.protenix_diffusion, {"attention", "gated_mlp", "pair_bias"}),
    "protenix atoms": (partial(programs.protenix_diffusion, True), {"attention", "gated_mlp", "pair_bias"}),
    "protenix normalised pairs": (partial(programs.protenix_diffusion, fusion=True), {"attention", "contraction"}),
    "esmfold": (programs.esmfold, TRUNK - {"gated_mlp"}),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_ELEMENTS", (15_000, 20_000))
    monkeypatch.setattr(outer, "_BLOCK", (200**2,) * 2)


def both(build):
    eager, call = build()
    ours = copy.deepcopy(randomised(eager))
    report = anystride.patch(ours)
    assert not report.left, report
    return eager, ours, call


def run(module, call, batch, autocast=False):
    """The outputs, the gradients if they are enabled, and the next random number."""
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        found = call(module, batch)
    if torch.is_grad_enabled():
        leaves, generator = [*batch.leaves(), *module.parameters()], torch.Generator().manual_seed(0)
        incoming = [torch.randn(x.shape, generator=generator).to(x) for x in found]
        found += [x for x in torch.autograd.grad(found, leaves, incoming, allow_unused=True) if x is not None]
    return [*found, torch.rand(())]


def assert_agree(found, expected, tolerance=2e-4):
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        assert (x.float() - y.float()).norm() <= tolerance * y.float().norm() + 2e-4


def assert_ours(launches, operators):
    assert {x.backend for x in launches} == {"cpu"}, [x for x in launches if x.reason]
    assert {x.op for x in launches} >= operators and not any(x.copied for x in launches)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_outputs_gradients_and_random_draws(name, training):
    (eager, ours, call), batch = both(CASES[name][0]), Batch()
    with torch.set_grad_enabled(training):
        with anystride.trace(skipped=True) as launches:
            found = run(ours.train(training), call, batch)
        assert_agree(found, run(eager.train(training), call, batch))
    assert_ours(launches, CASES[name][1])


@pytest.mark.parametrize("name", [x for x in CASES if "pairformer" in x or "msa" in x or x == "esmfold"])
def test_autocast(name):
    (eager, ours, call), batch = both(CASES[name][0]), Batch()
    with anystride.trace(skipped=True) as launches:
        found = run(ours, call, batch, autocast=True)
    with torch.no_grad():
        outputs = run(eager, call, batch, autocast=True)[:-1]
    assert [x.dtype for x in found[: len(outputs)]] == [x.dtype for x in outputs]
    assert_agree(found[: len(outputs)], run(eager, call, batch)[: len(outputs)], 0.05)
    assert all(x.isfinite().all() for x in found)
    assert_ours(launches, CASES[name][1])


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        (programs.boltz_pairformer, {"use_kernels": True}),
        (programs.boltz_msa, {"chunks": (True, 8, 8, 4, 4, True)}),
        (programs.openfold3_pairformer, {"use_cueq_triangle_kernels": True, "inplace_safe": True}),
        (programs.openfold3_pairformer, {"use_triton_triangle_kernels": True, "inplace_safe": True, "chunk_size": 4}),
        (programs.openfold3_msa, {"use_deepspeed_evo_attention": True, "inplace_safe": True}),
        (programs.protenix_pairformer, {"triangle_attention": "cuequivariance", "inplace_safe": True, "chunk_size": 4}),
        (programs.protenix_pairformer, {"triangle_multiplicative": "cuequivariance"}),
    ],
)
def test_flags_change_nothing(build, flags):
    (eager, ours, call), batch = both(build), Batch()
    with torch.inference_mode(), anystride.trace(skipped=True) as launches:
        assert_agree(run(ours.eval(), build(**flags)[1], batch)[:-1], run(eager.eval(), call, batch)[:-1])
    assert_ours(launches, TRUNK)


def test_a_hooked_child_is_called_and_its_output_is_not_overwritten():
    (eager, ours, call), batch, seen = both(programs.boltz_pairformer), Batch(), []
    for module in (eager, ours):
        module.layers[0].transition_z.fc1.register_forward_hook(lambda _, __, y: y * 2)
        module.layers[0].transition_z.fc3.register_forward_hook(lambda _, __, y: seen.append(y))
        module.layers[1].tri_mul_in.register_forward_hook(lambda _, __, y: seen.append(y))
    with anystride.trace(skipped=True) as launches:
        assert_agree(run(ours, call, batch), run(eager, call, batch))
    assert_agree(*[[batch.kept(z=x)[0] for x in part] for part in (seen[:2], seen[2:])])
    assert [x.op for x in launches if x.reason] == ["transition"]


def test_boltz_sums_half_updates_in_float32():
    (eager, ours, call), batch = both(programs.boltz_msa), Batch()
    batch.z, batch.m = (30 * x.detach().bfloat16() for x in (batch.z, batch.m))
    with torch.no_grad():
        found, expected = (run(x.eval(), call, batch, autocast=True) for x in (ours, eager))
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    assert_agree(found, expected, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_esmfold(dtype):
    from transformers import EsmConfig, EsmForProteinFolding
    from transformers.models.esm.configuration_esm import get_default_vocab_list

    structure = {"sequence_dim": 16, "pairwise_dim": 8, "ipa_dim": 4, "resnet_dim": 8, "num_blocks": 1}
    trunk = {"sequence_state_dim": 32, "pairwise_state_dim": 16, "sequence_head_width": 8, "pairwise_head_width": 8}
    trunk |= {"num_blocks": 2, "max_recycles": 1, "structure_module": structure}
    language = {
        "vocab_size": 33,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "pad_token_id": 1,
    }
    folding = {"is_folding_model": True, "esmfold_config": {"fp16_esm": False, "trunk": trunk}}
    config = EsmConfig(**language, **folding, vocab_list=get_default_vocab_list(), position_embedding_type="rotary")
    eager, ids, mask = (
        randomised(EsmForProteinFolding(config)).eval().to(dtype),
        torch.randint(20, (2, 19)),
        Batch().mask,
    )
    anystride.patch(ours := copy.deepcopy(eager))
    with torch.no_grad(), anystride.trace() as launches:
        found, expected = (
            [x[name] for name in ("s_s", "s_z", "plddt")] for x in (f(ids, mask.long()) for f in (ours, eager))
        )
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    assert_agree(found, expected, 2e-4 if dtype == torch.float32 else 0.05)
    assert_ours(launches, TRUNK - {"gated_mlp"})


@pytest.mark.parametrize("name", ["openfold3 msa", "protenix msa"])
def test_a_half_model_s_layers_keep_its_dtype(name):
    (_, ours, call), batch, dtypes = both(CASES[name][0]), Batch(), set()
    vars(batch).update({key: x.bfloat16() for key, x in vars(batch).items()})
    for module in ours.bfloat16().eval().modules():
        if any(word in type(module).__name__ for word in ("Averaging", "OuterProduct", "TriangleAttention")):
            module.register_forward_hook(lambda _, given, y: dtypes.add((given[0].dtype, y.dtype)))
    with torch.no_grad():
        call(ours, batch)
    assert (torch.bfloat16,) * 2 in dtypes and all(a == b for a, b in dtypes)


def test_subclasses_that_do_something_else_are_obeyed():
    from openfold3.core.model.layers.transition import SwiGLUTransition

    class Halved(SwiGLUTransition):
        def _transition(self, x, mask):
            return super()._transition(x, mask) / 2

    quantised, x = SwiGLUTransition(8, 2), torch.randn(3, 5, 8)
    quantised.linear_out = torch.ao.nn.qat.Linear(16, 8, False, torch.ao.quantization.get_default_qat_qconfig())
    for eager in (randomised(Halved(8, 2)), randomised(quantised)):
        anystride.patch(ours := copy.deepcopy(eager))
        assert_agree([ours(x)], [eager(x)])


@torch.no_grad()
def test_boolean_biases_are_added_and_batches_broadcast():
    from openfold3.core.model.layers.msa import MSAPairWeightedAveraging
    from openfold3.core.model.primitives.attention import Attention
    from protenix.model.modules import primitives

    x, truths = torch.randn(2, 5, 8), torch.rand(2, 2, 5, 5) < 0.5
    for eager, arguments in (
        (Attention(8, 8, 8, 4, 2), (x, x, [truths, torch.randn(5, 5)])),
        (primitives.Attention(8, 8, 8, 4, 2), (x, x, truths)),
        (MSAPairWeightedAveraging(8, 4, 6, 2), (x[None], torch.randn(3, 5, 5, 6))),
    ):
        anystride.patch(ours := copy.deepcopy(randomised(eager)))
        with anystride.trace(skipped=True) as launches:
            assert_agree([ours(*arguments)], [eager(*arguments)])
        assert_ours(launches, {"linear"})


def test_another_version_is_left_alone_and_reported(monkeypatch):
    from boltz.model.layers import transition

    with_a_child = transition.Transition(4, 8)
    with_a_child.dropout = torch.nn.Dropout()
    assert "version" in anystride.patch(with_a_child).left[""]

    exec("def forward(self, x, mask=None): ...", scope := {"__name__": transition.__name__})
    monkeypatch.setattr(transition.Transition, "forward", scope["forward"])
    assert "version" in anystride.patch(transition.Transition(4, 8)).left[""]


def test_a_patched_trunk_pickles_compiles_and_is_restored(fresh_compiler):
    (eager, ours, call), batch = both(programs.boltz_msa), Batch()
    expected = run(eager.eval(), call, batch)
    for module in (pickle.loads(pickle.dumps(ours.eval())), torch.compile(ours, backend="aot_eager", fullgraph=True)):
        with anystride.trace() as launches:
            assert_agree(run(module, call, batch)[:-1], expected[:-1])
        assert_ours(launches, TRUNK)
    anystride.unpatch(ours)
    with anystride.trace() as launches:
        assert_agree(run(ours, call, batch), expected, 0)
    assert not launches


def test_half_weights_get_gradients_that_are_rounded_once():
    from boltz.model.layers.transition import Transition

    eager, x = randomised(Transition(16, 512)).bfloat16(), torch.randn(1, 1, 40, 16).bfloat16().expand(1, 600, -1, -1)
    ours = copy.deepcopy(eager)
    anystride.patch(ours)
    ours(x).sum().backward()
    eager.float()(x.float()).sum().backward()
    assert_agree([ours.fc3.weight.grad], [eager.fc3.weight.grad], 0.01)


@pytest.mark.parametrize(
    ("program", "build"),
    [("boltz", "boltz_pairformer"), ("openfold3", "openfold3_pairformer"), ("protenix", "protenix_pairformer")],
)
def test_install_patches_what_is_built_later(program, build, python):
    printed = python(f"""
        import anystride
        anystride.compat.install({program!r}), anystride.compat.install({program!r})
        from tests.folding import programs
        module, call = programs.{build}()
        with anystride.trace() as launches:
            call(module, programs.Batch())
        print(*{{x.op for x in launches}})
    """)
    assert set(printed.split()) >= TRUNK


def test_run_passes_on_arguments_and_status_and_says_if_nothing_ran(tmp_path):
    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "anystride", "run", *arguments], capture_output=True, text=True)

    script = tmp_path / "job.py"
    script.write_text(
        "import sys, torch, flash_attn\n"
        "if '--use' in sys.argv: flash_attn.flash_attn_func(*torch.randn(3, 1, 4, 2, 8))\n"
        "print(__name__, sys.argv[1:]); sys.exit(7)"
    )
    busy, idle = (command("--use", "flash_attn", str(script), *rest) for rest in (["--", "--use", "-h"], []))
    assert (busy.returncode, busy.stdout.strip(), busy.stderr) == (7, "__main__ ['--', '--use', '-h']", "")
    assert idle.returncode == 7 and "ran none of anystride's kernels" in idle.stderr
    script = command("--use", "xformers", "pytest", "--version")
    assert script.returncode == 0 and script.stdout.startswith("pytest")
    missing = command("--use", "xformers", sys.executable)
    assert missing.returncode == 2 and "without `python`" in missing.stderr


def test_a_patched_outer_product_under_vmap_of_its_mask_or_its_bias_alone():
    from openfold3.core.model.layers.outer_product_mean import OuterProductMean

    layer, m, masks, biases = (
        OuterProductMean(12, 16, 4),
        torch.randn(5, 9, 12),
        torch.rand(2, 5, 9),
        torch.randn(2, 16),
    )

    def both():
        by_bias = torch.vmap(lambda bias: torch.func.functional_call(layer, {"linear_out.bias": bias}, (m,)))(biases)
        return by_bias, torch.vmap(lambda mask: layer(m, mask))(masks)

    torch.nn.init.normal_(layer.linear_out.weight)
    expected = both()
    anystride.patch(layer)
    with anystride.trace() as launches:
        torch.testing.assert_close(both(), expected, rtol=1e-4, atol=1e-4)
    assert "outer_product" in {launch.op for launch in launches}
