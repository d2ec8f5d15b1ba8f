"""Boltz's own Pairformer layer on anystride's kernels, beside its eager code.

It needs `pip install scipy einops` and `pip install --no-deps boltz`.
"""

import argparse
import time

import torch
from boltz.model.layers.pairformer import PairformerLayer

import anystride


def random_layer(single_width: int = 384, pair_width: int = 128) -> PairformerLayer:
    """A fresh layer is exactly the identity, so its weights are drawn at random."""
    layer = PairformerLayer(single_width, pair_width, v2=True).eval()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.5)
    return layer


def step(layer: PairformerLayer, lengths: list[int], use_kernels: bool) -> list[torch.Tensor]:
    """The outputs for a padded batch, and the gradients of a random loss."""
    generator, batch, tokens = torch.Generator().manual_seed(0), len(lengths), max(lengths)
    s = torch.randn(batch, tokens, layer.pre_norm_s.weight.numel(), generator=generator, requires_grad=True)
    z = torch.randn(batch, tokens, tokens, layer.token_z, generator=generator, requires_grad=True)
    mask = (torch.arange(tokens) < torch.tensor(lengths)[:, None]).float()
    outputs = layer(s, z, mask, mask[:, :, None] * mask[:, None], use_kernels=use_kernels)
    incoming = [torch.randn(x.shape, generator=generator) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [s, z, *layer.parameters()], incoming)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    tokens = parser.parse_args().tokens
    anystride.compat.install("cuequivariance_torch")
    layer, lengths, found = random_layer(), [tokens, tokens * 3 // 4], {}
    for name, use_kernels in (("eager", False), ("anystride", True)):
        step(layer, [8, 5], use_kernels)  # compiles the kernels
        start = time.perf_counter()
        with anystride.trace() as launches:
            found[name] = step(layer, lengths, use_kernels)
        print(f"{name:10} {time.perf_counter() - start:6.2f} s forward and backward")
    backends, copied = {launch.backend for launch in launches}, sum(launch.copied for launch in launches)
    print(f"{len(launches)} launches on {', '.join(backends)}, {copied} bytes copied")
    error = max(
        (a - b).abs().max() / b.abs().max().clamp(min=1)
        for a, b in zip(found["anystride"], found["eager"], strict=True)
    )
    print(f"Outputs and gradients, padded positions included, agree to {error:.1e}")


if __name__ == "__main__":
    main()
