"""Train one layer of the gated delta rule to recall pairs, on sequences of many lengths packed into one row.

Each sequence lists some keys with a value after each, and then asks for the keys again. The convolution binds a value
to the key before it, and the recurrence stores the pair.
"""

import torch
from torch import Tensor, nn

from anystride import scan

KEYS, WIDTH, HEADS = 16, 64, 2


class Recall(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Embedding(2 * KEYS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH + 2 * HEADS)
        self.window, self.read = nn.Parameter(torch.randn(3 * WIDTH, 2) / 2), nn.Linear(WIDTH, KEYS)

    def forward(self, tokens: Tensor, seq_idx: Tensor) -> Tensor:
        # Every operand is a slice or a transpose of one projection, and none is copied.
        mixed, forget, write = self.project(self.embed(tokens)).split([3 * WIDTH, HEADS, HEADS], -1)
        mixed = scan.causal_conv1d_fn(mixed.mT, self.window, seq_idx=seq_idx, activation="silu").mT
        q, k, v = mixed.unflatten(-1, (3, HEADS, -1)).unbind(2)
        gates = nn.functional.logsigmoid(forget + 4), write.sigmoid()
        recalled, _ = scan.chunk_gated_delta_rule(q, k, v, *gates, 1.0, use_qk_l2norm_in_kernel=True, seq_idx=seq_idx)
        logits: Tensor = self.read(recalled.flatten(2))
        return logits


def packed_batch(sequences: int = 24) -> list[Tensor]:
    """The tokens, their sequences' numbers, and the answers, which are -100 where nothing is asked."""
    rows = []
    for number, pairs in enumerate(torch.randint(2, 9, (sequences,)).tolist()):
        keys, values, order = torch.randperm(KEYS)[:pairs], torch.randint(KEYS, (pairs,)), torch.randperm(pairs)
        tokens = torch.cat([torch.stack([keys, KEYS + values], 1).flatten(), keys[order]])
        answers = torch.cat([torch.full((2 * pairs,), -100), values[order]])
        rows.append(torch.stack([tokens, torch.full_like(tokens, number), answers]))
    return list(torch.cat(rows, 1)[:, None])


def main() -> float:
    torch.manual_seed(0)
    model = Recall()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(301):
        tokens, seq_idx, answers = packed_batch()
        logits = model(tokens, seq_idx)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits[0], answers[0]).backward()
        optimizer.step()
        if step % 100 == 0:
            right = (logits.argmax(-1) == answers)[answers >= 0].float().mean()
            print(f"step {step:3}: {right:.0%} recalled")
    return float(right)


if __name__ == "__main__":
    main()
