"""The ground-state energy of a Heisenberg spin chain, by gradient descent on a matrix product state.

The state is a row of tensors, and the Hamiltonian a row of operators. The energy is a ladder of the two, which is
contracted rung by rung and differentiated by autograd. Exact diagonalisation gives the answer to compare with.
"""

import functools

import torch

import anystride

SITES, BOND, STEPS = 8, 16, 500

ONE = torch.eye(2, dtype=torch.complex128)
SPIN = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], dtype=torch.complex128) / 2


def hamiltonian_link() -> torch.Tensor:
    """One site of Σ Sᵢ · Sᵢ₊₁. Its bond says: no term begun yet (0), one of three half done, or one done (4)."""
    link = torch.zeros(5, 5, 2, 2, dtype=torch.complex128)
    link[0, 0] = link[4, 4] = ONE
    link[0, 1:4] = link[1:4, 4] = SPIN
    return link


def energy(state: list[torch.Tensor], link: torch.Tensor) -> torch.Tensor:
    """⟨ψ|H|ψ⟩ / ⟨ψ|ψ⟩. The ladder's bond 0 carries the norm along."""
    ladder = torch.eye(5, dtype=link.dtype)[0].view(1, 5, 1)
    for site in state:
        ladder = anystride.einsum("awb,asc,wxst,btd->cxd", ladder, site.conj(), link, site)
    return (ladder[0, 4, 0] / ladder[0, 0, 0]).real


def exact_energy() -> float:
    def bond(site: int, spin: torch.Tensor) -> torch.Tensor:
        return functools.reduce(torch.kron, [spin if n in (site, site + 1) else ONE for n in range(SITES)])

    return torch.linalg.eigvalsh(sum(bond(site, spin) for site in range(SITES - 1) for spin in SPIN))[0].item()


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    bonds = [min(BOND, 2**n, 2 ** (SITES - n)) for n in range(SITES + 1)]
    state = [torch.randn(bonds[n], 2, bonds[n + 1], dtype=torch.complex128, requires_grad=True) for n in range(SITES)]
    link, optimiser = hamiltonian_link(), torch.optim.Adam(state, lr=0.2)
    for step in range(STEPS + 1):
        optimiser.zero_grad()
        found = energy(state, link)
        found.backward()
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step:3}   {found.item():.8f}")
    exact = exact_energy()
    print(f"exact      {exact:.8f}")
    return found.item(), exact


if __name__ == "__main__":
    main()
