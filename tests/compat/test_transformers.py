"""Real models against their eager attention. Without a network the pretrained ones are skipped."""

import pytest
import torch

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
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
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


def test_what_would_change_the_output_is_refused():
    attend, x = transformers.AttentionInterface()["anystride"], torch.randn(1, 2, 3, 4)
    with pytest.raises(NotImplementedError, match=r"s_aux is given, .* attention sinks"):
        attend(torch.nn.Module(), x, x, x, None, s_aux=torch.zeros(2))


@pytest.mark.parametrize("name", ["bloom", "mpnet", "pegasus_x", "gpt_neo"])
def test_a_model_that_would_misread_our_masks_is_refused(name):
    with pytest.raises(ValueError, match="supports no fused attention"), torch.device("meta"):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name), attn_implementation="anystride")


def test_an_unknown_library():
    with pytest.raises(ValueError, match=r"name is 'jax', but one of 'transformers', .* is expected"):
        anystride.compat.install("jax")
