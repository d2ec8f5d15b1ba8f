"""Whole jobs: greedy generation with pretrained models. The cache grows, so each attention call has new sizes."""

from functools import cache, partial
from typing import Any

import torch
import transformers

import anystride.compat
from benchmarks.rows import Cost, Family, Row

PROMPT, NEW_TOKENS = 24, 48


@cache
def _models(kind: Any, name: str) -> tuple[Any, Any]:
    """Ours and the stock model. They share their weights, so that only attention differs."""
    anystride.compat.install("transformers")
    ours = kind.from_pretrained(name, attn_implementation="anystride", dtype=torch.float32)
    stock = kind.from_pretrained(name, dtype=torch.float32)
    ours.load_state_dict(stock.state_dict(), assign=True)
    return ours, stock


def _logits(kind: Any, name: str, which: int, prompt: torch.Tensor) -> torch.Tensor:
    generated = _models(kind, name)[which].generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return torch.stack(generated.logits)


def _row(kind: Any, name: str, weights: float) -> Row:
    """Each new token reads so many weights once."""
    return Row(
        f"{name.split('/')[-1]}, {NEW_TOKENS} tokens",
        lambda: {"prompt": torch.randint(100, 10_000, (1, PROMPT))},
        partial(_logits, kind, name, 0),
        {"stock": partial(_logits, kind, name, 1)},
        [Cost(2 * weights * NEW_TOKENS, 4 * weights * NEW_TOKENS)],
        speedup=1,
        taxed=False,
    )


FAMILY = Family(
    rows=[
        _row(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", weights=81e6),
        _row(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small", weights=38e6),
    ]
)
