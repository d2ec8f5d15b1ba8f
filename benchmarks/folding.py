"""Whole layers of structure-prediction programs after `anystride.patch`, against their own eager code."""

import copy
import os
import pydoc
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import anystride
from benchmarks.rows import Cost, Family, Limit, Operands, Row

os.environ.setdefault("LAYERNORM_TYPE", "torch")
SINGLE, PAIR, MSA, TOKENS = 384, 128, 64, 256


def _row(
    name: str,
    build: Callable[[], Any],
    shapes: dict[str, tuple[int, ...]],
    call: Callable[..., Tensor],
    products: tuple[float, float],
    speedup: float,
    plain: Row | None = None,
) -> Row:
    """`products` are the operations of linear layers and of attention. A row with a `plain` one is under autocast."""

    @cache
    def layer(patched: bool) -> Any:
        if patched:
            anystride.patch(ours := copy.deepcopy(layer(False)))
            return ours
        eager = build().eval()
        for x in eager.parameters():
            torch.nn.init.normal_(x, std=x.shape[-1] ** -0.5 if x.ndim == 2 else 0.3)
        return eager

    def operands() -> Operands:
        drawn = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
        return drawn | {name: x.detach().requires_grad_() for name, x in layer(False).named_parameters()}

    def run(patched: bool, **given: Tensor) -> Tensor:
        inputs = [given.pop(name) for name in shapes]
        with torch.autocast("cpu", enabled=plain is not None and patched):
            return call(lambda *arguments: torch.func.functional_call(layer(patched), given, arguments), *inputs)

    linears, attention = products
    costs = [Cost(linears + attention, 0), Cost(3 * linears + 3.5 * attention, 0)]
    targets: dict[str, Any] = {"limit": Limit(plain, 1.1), "tolerance": 0.2} if plain else {"tolerance": 2e-3}
    targets["backward_speedup"] = {3.5: 3, 2.5: 2}.get(speedup)
    return Row(
        name, operands, partial(run, True), {"eager": partial(run, False)}, costs, speedup, taxed=False, **targets
    )


def _built(name: str, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    return lambda: pydoc.locate(name)(*arguments, **keywords)


def _pair_products(tokens: int, transition: int = 12) -> tuple[float, float]:
    """On each pair: two multiplications of six linear layers, two attentions of five, and a transition."""
    cubic = 2 * tokens**3 * PAIR
    return 2 * tokens**2 * PAIR**2 * (22 + transition) + 2 * cubic, 4 * cubic


def _ones(x: Tensor) -> Tensor:
    return x.new_ones(x.shape[:-1])


def _joined(small: Tensor, large: Tensor) -> Tensor:
    """A result that depends on both, without a copy of the large one."""
    return torch.cat([small.flatten(), large[:, 0].flatten()])


def _trunk(name: str, build: Callable[[], Any], masks: str, speedup: float, plain: Row | None = None) -> Row:
    def call(layer: Any, s: Tensor, z: Tensor) -> Tensor:
        return _joined(*layer(s, z, *[_ones({"s": s, "z": z}[x]) for x in masks]))

    shapes = {"s": (1, TOKENS, SINGLE), "z": (1, TOKENS, TOKENS, PAIR)}
    products = _pair_products(TOKENS, 8 if name.startswith("ESMFold") else 12)
    return _row(name, build, shapes, call, products, speedup, plain)


def _long(tokens: int = 1024, chunk: int = 32) -> Row:
    """Forward only. The eager code's scores fit in memory only a few rows at a time."""

    def call(layer: Any, s: Tensor, z: Tensor) -> Tensor:
        return _joined(*layer(s, z, _ones(s), _ones(z), chunk))

    shapes = {"s": (1, tokens, SINGLE), "z": (1, tokens, tokens, PAIR)}
    row = _row(f"Boltz's Pairformer layer, {tokens} tokens", _BOLTZ, shapes, call, _pair_products(tokens), 1)
    return replace(row, costs=row.costs[:1])


def _msa(tokens: int = 192, rows: int = 512) -> Row:
    def call(layer: Any, z: Tensor, m: Tensor) -> Tensor:
        z, m = layer(z, m, _ones(z), _ones(m))
        return _joined(z[:, 0], m)

    linears, attention = _pair_products(tokens)
    linears += 2 * rows * tokens * MSA * (6 * 256 + 64) + 2 * tokens**2 * (rows * (1024 + 256) + 1024 * PAIR)
    build = _built("boltz.model.modules.trunkv2.MSALayer", MSA, PAIR, 0.15, 0.25)
    shapes = {"z": (1, tokens, tokens, PAIR), "m": (1, rows, tokens, MSA)}
    return _row(f"Boltz's MSA layer, {tokens} tokens × {rows} rows", build, shapes, call, (linears, attention), 2.5)


def _diffusion(samples: int = 5, width: int = 768) -> Row:
    def call(layer: Any, a: Tensor, s: Tensor, bias: Tensor) -> Tensor:
        return layer(a, s, bias, _ones(a), None, samples)

    shapes = {**dict.fromkeys("as", (samples, TOKENS, width)), "bias": (1, TOKENS, TOKENS, 16)}
    build = _built("boltz.model.modules.transformersv2.DiffusionTransformerLayer", 16, width)
    products = 2 * samples * TOKENS * 19 * width**2, 4 * samples * TOKENS**2 * width
    return _row(f"Boltz's diffusion layer, {samples} samples", build, shapes, call, products, 1.3)


def _esmfold() -> Any:
    config = pydoc.locate("transformers.models.esm.configuration_esm.TrunkConfig")(sequence_state_dim=SINGLE)
    return _built("transformers.models.esm.modeling_esmfold.EsmFoldTriangularSelfAttentionBlock", config)()


_BOLTZ = _built("boltz.model.layers.pairformer.PairformerLayer", SINGLE, PAIR, v2=True)
_OPENFOLD3 = SINGLE, PAIR, 24, 16, PAIR, 32, 4, "swiglu", 4, 0.25, False, 1e9
_PAIRFORMER = _trunk("Boltz's Pairformer layer", _BOLTZ, "sz", 3.5)

FAMILY = Family(
    rows=[
        _PAIRFORMER,
        _msa(),
        _diffusion(),
        _trunk("Boltz's Pairformer layer, ours under autocast", _BOLTZ, "sz", 3.5, _PAIRFORMER),
        _trunk(
            "OpenFold3's block",
            _built("openfold3.core.model.latent.pairformer.PairFormerBlock", *_OPENFOLD3),
            "sz",
            2.5,
        ),
        _trunk("Protenix's block", _built("protenix.model.modules.pairformer.PairformerBlock"), "z", 2.5),
        _trunk("ESMFold's block", _esmfold, "s", 2.5),
        _long(),
    ]
)
