"""A blob flows onto a spiral under GeomLoss's Sinkhorn divergence. GeomLoss is unmodified, and runs on anystride.

It needs `pip install geomloss matplotlib`, and draws the flow in the file that it is given.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import anystride


def main(picture: Path, count: int = 3000) -> list[float]:
    anystride.compat.install("pykeops")
    from geomloss import SamplesLoss

    torch.manual_seed(0)
    turn = torch.rand(count).sqrt()
    target = turn[:, None] * torch.stack([(11 * turn).cos(), (11 * turn).sin()], 1) + 0.03 * torch.randn(count, 2)
    x, divergence = 0.2 * torch.randn(count, 2) - 0.8, SamplesLoss("sinkhorn", blur=0.01, scaling=0.7, backend="online")
    colours, losses, figure = x[:, 0].clone(), [], Figure(figsize=(10, 2.7), layout="constrained")
    panels = dict(zip((0, 1, 3, 12), figure.subplots(1, 4, sharex=True, sharey=True), strict=True))
    for step in range(max(panels) + 1):
        loss = divergence(x.requires_grad_(), target)
        losses.append(loss.item())
        if step in panels:
            panels[step].scatter(*target.T, s=1, c="lightgrey")
            panels[step].scatter(*x.detach().T, s=1, c=colours)
            panels[step].set(title=f"Step {step}: {losses[-1]:.1e}", aspect="equal", xticks=[], yticks=[])
        x = x.detach() - 0.5 * count * torch.autograd.grad(loss, x)[0]
    figure.savefig(picture, dpi=80)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    main(parser.parse_args().picture)
