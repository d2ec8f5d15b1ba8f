import pytest
import torch

import anystride
from anystride.contraction import library
from anystride.contraction.gpu import launches
from anystride.gpu.machine import machine_for, types_for
from anystride.testing.verify import assert_close
from tests.contraction.cases import operands_for, randn, subject
from tests.testing.layouts import layouts

SIZES = {"a": 5, "b": 7, "c": 19, "d": 20, "e": 2, "i": 70, "j": 33, "k": 1, "l": 3000, "z": 0}


@pytest.fixture
def routes(monkeypatch, fresh_plans):
    """Of the launches that are planned during a test."""
    taken, stage, run = [], launches._launch, library.gemm
    monkeypatch.setattr(launches, "_launch", lambda *call: taken.append(call[2].route) or stage(*call))
    monkeypatch.setattr(library, "gemm", lambda *call: taken.append("library") or run(*call))
    yield taken


def test_the_founding_case():
    x = torch.ones(3, 3, dtype=torch.float64, requires_grad=True)
    with anystride.trace() as found:
        anystride.einsum("ij,ij->", x, x, backend="triton").backward()
    assert torch.equal(x.grad, torch.full_like(x, 2)) and [launch.backend for launch in found] == ["triton"] * 3


@pytest.mark.parametrize(
    ("equation", "route", "dtype"),
    [
        ("adb,cd->cba", "product", torch.float32),
        ("aj,ja->a", "sum", torch.complex64),
        ("abe->eba", "map", torch.float32),
    ],
)
def test_every_layout(equation, route, dtype, routes, verify_layouts):
    verify_layouts(subject(equation, "triton"), operands_for(equation, SIZES, dtype))
    assert routes[0] == route


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex128])
@pytest.mark.parametrize("equation", ["eidb,jed->bjei", "ij,j->i", "a,c->ca"])
def test_types(equation, dtype):
    subject(equation, "triton").verify(operands_for(equation, SIZES, dtype), measure=False)


@pytest.mark.parametrize("equation", ["ii->i", "aab,b->a", "ak,kb->ab", "az,zb->ab", "ab,cd->a", ",->", "ab,bc,cd->da"])
def test_diagonals_and_odd_sizes(equation):
    subject(equation, "triton").verify(operands_for(equation, SIZES), measure=False)


@pytest.mark.parametrize(("equation", "first"), [("l,l->", "sum"), ("ale,lc->eca", "product")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_long_sum_is_cut_into_chunks(equation, first, dtype, routes):
    x, y = operands_for(equation, SIZES | {"l": 9000 if first == "sum" else 400}, dtype).values()
    assert_close(anystride.einsum(equation, x, y, backend="triton"), torch.einsum(equation, x, y), 1e-5)
    assert routes == [first, "map"] or routes == [first, "sum"]


@pytest.mark.parametrize("equation", ["ij,jc->ci", "eij,ecj->eic"])
def test_pytorch_takes_a_plain_product(equation, routes):
    subject(equation, "triton").verify(operands_for(equation, SIZES), measure=False)
    assert routes == ["library"] * 3


@pytest.mark.parametrize(("alpha", "beta"), [(2, 0), (0.1, -1), (1j, 2 - 1j)])
def test_out_in_any_layout(alpha, beta):
    x, y, start = (randn(*shape, dtype=torch.complex128).detach() for shape in ((5, 20, 7), (19, 20), (19, 7, 5)))
    for name, out in layouts(start):
        if name in ("transposed", "stepped", "conjugate bit"):
            anystride.einsum("adb,cd->cba", x, y.real, out=out, alpha=alpha, beta=beta, backend="triton")
            assert_close(out, beta * start + alpha * torch.einsum("adb,cd->cba", x, y.real + 0j), 1e-12)


def test_indices_are_wide_before_the_chunks_of_a_sum_could_overflow_them(device):
    machine = machine_for(device)
    widths = [
        types_for(machine, torch.float32, [], [], [n]).index.primitive_bitwidth for n in (2**30, 2**31 - 2_000_000)
    ]
    assert widths == [32, 64]


def test_a_half_result_does_not_overflow_on_the_way():
    x, y = torch.full((2, 20, 20), 300.0).half(), torch.full((20, 20), 1e-4).half()
    found = anystride.einsum("eab,ebc,cd->dea", x, x, y, optimize=False, backend="triton")
    assert_close(found, torch.einsum("eab,ebc,cd->dea", x.double(), x.double(), y.double()), 2e-3)


@pytest.mark.parametrize(
    ("equation", "expected"), [("dace,becd->ba", "depth"), ("adb,cd->cba", "rows"), ("cd,aedb->cbea", "columns")]
)
def test_tensors_that_are_contiguous_along_different_axes_of_one_group(equation, expected, monkeypatch, fresh_plans):
    found, cross = [], launches.crossed
    monkeypatch.setattr(launches, "crossed", lambda *call: found.append(cross(*call)[0].group) or cross(*call))
    operands = operands_for(equation, {"a": 48, "b": 24, "c": 40, "d": 16, "e": 8}, torch.float16)
    subject(equation, "triton").verify(operands, measure=False)
    assert expected in found[:3]
