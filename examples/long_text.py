"""One training step of flan-t5-small over a long text, on anystride's attention and on PyTorch's.

T5 adds a learned bias to its scores, with the heads innermost in memory. PyTorch's fused kernel can neither read
that layout nor differentiate it, so every layer keeps all its scores. anystride reads the bias where it lies.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch
import transformers

import anystride
from anystride.testing.memory import allocations

MODEL = "google/flan-t5-small"
SUMMARY = "Anyone may use, change and share the work, if they keep its notices and state their changes."
ROUNDS = 3


def load(text: str, length: int) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    except OSError:
        print(f"{MODEL} could not be downloaded, so this uses its shape with random weights, and bytes as tokens.")
        tokenizer = transformers.ByT5Tokenizer()
        shape = {"d_model": 512, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**shape, decoder_start_token_id=0))
    batch = tokenizer(
        f"Summarize: {text}", text_target=SUMMARY, truncation=True, max_length=length, return_tensors="pt"
    )
    return model.eval(), dict(batch)  # no dropout, so that the two can be compared


def step(model: torch.nn.Module, batch: dict[str, torch.Tensor], attention: str) -> tuple[torch.Tensor, ...]:
    """The loss, and then every gradient."""
    for part in model.modules():  # the encoder and the decoder each have their own configuration
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(attention)
    loss = model(**batch).loss
    return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--tokens", type=int, default=2048, help="the most tokens to read")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{arguments.text} is not readable UTF-8 text: {error}")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory is talkative
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    anystride.compat.install("transformers")
    model, batch = load(text, arguments.tokens)
    tokens, threads = batch["input_ids"].shape[1], torch.get_num_threads()
    print(f"{MODEL}, forward and backward over {tokens} tokens of {arguments.text.name}, on {threads} threads\n")

    results, peaks, times = {}, {}, {"sdpa": [], "anystride": []}
    with anystride.trace() as launches:
        for attention in times:
            with allocations() as measured:
                results[attention] = step(model, batch, attention)
            peaks[attention] = measured.peak
    for _ in range(ROUNDS):
        for attention, samples in times.items():
            start = time.perf_counter()
            step(model, batch, attention)
            samples.append(time.perf_counter() - start)

    seconds = {attention: statistics.median(samples) for attention, samples in times.items()}
    print(f"{'':10}{'loss':>10}{'time':>10}{'peak memory':>14}")
    for attention, name in (("sdpa", "PyTorch"), ("anystride", "anystride")):
        print(f"{name:10}{results[attention][0]:10.6f}{seconds[attention]:8.2f} s{peaks[attention] / 1e6:11.0f} MB")
    pairs = list(zip(results["anystride"], results["sdpa"], strict=True))[1:]
    difference = max((ours - theirs).norm() / theirs.norm() for ours, theirs in pairs)
    print(f"\nAll {len(pairs)} gradients agree to {difference:.0e} of their size.")
    speedup, share = seconds["sdpa"] / seconds["anystride"], peaks["anystride"] / peaks["sdpa"]
    print(f"{speedup:.1f}× as fast, in {share:.0%} of the memory.")
    backends, copied = ", ".join({launch.backend for launch in launches}), sum(launch.copied for launch in launches)
    print(f"{len(launches)} launches on {backends}, {copied} bytes copied. The first:\n  {launches[0]}")


if __name__ == "__main__":
    main()
