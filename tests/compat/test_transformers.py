"""Real models against their eager attention. The pretrained ones need the Hugging Face hub, or its cache."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import anystride
from anystride.testing.verify import assert_close

transformers = pytest.importorskip("transformers")

TEXTS = [
    "Translate to German: The house by the river has a small garden with three old apple trees.",
    "Is the sky blue?",
    "Summarize: A stride is the distance in memory between neighbouring elements along one axis of a tensor.",
]
SMALL = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def _installed():
    anystride.compat.install("transformers")


def random_batch(side):
    mask = torch.arange(24) < torch.tensor([[24], [5], [17]])
    return {
        "input_ids": torch.randint(3, 99, (3, 24)),
        "attention_mask": (mask if side == "right" else mask.flip(1)).long(),
    }


def from_config(kind, config):
    def make(implementation):
        torch.manual_seed(0)
        return kind.from_config(type(config).from_dict(config.to_dict()), attn_implementation=implementation)

    return make


def pretrained(kind, name, side):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.LocalEntryNotFoundError as error:  # any later failure is a real one
        pytest.skip(f"{name} is not cached, and the hub is out of reach: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    return lambda implementation: kind.from_pretrained(name, attn_implementation=implementation), batch


def compare(make, batch, **generation):
    mask = batch["attention_mask"]
    # A token that follows padding is predicted from a row that sees nothing, where implementations may differ.
    labels = batch["input_ids"].masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)

    def run(implementation):
        model = make(implementation).eval()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        tokens = model.generate(**batch, max_new_tokens=12, do_sample=False, pad_token_id=0, **generation)
        return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, tokens

    expected_loss, expected_gradients, expected_tokens = run("eager")
    with anystride.trace() as launches:
        loss, gradients, tokens = run("anystride")
    assert {(x.op, x.backend, x.copied) for x in launches} == {
        ("attention", "cpu", 0),
        ("attention_backward", "cpu", 0),
    }
    assert_close(loss, expected_loss, 1e-5, "loss")
    assert gradients.keys() == expected_gradients.keys()
    for name, expected in expected_gradients.items():
        assert_close(gradients[name], expected, 1e-3, name, size=expected.abs().max().item() + 1e-6)
    assert torch.equal(tokens, expected_tokens)
    return launches


def test_flan_t5_small():
    launches = compare(*pretrained(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small", "right"))
    assert launches[0].layouts["bias"].strides[1] == 1 and launches[0].layouts["mask"].dtype == torch.bool


@pytest.mark.parametrize("side", ["left", "right"])
def test_distilgpt2(side):
    compare(*pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", side))


def test_t5_with_random_weights():
    config = transformers.T5Config(
        vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    compare(from_config(transformers.AutoModelForSeq2SeqLM, config), random_batch("right"))


def test_grouped_heads_a_sliding_window_and_a_softcap():
    config = transformers.Gemma2Config(
        **SMALL,
        num_key_value_heads=2,
        head_dim=8,
        sliding_window=6,
        attn_logit_softcapping=0.5,
        initializer_range=0.3,
        query_pre_attn_scalar=3,
    )
    launches = compare(from_config(transformers.AutoModelForCausalLM, config), random_batch("left"))
    assert launches[0].layouts["key"].shape[1] == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_causality_without_a_mask(cache):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=1, initializer_range=0.3)
    batch = {name: x[:1] for name, x in random_batch("right").items()}
    launches = compare(from_config(transformers.AutoModelForCausalLM, config), batch, cache_implementation=cache)
    assert "mask" not in launches[0].layouts


def tiny(name, kind=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(name, **{**SMALL, "initializer_range": 0.3, **options})
    return from_config(kind, config)


def agree(make, call):
    """Check what `call` gets from a model against eager attention, and return our launches."""
    with torch.no_grad():
        expected = call(make("eager").eval())
        with anystride.trace() as launches, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*anystride")
            result = call(make("anystride").eval())
    assert {(x.op, x.backend) for x in launches} == {("attention", "cpu")}
    assert_close(result, expected, 1e-4, "result")
    return launches


def generated(model, ids, **options):
    options |= {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, min_new_tokens=4, max_new_tokens=4, **options).logits)


IDS = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 7, 5, 6], [40, 31, 72, 13, 54, 95, 26, 67, 18, 89]])
LEFT_PADDED = (torch.arange(10) >= torch.tensor([[0], [3]])).long()
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
SPARSE = {**EXPERTS, "q_lora_rank": 8, "index_topk": 4, "index_head_dim": 16, "index_n_heads": 2}
DECODERS = {
    "llama": GROUPED,
    "gemma2": {**GROUPED, "use_bidirectional_attention": True},  # its layers disagree with its mask
    "gemma4_text": {  # slices its mask
        **GROUPED,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 99,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**GROUPED, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},  # sinks
    "deepseek_v32": {  # sparse indices
        **SPARSE,
        **dict.fromkeys(["kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
        "num_key_value_heads": 4,
    },
    "deepseek_v4": {**SPARSE, "head_dim": 16, "o_groups": 2, "o_lora_rank": 8},  # extends its mask with 0 and -inf
}
CALLS = {
    "unpadded": lambda model: model(IDS).logits,
    "padded": lambda model: model(IDS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED.bool()],
    "last logits": lambda model: model(IDS, logits_to_keep=3).logits,
    "packed": lambda model: model(IDS, position_ids=torch.arange(10)[None] % 6, use_cache=False).logits,
    "generation": lambda model: generated(model, IDS, attention_mask=LEFT_PADDED),
    "static cache": lambda model: generated(model, IDS, cache_implementation="static"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name, call):
    agree(tiny(name, **DECODERS[name]), CALLS[call])


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_prompt_lookup(name):
    agree(tiny(name, **DECODERS[name]), lambda model: generated(model, IDS[:1], prompt_lookup_num_tokens=3))


def test_a_decoder_used_as_an_encoder():
    launches = agree(tiny("llama"), lambda model: model(IDS, is_causal=False).logits)
    assert "mask" not in launches[0].layouts


def test_gradients_reach_the_sinks():
    compare(tiny("gpt_oss", **DECODERS["gpt_oss"]), random_batch("right"))


def test_a_mask_of_the_callers_own():
    mask = torch.randn(2, 1, 10, 10)
    agree(tiny("llama"), lambda model: model(IDS, attention_mask=mask).logits)


@pytest.mark.parametrize(("name", "options"), [("bert", {}), ("bart", {"encoder_layers": 1, "decoder_layers": 1})])
def test_a_forwarded_flag_does_not_make_encoders_or_cross_attention_causal(name, options):
    launches = agree(tiny(name, transformers.AutoModel, **options), lambda model: model(IDS, is_causal=True)[0])
    assert not any("mask" in x.layouts for x in launches)


def test_a_model_that_adds_its_mask_to_a_bias():
    make = tiny("beit", transformers.AutoModel, image_size=12, patch_size=4, use_relative_position_bias=True)
    pixels = torch.randn(2, 3, 12, 12)
    agree(make, lambda model: model(pixels, attention_mask=LEFT_PADDED.flip(1))[0])


@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiled_without_a_dense_mask(part, fresh_compiler):
    def call(model):
        if model.config._attn_implementation == "anystride":
            for module in [model] if part == "model" else model.model.layers:
                module.compile(fullgraph=True, backend="aot_eager")
        return model(IDS).logits

    launches = agree(tiny("llama", num_hidden_layers=1), call)
    assert "mask" not in launches[0].layouts


def test_fake_tensors():
    model = tiny("llama", num_hidden_layers=1)("anystride")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        shape = model(mode.from_tensor(IDS)).logits.shape
    assert shape == model(IDS).logits.shape


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mask_that_is_sliced_between_checkpoints(reentrant):
    def gradient(implementation):
        model = tiny("gemma4_text", **DECODERS["gemma4_text"])(implementation).train()
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model(IDS, logits_to_keep=3, use_cache=False).logits.square().mean().backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    with anystride.trace() as launches:
        assert_close(gradient("anystride"), gradient("eager"), 1e-3, "gradient")
    assert "mask" not in launches[0].layouts


def attend(mask=None, queries=5, declared=None, **keywords):
    """Call the registered function. Returns its result, and the scores and values behind it."""
    layer = torch.nn.Module()
    if declared is not None:
        layer.is_causal = declared
    query, (key, value) = torch.randn(2, 3, queries, 4), torch.randn(2, 2, 3, 5, 4)
    with anystride.trace() as launches:
        result, _ = transformers.AttentionInterface()["anystride"](layer, query, key, value, mask, **keywords)
    assert [(x.op, x.backend) for x in launches] == [("attention", "cpu")]
    return result.transpose(1, 2), query @ key.mT / 2, value


def causal_mask():
    return transformers.AttentionMaskInterface()["anystride"](batch_size=1, q_length=5, kv_length=5)


def hide_a_key(mask):
    mask[0, 0][:, 2] = False
    return mask


LOWER = torch.ones(1, 1, 5, 5, dtype=torch.bool).tril()
EDITS = {
    "moved": lambda mask: mask.to("cpu").contiguous().detach(),
    "copied": copy.deepcopy,
    "transposed": lambda mask: mask.mT,
    "combined": lambda mask: torch.logical_or(LOWER.flip(-1), other=mask),
    "joined": lambda mask: torch.cat([mask, mask]),
    "written through a view": hide_a_key,
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_an_unbuilt_mask_acts_as_the_dense_one(edit, mode):
    with mode():
        result, scores, value = attend(EDITS[edit](causal_mask()), declared=False)
    visible = EDITS[edit](LOWER.clone())
    assert_close(result, scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value, 1e-5, "result")


@pytest.mark.parametrize(
    ("options", "causal"),
    [
        ({}, False),
        ({"declared": True}, True),
        ({"is_causal": True}, True),
        ({"declared": True, "is_causal": False}, False),
        ({"declared": True, "queries": 1}, False),
    ],
)
def test_with_no_mask_a_layer_is_causal_only_if_it_says_so(options, causal):
    result, scores, value = attend(**options)
    scores = scores.masked_fill(~LOWER, -torch.inf) if causal else scores
    assert_close(result, scores.softmax(-1) @ value, 1e-5, "result")


@pytest.mark.parametrize("mask", [causal_mask, lambda: LOWER, lambda: LOWER.float().log()])
def test_a_sink_for_each_query_beside_a_bias(mask):
    sinks, bias = torch.randn(2, 3, 5, 1), torch.randn(1, 3, 5, 5)
    result, scores, value = attend(mask(), sinks=sinks, position_bias=bias)
    scores = (scores + bias).masked_fill(~LOWER, -torch.inf)
    assert_close(result, torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value, 1e-5, "result")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alibi_slopes": torch.ones(3)}, NotImplementedError, "alibi_slopes is given .* does not know that keyword"),
        ({"head_mask": torch.ones(3)}, NotImplementedError, "head_mask is given"),
        ({"block_indices": IDS}, NotImplementedError, "block_indices is given"),
        ({"s_aux": torch.ones(2)}, ValueError, r"s_aux has shape \(2,\)"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks has shape \(3,\)"),
        ({"sliding_window": 2}, ValueError, "sliding_window=2 over 5 keys"),
        ({"declared": True, "queries": 3}, ValueError, "where 3 causal queries lie in 5 keys"),
        ({"declared": False, "is_causal": True}, ValueError, "is_causal is True, but Module is not causal"),
    ],
)
def test_what_could_change_the_output_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        attend(**options)


def test_a_callers_stray_keyword_warns_unless_eager_attention_reads_it(monkeypatch):
    make = tiny("llama")
    with pytest.warns(UserWarning, match="sample_id is ignored"):
        result = make("anystride")(IDS, sample_id=7, num_items_in_batch=3, nothing=None).logits
    assert_close(result, make("eager")(IDS).logits, 1e-4, "logits")

    def reads_it(*arguments, **keywords):
        return keywords["temperature"]

    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", reads_it)
    with pytest.raises(NotImplementedError, match="temperature is given to LlamaAttention"):
        make("anystride")(IDS, temperature=2.0)


def test_a_model_that_picks_some_layers_by_name():
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 16, "image_size": 32}
    config = transformers.SamConfig(
        vision_config={**vision, "output_channels": 16, "num_pos_feats": 8, "initializer_range": 0.3},
        prompt_encoder_config={"hidden_size": 16, "image_size": 32},
        mask_decoder_config={"hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 16},
        initializer_range=0.3,
    )
    make, pixels = from_config(transformers.AutoModel, config), torch.randn(1, 3, 32, 32)
    agree(make, lambda model: model(pixels).pred_masks)
    assert "Sdpa" in type(make("anystride").vision_encoder.layers[0].attn).__name__


def test_a_model_whose_text_layers_stay_eager():
    make = tiny("git", vision_config={**SMALL, "image_size": 8, "patch_size": 4})
    pixels = torch.randn(2, 3, 8, 8)
    agree(make, lambda model: model(IDS, pixel_values=pixels, attention_mask=torch.ones_like(IDS)).logits)


class Wrapper(transformers.PreTrainedModel):
    """Like the wrapper of timm's models, it claims "sdpa" for layers that transformers does not control."""

    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.wrapped = torch.nn.MultiheadAttention(8, 2)
        self.post_init()


