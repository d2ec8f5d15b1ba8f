"""Tiny random models of transformers, patched, against their unpatched selves."""

import copy
import functools
import pickle

import pytest
import torch
from torch.testing import assert_close

import anystride

transformers = pytest.importorskip("transformers")

# fmt: off
DENSE = [
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "gpt2", "gpt_neox", "opt",
    "olmo", "olmo2", "granite", "cohere", "starcoder2", "stablelm", "gpt_bigcode", "falcon", "bloom", "gptj", "smollm3",
    "glm4", "helium", "persimmon", "nemotron", "exaone4", "biogpt", "bert", "roberta", "t5", "bart",
]
WITH_EXPERTS = [
    "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "phimoe", "glm4_moe", "deepseek_v3", "ernie4_5_moe",
    "granitemoe", "flex_olmo", "minimax_m2",
]
SMALL = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "d_kv": 8, "d_ff": 48, "ffn_dim": 48, "word_embed_proj_dim": 32,
    "rotary_dim": 4, "num_decoder_layers": 2, "decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2,
    "num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4, "num_experts_per_tok": 2,
    "moe_k": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
    "v_head_dim": 8, "max_position_embeddings": 64,
}
# fmt: on
OWN = {
    "bert": {"is_decoder": True},
    "roberta": {"is_decoder": True},
    "t5": {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
    "deepseek_v3": {"num_key_value_heads": 4},
    "gpt_bigcode": {"num_key_value_heads": 1},
}


pytestmark = pytest.mark.usefixtures("routed_whatever_the_speed")


def tiny(kind, **options):
    default = transformers.AutoConfig.for_model(kind)
    computed = {name for name in SMALL if isinstance(getattr(type(default), name, None), property)}
    sizes = {name: size for name, size in SMALL.items() if hasattr(default, name) and name not in computed}
    config = transformers.AutoConfig.for_model(kind, **sizes | OWN.get(kind, {}))
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config, **options).eval()


def batch():
    return {
        "input_ids": torch.randint(3, 99, (2, 9)),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long(),
    }


def outcome(model, inputs):
    output = model(**inputs, labels=inputs["input_ids"])
    gradients = torch.autograd.grad(
        output.loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True
    )
    tokens = model.generate(input_ids=inputs["input_ids"][:1], min_new_tokens=4, max_new_tokens=4, do_sample=False)
    return output.logits, gradients, tokens


def assert_agree(ours, stock):
    """Returns the operators that ran."""
    inputs = batch()
    with anystride.trace() as launches:
        found = outcome(ours, inputs)
    assert_close(found, outcome(stock, inputs), rtol=2e-3, atol=2e-4)
    return {launch.op for launch in launches}


def pair(kind):
    stock = tiny(kind)
    ours = copy.deepcopy(stock)
    anystride.patch(ours)
    return ours, stock


@pytest.mark.parametrize("kind", DENSE + WITH_EXPERTS)
def test_an_architecture(kind):
    ours, stock = pair(kind)
    ops = assert_agree(ours, stock)
    assert {"linear", "linear_backward"} <= ops and ("ragged_product" in ops) == (kind in WITH_EXPERTS)
    assert ("attention" in ops) == (stock.config._attn_implementation == "sdpa" and kind != "falcon")
    anystride.unpatch(ours)
    assert not assert_agree(ours, stock)


def test_llama_is_fused_whole():
    ours, stock = pair("llama")
    with anystride.trace(skipped=True) as launches, torch.no_grad():
        ours(**batch())
    layer = ["norm", "linear", "linear", "linear", "attention", "linear", "norm", "gated_mlp"]
    assert [x.op for x in launches] == [*layer, *layer, "norm", "linear"] and {x.backend for x in launches} == {"cpu"}
    assert stock.config._attn_implementation == "sdpa"


def test_experts_work_on_their_own():
    anystride.compat.install("transformers")
    stock, ours = tiny("mixtral", experts_implementation="eager"), tiny("mixtral", experts_implementation="anystride")
    ours.load_state_dict(stock.state_dict())
    assert assert_agree(ours, stock) == {"ragged_product"}


