"""A mixture-of-experts layer, trained for a few steps. Tokens are sorted by expert, and some experts get none."""

import torch
from torch import Tensor, nn

from anystride.ragged import segment_matmul


class Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.up = nn.Parameter(torch.randn(count, hidden, width) * width**-0.5)  # stored as `nn.Linear` would
        self.down = nn.Parameter(torch.randn(count, width, hidden) * hidden**-0.5)
        self.bias = nn.Parameter(torch.zeros(count, hidden))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and how many tokens each expert took."""
        weight, expert = self.router(tokens).softmax(-1).max(-1)
        order, counts = expert.argsort(stable=True), expert.bincount(minlength=len(self.up))
        offsets = nn.functional.pad(counts.cumsum(0), (1, 0))
        hidden = segment_matmul(tokens[order], offsets, self.up.mT, self.bias).relu()
        return segment_matmul(hidden, offsets, self.down.mT)[order.argsort()] * weight[:, None], counts


def main(steps: int = 60) -> list[tuple[float, int]]:
    torch.manual_seed(0)
    centres, maps = 3 * torch.randn(5, 16), torch.randn(5, 16, 16) / 8  # five kinds of token, for sixteen experts
    layer, history = Experts(16, 16, 64), []
    optimiser = torch.optim.Adam(layer.parameters(), 0.01)
    for step in range(steps):
        kinds = torch.randint(5, (512,))
        tokens = centres[kinds] + torch.randn(512, 16)
        output, counts = layer(tokens)
        loss = nn.functional.mse_loss(output, torch.einsum("tk,tkn->tn", tokens, maps[kinds]))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append((loss.item(), int((counts == 0).sum())))
        if step % 10 == 0 or step == steps - 1:
            print("step {:2}: loss {:.3f}, {} experts empty".format(step, *history[-1]))
    return history


if __name__ == "__main__":
    main()
