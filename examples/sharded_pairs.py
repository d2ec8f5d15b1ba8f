"""A pair representation whose rows are spread over processes: `torchrun --nproc-per-node 2 examples/sharded_pairs.py`.

Triangle multiplication gathers one of its two factors. Triangle attention gathers only its bias, of a few heads.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import anystride

WIDTH, HEADS = 32, 4
SHAPES = {
    **dict.fromkeys(("p_in_weight", "g_in_weight"), (2 * WIDTH, WIDTH)),
    **dict.fromkeys(("p_out_weight", "g_out_weight"), (WIDTH, WIDTH)),
    **dict.fromkeys("qkv", (HEADS, WIDTH // HEADS, WIDTH)),
    "bias": (HEADS, WIDTH),
}


def block(z: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """The same code serves ordinary tensors and DTensors."""
    z = z + anystride.triangle_multiplicative_update(z, **{name: x for name, x in weights.items() if "weight" in name})
    q, k, v = (anystride.einsum("bijc,hdc->bihjd", z, weights[name]) for name in "qkv")
    return anystride.triangle_attention(q, k, v, anystride.einsum("bijc,hc->bhij", z, weights["bias"])[:, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    tokens, device = parser.parse_args().tokens, "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    torch.manual_seed(0)
    z = torch.randn(1, tokens, tokens, WIDTH, device=device)
    weights = {
        name: torch.randn(shape, device=device).div(WIDTH**0.5).requires_grad_() for name, shape in SHAPES.items()
    }
    rows = distribute_tensor(z, mesh, [Shard(1)])
    copies = {name: distribute_tensor(x.detach(), mesh, [Replicate()]).requires_grad_() for name, x in weights.items()}

    result = block(rows, copies)
    result.to_local().square().sum().backward()  # The weights' gradients are partial sums, until they are needed.
    block(z, weights).square().sum().backward()
    errors = [(copies[name].grad.full_tensor() - x.grad).norm() / x.grad.norm() for name, x in weights.items()]
    if dist.get_rank() == 0:
        print(f"Process 0 holds {result.to_local().shape[1]} of {tokens} rows.")
        print(f"The gradients differ from those of one process by {max(errors):.0e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