@pytest.mark.parametrize("child", ["gate_proj", "act_fn", "down_proj"])
def test_a_hook_that_is_added_later_runs(child):
    ours, stock = pair("llama")
    for model in (ours, stock):
        for layer in model.model.layers:
            getattr(layer.mlp, child).register_forward_hook(lambda _, __, output: output + 1)
    assert "gated_mlp" not in assert_agree(ours, stock)


def test_a_call_that_our_attention_refuses_goes_to_pytorch():
    (ours, stock), inputs = pair("llama"), {"input_ids": torch.randint(3, 99, (2, 9)), "head_mask": torch.ones(4)}
    with anystride.trace(skipped=True) as launches:
        assert_close(ours(**inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert [x.backend for x in launches if x.op == "attention"] == ["torch"] * 2


def test_a_model_that_depends_on_its_attention_s_name_keeps_it():
    model = tiny("falcon")
    assert "'sdpa'" in anystride.patch(model).left[""] and model.config._attn_implementation == "sdpa"


def test_fx_traces_a_patched_norm():
    (ours, stock), x = pair("llama"), torch.randn(2, 32)
    assert_close(torch.fx.symbolic_trace(ours.model.norm)(x), stock.model.norm(x))


def test_saving(tmp_path, python):
    ours, stock = pair("mixtral")
    assert "ragged_product" in assert_agree(pickle.loads(pickle.dumps(ours)), stock)
    ours.save_pretrained(tmp_path)
    assert "anystride" not in (tmp_path / "config.json").read_text()
    assert not assert_agree(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock)


@pytest.mark.parametrize("keywords", [{}, {"seq_idx": torch.zeros(2, 9, dtype=torch.int32)}], ids=["plain", "seq_idx"])
def test_a_compiled_model_is_one_graph(keywords, fresh_compiler):
    (ours, stock), inputs = pair("llama"), batch() | keywords
    with anystride.trace() as launches:
        found = torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs, use_cache=False).logits
    assert {x.op for x in launches} == {"linear", "gated_mlp", "norm", "attention"}
    assert_close(found, stock(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora(patched_first):
    peft, stock = pytest.importorskip("peft"), tiny("llama")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    ours = copy.deepcopy(stock)
    anystride.patch(ours if patched_first else (ours := adapted(ours)))
    ops = assert_agree(adapted(ours) if patched_first else ours, adapted(stock))
    assert "linear_backward" in ops and "gated_mlp" not in ops


def test_the_trainer(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 99, (4, 9))]
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "gradient_checkpointing": True, "use_cpu": True}
    ours, stock = pair("llama")
    with anystride.trace() as launches:
        for model in (ours, stock):
            arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to=[], **options)
            transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert "gated_mlp_backward" in {x.op for x in launches}
    assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


def _llama():
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("kind", ["mlp", "norm", "conv1d", "gelu", "encoder", "attention"])
@pytest.mark.parametrize("first", [False, True])
def test_a_class_whose_forward_is_replaced_is_obeyed(kind, first, monkeypatch):
    layer = _llama().model.layers[0]
    module = {
        "mlp": layer.mlp,
        "norm": layer.input_layernorm,
        "conv1d": transformers.pytorch_utils.Conv1D(16, 16),
        "gelu": transformers.activations.NewGELUActivation(),
        "encoder": torch.nn.TransformerEncoderLayer(16, 2, 8, dropout=0),
        "attention": torch.nn.MultiheadAttention(16, 2),
    }[kind]
    original, inputs = type(module).forward, [torch.randn(5, 3, 16)] * (3 if kind == "attention" else 1)
    anystride.patch(copy.deepcopy(module) if first else module)
    monkeypatch.setattr(type(module), "forward", functools.wraps(original)(lambda *_, **__: "replaced"))
    anystride.patch(module)
    assert module(*inputs) == "replaced"


@pytest.mark.parametrize("lora_first", [False, True])
def test_mlps_beneath_lora_are_patched_and_restored(lora_first):
    model, peft = _llama(), pytest.importorskip("peft")
    if not lora_first:
        anystride.patch(model)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    assert "gated_mlp" in anystride.patch(wrapped).replaced.values()
    anystride.unpatch(wrapped)
    with anystride.trace() as launches:
        wrapped.merge_and_unload()(torch.tensor([[1, 2, 3]]))
    assert not launches
