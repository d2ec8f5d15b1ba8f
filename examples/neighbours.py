"""Classifying 10,000 points by their nearest neighbours among 50,000, in linear memory."""

import torch

from anystride import Vi, Vj


def main(known: int = 50_000, asked: int = 10_000) -> float:
    torch.manual_seed(0)
    x, y = torch.rand(asked, 3), torch.rand(known, 3)

    def label(points: torch.Tensor) -> torch.Tensor:
        return (points * 3).long().sum(1) % 3

    nearest = Vi(x).sqdist(Vj(y)).argKmin(5, dim=1)
    accuracy = (label(y)[nearest].mode(1).values == label(x)).float().mean().item()
    print(f"The five nearest neighbours label {accuracy:.1%} of the points correctly")
    return accuracy


if __name__ == "__main__":
    main()
