"""Tiny random models of every transformers architecture that scans, patched, against their unpatched selves."""

import copy
import dataclasses
import importlib
import inspect
import pickle
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import anystride
from tests.compat.test_patch_transformers import SMALL

transformers = pytest.importorskip("transformers")

MODELS = Path(transformers.__file__).parent / "models"
ARCHITECTURES = sorted(
    x.parent.name for x in MODELS.glob("*/modeling_*.py") if '_with_fallback("causal_conv1d_fn"' in x.read_text()
)
# fmt: off
SIZES = SMALL | {
    "num_hidden_layers": 4, "num_heads": 8, "n_groups": 2, "state_size": 6, "chunk_size": 8, "mamba_n_heads": 8,
    "mamba_d_state": 6, "mamba_chunk_size": 8, "mamba_d_ssm": 64, "ssm_state_size": 6, "mamba_num_heads": 8,
    "mamba_head_dim": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_head_dim": 8, "linear_num_heads": 4, "hc_lowrank": 8, "indexer_n_heads": 2,
    "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 16, "indexer_compress_ratio": 4, "swa_head_dim": 8,
    "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "unpadded_vocab_size": 99, "rel_extent": 16,
    "ngram_vocab_size_base": 50, "split_ngram_parts": 2, "shared_intermediate_size": 16, "block_multiple_of": 8,
    "moe_shared_expert_intermediate_size": 16, "index_head_dim": 8, "index_n_heads": 2, "index_topk": 16,
    "layer_group_size": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "adapter_rank": 4,
}
# fmt: on
LINEAR, FULL = "linear_attention", "full_attention"
OWN = {
    "bailing_hybrid": {"num_key_value_heads": 4},
    "bamba": {"attn_layer_indices": [1]},
    "glm5_next": {"num_key_value_heads": 4, "qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 2},
    "kimi_linear": {"layer_types": [LINEAR, FULL] * 2, "num_key_value_heads": 4},
    "lfm2": {"layer_types": ["conv", FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "qwen4_exp": {"ple_layer_ids": [2]},
    "zamba": {"layers_block_type": [LINEAR, "hybrid"] * 2},
    "zamba2": {"layers_block_type": [LINEAR, "hybrid"] * 2},
}
pytestmark = pytest.mark.usefixtures("routed_whatever_the_speed")


def tiny(kind, **sizes):
    """Its text model, with a head if it has one."""
    module = vars(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"))
    classes = [
        x for end in ("ForCausalLM", "TextModel", "DecoderModel") for name, x in module.items() if name.endswith(end)
    ]
    model = next(x for x in classes if issubclass(x, transformers.PreTrainedModel))
    fields = {field.name for field in dataclasses.fields(model.config_class)}
    return model(
        model.config_class(**{name: n for name, n in (SIZES | sizes).items() if name in fields} | OWN.get(kind, {}))
    ).eval()


def both(kind, **sizes):
    stock = tiny(kind, **sizes)
    anystride.patch(ours := copy.deepcopy(stock))
    return ours, stock


def outcome(model, tokens):
    mask = (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    if "Codec" in type(model).__name__:
        logits = model((tokens[:, None] * torch.arange(48)[:, None]).sin())[0]
    else:
        logits = model(tokens, attention_mask=mask, use_cache=False)[0][mask.bool()]
    gradients = torch.autograd.grad(logits.sin().mean(), [*model.parameters()], materialize_grads=True)
    if not model.can_generate():
        return logits, gradients
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return logits, gradients, model.generate(tokens[:1], min_new_tokens=3, max_new_tokens=3, **options).logits


def assert_only_our_scans(launches):
    assert "causal_convolution" in {x.op for x in launches} and not [x for x in launches if x.op == "scan"]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logits_gradients_and_cached_generation(kind):
    (ours, stock), tokens = both(kind), torch.randint(3, 99, (2, 11))
    with anystride.trace(skipped=True) as launches:
        found = outcome(ours, tokens)
    expected = outcome(stock, tokens)
    assert_close(found[:2], expected[:2], rtol=2e-3, atol=2e-4)
    assert_close(found[2:], expected[2:], rtol=2e-3, atol=1e-3)  # Stock differs by 3e-4 with and without its cache.
    assert_only_our_scans(launches)
    assert ("recurrence" in {x.op for x in launches}) != kind.startswith(("lfm", "liquid", "inkling"))


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "qwen3_5"])
def test_long_prompts_and_wide_states_take_the_prefill_routes(kind):
    wide = dict.fromkeys(("state_size", "linear_key_head_dim", "linear_value_head_dim"), 16)
    wide |= {"mamba2": {"num_heads": 4, "head_dim": 16}}.get(kind, {})
    models, tokens, found = (
        both(kind, num_hidden_layers=1 + 3 * (kind == "qwen3_5"), **wide),
        torch.randint(3, 99, (1, 70)),
        [],
    )
    for model in models:
        logits = model(tokens, use_cache=False).logits
        found.append((logits, torch.autograd.grad(logits.sin().mean(), [*model.parameters()], materialize_grads=True)))
    assert_close(*found, rtol=2e-3, atol=2e-4)


LENGTHS = [5, 1, 9]
PACKING = {
    "seq_idx": torch.tensor([[0] * 5 + [1] + [2] * 9], dtype=torch.int32),
    "cu_seq_lens_q": torch.tensor([0, 5, 6, 15], dtype=torch.int32),
    "position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None],
}


def assert_kept_apart(ours, stock, **options):
    tokens = torch.randint(3, 99, (1, 15))
    expected = torch.cat([stock(part, use_cache=False)[0] for part in tokens.split(LENGTHS, 1)], 1)
    assert_close(ours(tokens, **options)[0], expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "liquid_codec"])
def test_a_packed_batch_gives_what_its_sequences_give(kind):
    """Beside a cache or a mask, transformers itself does not keep the attention layers' sequences apart."""
    ours, stock = both(kind)
    assert_kept_apart(ours.train(), stock, **PACKING, use_cache=False)
    with pytest.raises(ValueError, match="would mix") if kind.startswith("inkling2") else nullcontext():  # Only eager.
        assert_kept_apart(ours, stock, **PACKING, use_cache=True, attention_mask=torch.ones(1, 15, dtype=torch.int64))


def test_eager_attention_takes_a_packed_batch_only_where_it_sees_the_packing():
    stock = tiny("qwen3_5")
    stock.set_attn_implementation("eager")
    anystride.patch(ours := copy.deepcopy(stock))
    assert_kept_apart(ours, stock, **PACKING, use_cache=False)
    for change in ({"position_ids": None}, {"use_cache": True}, {"attention_mask": torch.ones(1, 15)}):
        with pytest.raises(ValueError, match="would mix"):
            assert_kept_apart(ours, stock, **PACKING | {"use_cache": False} | change)


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("kind", ["mamba", "mamba2", "qwen3_5", "kimi_linear"])
def test_either_description_of_a_packed_batch_is_enough(kind, name):
    assert_kept_apart(*both(kind), **{name: PACKING[name]})


def test_packing_holds_where_attention_is_left_to_pytorch(monkeypatch):
    ours, stock = both("qwen3_5")
    monkeypatch.setattr("anystride.compat._transformers.attention._attend", Mock(side_effect=ValueError("refused")))
    assert_kept_apart(ours, stock, seq_idx=PACKING["seq_idx"])


def test_a_packed_batch_after_cached_keys_is_refused():
    ours, tokens = both("qwen3_5")[0], torch.randint(3, 99, (1, 15))
    with pytest.raises(ValueError, match="an empty dynamic cache is expected"):
        ours(tokens, past_key_values=ours(tokens, use_cache=True).past_key_values, **PACKING)


@pytest.mark.parametrize("kind", ["mamba2", "qwen4_exp"])
def test_pickling_and_unpatching(kind):
    (ours, stock), tokens = both(kind), torch.randint(3, 99, (1, 7))
    ours = pickle.loads(pickle.dumps(ours))
    with anystride.trace(skipped=True) as launches:
        assert_close(ours(tokens).logits, stock(tokens).logits, rtol=2e-3, atol=2e-4)
    assert_only_our_scans(launches)
    anystride.unpatch(ours)
    with anystride.trace() as launches:
        assert torch.equal(ours(tokens).logits, stock(tokens).logits) and not launches


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_decoding_after_a_packed_batch_sees_only_its_last_sequence(kind):
    (ours, stock), tokens = both(kind), torch.randint(3, 99, (1, 10))
    with torch.no_grad():
        cache = transformers.DynamicCache(config=ours.config)
        ours(tokens[:, :9], cache=cache, seq_idx=(torch.arange(9) // 7)[None], use_cache=True)
        found = ours(tokens[:, 9:], cache=cache, use_cache=True).logits
    assert_close(found, stock(tokens[:, 7:]).logits[:, -1:], rtol=2e-3, atol=2e-4)


def test_packing_holds_under_checkpointing():
    (ours, stock), tokens = both("mamba"), torch.randint(3, 99, (1, 7))
    ours.train().gradient_checkpointing_enable()
    ours(tokens, seq_idx=(torch.arange(7) // 4)[None]).logits.sin().sum().backward()
    sum(stock(part).logits.sin().sum() for part in tokens.split(4, 1)).backward()
    assert_close(*[[x.grad for x in model.parameters()] for model in (ours, stock)], rtol=2e-3, atol=2e-3)
    assert inspect.signature(ours.backbone.forward) == inspect.signature(stock.backbone.forward)


def test_a_patched_layer_compiles(fresh_compiler):
    ours, stock = (model.backbone.layers[0].mixer for model in both("mamba2"))
    x = torch.randn(2, 9, 32)
    with anystride.trace() as launches:
        assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), stock(x), rtol=2e-3, atol=2e-4)
    assert {"causal_convolution", "recurrence"} <= {launch.op for launch in launches}
