"""Train a model whose only knowledge of position is a learned change of its attention scores.

Each token's label is the token that came LAG places before it. The model has to find that distance by itself.
"""

import torch
from torch import Tensor, nn

import anystride

TOKENS, WIDTH, HEADS, WINDOW, LAG = 16, 32, 2, 24, 7


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.by_distance, self.classify = nn.Parameter(torch.zeros(HEADS, WINDOW)), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.project(self.embed(tokens)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = anystride.flex_attention(
            q,
            k,
            v,
            score_mod=lambda score, b, h, i, j: score + self.by_distance[h, i - j],
            mask_mod=lambda b, h, i, j: (j <= i) & (i - j < WINDOW),
            scale=0.02,
        )
        return self.classify(mixed.transpose(1, 2).flatten(2))


def main(steps: int = 80) -> tuple[float, list[int]]:
    """Returns the last loss, and the distance that each head has come to prefer."""
    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(1, steps + 1):
        tokens = torch.randint(TOKENS, (8, 128))
        loss = nn.functional.cross_entropy(model(tokens)[:, LAG:].mT, tokens[:, :-LAG])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}, preferred distances {model.by_distance.argmax(-1).tolist()}")
    return loss.item(), model.by_distance.argmax(-1).tolist()


if __name__ == "__main__":
    main()
