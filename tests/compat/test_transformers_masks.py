"""Windows, chunks, packed sequences, sinks and continuous batching, none of which may take a dense mask."""

import copy

import pytest
import torch
from torch.testing import assert_close

import anystride
from anystride.testing.memory import allocations

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 50, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 16},
}


def pair(kind, **changes):
    """With eager attention, and with ours."""
    anystride.compat.install("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | changes)
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("anystride")
    return eager, ours


@pytest.fixture
def no_dense_mask(monkeypatch):
    from anystride.compat._transformers import masks

    monkeypatch.setattr(masks.PatternMask, "dense", lambda _: pytest.fail("a dense mask was built"))


@pytest.mark.parametrize("batch", ["whole", "padded", "packed"])
@pytest.mark.parametrize("kind", MODELS)
def test_masks_are_described(kind, batch, no_dense_mask):
    ids, kept = (
        torch.randint(1, 50, (2, 140)),
        torch.arange(140) >= torch.tensor([0, 31 * (batch == "padded")])[:, None],
    )
    positions = torch.stack([torch.arange(140) % 50, torch.arange(140) % 77])
    inputs = {"position_ids": positions} if batch == "packed" else {"attention_mask": kept}
    found = []
    for model in pair(kind):
        with anystride.trace() as launches:
            logits = model(ids, use_cache=False, **inputs).logits[kept]
        found.append(
            [logits, *torch.autograd.grad(logits.square().mean(), [x for x in model.parameters() if x.ndim < 2])]
        )
    assert len(launches) == 2 and not any("mask" in launch.layouts for launch in launches)
    assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_offsets_alone_keep_sequences_apart(kind, no_dense_mask):
    (eager, ours), ids, offsets = pair(kind), torch.randint(1, 50, (1, 20)), torch.tensor([0, 7, 20], dtype=torch.int32)
    expected = torch.cat([eager(part).logits for part in ids.split([7, 13], 1)], 1)
    assert_close(ours(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits, expected, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_a_window_over_a_long_text_takes_linear_memory():
    model, totals = pair("mistral", sliding_window=64, num_hidden_layers=1)[1].model, []
    for length in (4096, 32_768):
        with allocations(torch.device("cpu")) as allocated:
            model(torch.ones(1, length, dtype=torch.int64))
        totals.append(allocated.total)
    assert totals[1] < 8.1 * totals[0] + 2**24  # One-time allocations depend on earlier tests. A dense mask is 2**30.


@pytest.mark.parametrize(("kind", "patched"), [("llama", True), ("mistral", False), ("gpt_oss", False)])
def test_generate_batch(kind, patched):
    (eager, ours), prompts = pair(kind), [torch.randint(1, 50, (n,)).tolist() for n in (3, 21, 9)]
    if patched:
        ours.set_attn_implementation("sdpa")
        anystride.patch(ours)
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    found = ours.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
    expected = [eager.generate(torch.tensor([x]), config)[0, len(x) :].tolist() for x in prompts]
    assert [x.generated_tokens for x in found.values()] == expected
    assert ours.config._attn_implementation == "anystride"
