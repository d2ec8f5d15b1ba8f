"""Models whose indexer chooses the keys, or the blocks of keys, that each query sees."""

import copy

import pytest
import torch
from torch.testing import assert_close

import anystride

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"layer_types": ["indexed_attention"] * 2}
DENSE = {"mlp_layer_types": ["dense"] * 2}
LATENT = dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
LATENT |= {**DENSE, "num_key_value_heads": 4, "index_topk": 4, "index_head_dim": 16, "index_n_heads": 8}
QWEN = {"num_key_value_heads": 2, "head_dim": 16, "hc_lowrank": 8, "indexer_n_heads": 8, "indexer_kv_heads": 1}
QWEN |= {"indexer_head_dim": 16, "indexer_budget": 4, "indexer_compress_ratio": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
BLOCKS = {**DENSE, "num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4, "dense_intermediate_size": 16}
BLOCKS |= {"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 3, "index_topk_blocks": 2}
MINIMAX = "minimax_m3_vl_text"
MODELS = {
    "qwen4_text": QWEN,
    "qwen4_moe_text": QWEN | EXPERTS,
    "qwen4_exp_text": QWEN | EXPERTS,
    "hy_v4": LATENT,
    "glm5_next_text": LATENT | {"qk_rope_head_dim": 0, "index_kpool": 2},
    "dots3_note_text": LATENT,
    MINIMAX: BLOCKS,
}
IDS = torch.randint(3, 50, (2, 17), generator=torch.Generator().manual_seed(0))
KEPT = torch.arange(17) >= torch.tensor([[0], [4]])


def pair(kind):
    """With eager attention, and with ours."""
    anystride.compat.install("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    for implementation in ("eager", "anystride"):
        torch.manual_seed(0)
        yield transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", MODELS)
def test_outputs_and_gradients(kind, side):
    kept, found = KEPT if side == "left" else KEPT.flip(1), []
    for model in pair(kind):
        with anystride.trace() as launches:
            states = model(IDS, attention_mask=kept, use_cache=False)[0][kept]
        states[:, 0].sum().backward()
        found.append([states, {name: x.grad for name, x in model.named_parameters()}])
    assert [(x.op, x.backend) for x in launches] == [("attention", "cpu")] * 2
    assert all(("mask" in x.layouts) == (kind != MINIMAX) for x in launches)
    assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("kind", "static"), [*((kind, False) for kind in MODELS), (MINIMAX, True)])
@torch.no_grad()
def test_steps_after_a_cache(kind, static):
    found = []
    for model in pair(kind):
        cache = transformers.StaticCache(model.config, 23) if static else transformers.DynamicCache(config=model.config)
        steps = [
            model(IDS[:, start:end], attention_mask=KEPT[:, :end], cache=cache, use_cache=True)[0]
            for start, end in [(0, 11), (11, 12), (12, 16), (16, 17)]
        ]
        found.append(torch.cat(steps, 1)[KEPT])
    assert_close(*found, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_blocks_in_a_compiled_layer(fresh_compiler):
    eager, ours = pair(MINIMAX)
    ours.layers[0].self_attn.compile(fullgraph=True, backend="eager")
    found = [x(IDS, attention_mask=KEPT, use_cache=False)[0][KEPT] for x in (eager, ours)]
    assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("heads", [(), (3,)])
def test_indices_without_a_mask(heads):
    anystride.compat.install("transformers")
    query, key, value = torch.randn(3, 2, 3, 5, 4)
    indices = torch.randint(-1, 7, (2, *heads, 5, 3)).index_fill(-1, torch.tensor(0), 2)  # -1, 5 and 6 choose nothing
    visible = (indices[..., None] == torch.arange(5)).any(-2).view(2, -1, 5, 5)
    attend = transformers.AttentionInterface()["anystride"]
    result, _ = attend(torch.nn.Module(), query, key, value, None, is_causal=True, indices=indices)
    assert_close(result.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(query, key, value, visible))


@torch.no_grad()
def test_blocks_keep_to_their_packed_sequence():
    (eager, ours), offsets = pair(MINIMAX), torch.tensor([0, 13, 17], dtype=torch.int32)
    found = ours(IDS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False)[0]
    assert_close(found[:, :13], eager(IDS[:1, :13])[0], rtol=1e-3, atol=1e-4)
    assert not torch.allclose(found[:, 13:], eager(IDS[:1])[0][:, 13:], atol=1e-2)
