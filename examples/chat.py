"""A chat model answers a prompt: as transformers loads it, in float32, and after `anystride.patch`."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers

import anystride

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in two sentences why the sky is blue."
ROUNDS = 3


def load(prompt: str) -> tuple[Any, Any, Any]:
    """The model, its tokenizer, and the prompt as its inputs."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError:
        print(f"{MODEL} could not be downloaded, so this uses a small model with random weights, and bytes as tokens.")
        tokenizer = transformers.ByT5Tokenizer()
        shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2, "num_attention_heads": 9}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=len(tokenizer)))
        return model.bfloat16().eval(), tokenizer, tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return model, tokenizer, tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer(model: Any, inputs: Any, tokens: int) -> tuple[torch.Tensor, float]:
    """The new tokens, and the seconds that they took."""
    start = time.perf_counter()
    generated = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return generated[0, inputs["input_ids"].shape[1] :], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stock, tokenizer, inputs = load(arguments.prompt)
    patched = copy.deepcopy(stock)
    print(f"{MODEL} in {stock.dtype}, on {torch.get_num_threads()} threads. anystride.patch(model) reports:\n")
    print(anystride.patch(patched))

    reply, _ = answer(patched, inputs, arguments.tokens)  # The first call compiles the kernels, or loads them.
    print(f"\n> {arguments.prompt}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n")

    models = {"stock, as loaded": stock, "stock, in float32": copy.deepcopy(stock).float(), "patched": patched}
    rates: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            tokens, seconds = answer(model, inputs, arguments.tokens)
            rates[name].append(len(tokens) / seconds)
    ours = statistics.median(rates["patched"])
    for name, samples in rates.items():
        rate = statistics.median(samples)
        comparison = "" if name == "patched" else f"  (patched is {ours / rate:.1f}× as fast)"
        print(f"{name:18}{rate:7.1f} tokens a second{comparison}")


if __name__ == "__main__":
    main()
