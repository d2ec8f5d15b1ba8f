"""Kernel ridge regression on 5,000 points, by conjugate gradients. The 5,000² kernel matrix never exists."""

import torch

from anystride import Vi, Vj


def main(count: int = 5000) -> float:
    torch.manual_seed(0)
    x, new = torch.rand(count, 2), torch.rand(1000, 2)

    def truth(points: torch.Tensor) -> torch.Tensor:
        return (6 * points[:, :1]).sin() * (4 * points[:, 1:]).cos()

    def kernel(rows: torch.Tensor):
        return (-Vi(rows).sqdist(Vj(x)) / (2 * 0.2**2)).exp()

    noisy = truth(x) + 0.1 * torch.randn(count, 1)
    coefficients = kernel(x).solve(Vi(noisy), alpha=0.1, eps=1e-4)
    error = (kernel(new) @ coefficients - truth(new)).square().mean().sqrt().item()
    print(f"The noise is 0.1, and the error on new points {error:.3f}")
    return error


if __name__ == "__main__":
    main()