def test_a_model_that_never_calls_it_says_so():
    with pytest.warns(UserWarning, match="has no effect on Wrapper"):
        Wrapper(transformers.PreTrainedConfig(attn_implementation="anystride"))
    with pytest.warns(UserWarning, match="has no effect on Wrapper"):
        Wrapper(transformers.PreTrainedConfig()).set_attn_implementation("anystride")


@pytest.mark.parametrize(
    ("name", "options"),
    [("bloom", {}), ("mpnet", {}), ("gpt_neo", {"num_layers": 2, "attention_types": [[["global"], 2]]})],
)
def test_a_model_with_attention_of_its_own_gets_the_masks_it_expects(name, options):
    make = tiny(name, transformers.AutoModel, **options)
    with pytest.warns(UserWarning, match="has no effect on"):
        ours = make("anystride")
    assert torch.equal(*(model.eval()(IDS, attention_mask=LEFT_PADDED)[0] for model in (ours, make("eager"))))


@pytest.mark.parametrize("mask", [None, LEFT_PADDED.flip(1)])
@pytest.mark.parametrize("name", ["pegasus_x", "nllb-moe", "bigbird_pegasus"])
def test_a_model_written_for_eager_attention_alone(name, mask):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 16}
    options = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    make = tiny(name, transformers.AutoModel, **options, init_std=0.3, block_size=4, attention_type="original_full")
    agree(make, lambda model: model(IDS, attention_mask=mask, decoder_input_ids=IDS[:, :7])[0])


def test_an_unknown_library():
    with pytest.raises(ValueError, match=r"name is 'jax', but one of 'transformers', .* is expected"):
        anystride.compat.install("jax")
