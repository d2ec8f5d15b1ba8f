"""Whole jobs on pretrained models after `anystride.patch`, against stock as it is loaded and stock in float32."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import anystride
from benchmarks.rows import Cost, Family, Row

_OURS, _AS_LOADED, _FLOAT32 = "ours", "as loaded", "in float32"


class _Model(NamedTuple):
    kind: Any
    name: str
    half: bool
    """Whether it was saved in a half type."""
    body: float
    """The weights that each token meets, without the head's."""
    head: float = 0


_CHAT = _Model(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", True, 106e6, 28e6)
_ENCODER = _Model(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", False, 10.6e6)
_T5 = _Model(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small", False, 22e6, 16e6)


@cache
def _loaded(model: _Model, how: str) -> Any:
    if how == _AS_LOADED:
        return model.kind.from_pretrained(model.name)
    other = copy.deepcopy(_loaded(model, _AS_LOADED))
    if how == _FLOAT32:
        return other.float()
    anystride.patch(other)
    return other


@torch.no_grad()
def _read(model: Any, ids: Tensor) -> Any:
    return model.base_model(ids).last_hidden_state


def _generate(new: int, model: Any, ids: Tensor) -> Any:
    """Gives the first token's logits, since rounding may change the tokens that follow."""
    options = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, min_new_tokens=new, max_new_tokens=new, **options).logits[0]


@torch.enable_grad()  # type: ignore[no-untyped-call]
def _train(model: Any, ids: Tensor) -> Any:
    model.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def _row(name: str, model: _Model, job: Callable[..., Any], shape: tuple[int, int], cost: Cost, speedup: float) -> Row:
    """Each call has up to a sixteenth more tokens than the shape says."""
    batch, length = shape

    def run(how: str, ids: Tensor) -> Any:
        return job(_loaded(model, how), ids[:, : length + int(torch.randint(length // 16 + 1, ()))]).float()

    peers = {how: partial(run, how) for how in (_AS_LOADED, _FLOAT32)[: 1 + model.half]}
    return Row(
        name,
        lambda: {"ids": torch.randint(100, 20_000, (batch, 2 * length))},
        partial(run, _OURS),
        peers,
        [cost],
        speedup,
        peer_speedups=dict.fromkeys(peers, 1) if model.half else {},
        taxed=False,
        tolerance=0.15 if model.half else None,  # Thirty layers round their results to bfloat16.
    )


def _reading(name: str, model: _Model, batch: int, length: int, speedup: float) -> Row:
    cost = Cost(2 * model.body * batch * length, model.body * (2 if model.half else 4))
    return _row(name, model, _read, (batch, length), cost, speedup)


def _generating(name: str, model: _Model, batch: int, length: int, new: int, speedup: float) -> Row:
    weights = (model.body + model.head) * new
    cost = Cost(2 * batch * (weights + model.body * length), weights * (2 if model.half else 4))
    return _row(name, model, partial(_generate, new), (batch, length), cost, speedup)


FAMILY = Family(
    rows=[
        _reading("SmolLM2 reads 512 tokens", _CHAT, 1, 512, 1.25),
        _generating("SmolLM2 generates 32 tokens", _CHAT, 1, 16, 32, 1.25),
        _generating("SmolLM2 generates 16 tokens for 8 prompts", _CHAT, 8, 16, 16, 1.5),
        _row("SmolLM2 trains on 128 tokens", _CHAT, _train, (1, 128), Cost(6 * 134e6 * 128, 6 * 134e6), 1.25),
        _reading("MiniLM embeds 32 texts of 48 tokens", _ENCODER, 32, 48, 1.2),
        _reading("MiniLM embeds one text of 16 tokens", _ENCODER, 1, 16, 1.1),
        _generating("flan-t5-small generates 32 tokens", _T5, 1, 64, 32, 1.1),
    ]
)
