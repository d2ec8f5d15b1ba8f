"""A whole job on NumPy arrays: quimb's two-site DMRG finds the ground state of a Heisenberg chain.

Only the contractions differ between the contestants. The eigensolver and the SVDs are SciPy's and NumPy's in both.
"""

from functools import partial

import quimb.tensor as qtn
import torch

from benchmarks.rows import Cost, Family, Row

SITES, SWEEPS = 24, 4
_SPIN, _MPO_BOND, _PRODUCTS = 2, 5, 5  # the last: of the local Hamiltonian with a vector, in one step of a sweep


def _energy(backend: str, bond: int, dtype: str) -> torch.Tensor:
    """No singular value is cut off and no sweep is saved, so both contestants do the same work."""
    hamiltonian = qtn.MPO_ham_heis(SITES).astype(dtype)
    start = qtn.MPS_rand_state(SITES, 8, dtype=dtype, seed=0)
    with qtn.contract_backend(backend), qtn.tensor_linop_backend(backend):
        dmrg = qtn.DMRG2(hamiltonian, bond_dims=[bond // 4, bond // 2, bond], cutoffs=0.0, p0=start)
        dmrg.solve(tol=0, max_sweeps=SWEEPS)
    return torch.tensor(dmrg.energy.real, dtype=torch.float64)


def _row(bond: int, dtype: str) -> Row:
    """The cost is a rough one: that of the two large contractions in each product, in the sweeps at the full bond."""
    parts, contractions = 1 + (dtype == "complex128"), 2 * _PRODUCTS * (SWEEPS - 2) * (SITES - 1)
    elements = contractions * _MPO_BOND * (_SPIN * bond) ** 2
    return Row(
        f"quimb's DMRG, {SITES} sites, bond {bond}, {dtype}",
        dict,
        partial(_energy, "anystride", bond, dtype),
        {"NumPy": partial(_energy, "numpy", bond, dtype)},
        [Cost(2 * parts**2 * elements * bond, 8 * parts * elements)],
        speedup=1,
        taxed=False,
    )


FAMILY = Family(rows=[_row(16, "float64"), _row(64, "float64"), _row(32, "complex128")])
