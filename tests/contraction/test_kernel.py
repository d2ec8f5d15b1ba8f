"""Every route, on every layout, type and vector width, with nothing allocated but results."""

import contextlib
import random
import string
from unittest import mock

import pytest
import torch

import anystride
from anystride.contraction.cpu import binding, costs, launches, plan
from anystride.core import allocation
from anystride.core.operands import FLOATING
from anystride.jit import scratch
from anystride.runtime.program import forget
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.contraction.cases import formula, operands_for, randn, subject
from tests.testing.layouts import layouts

DTYPES = [*FLOATING, torch.complex64, torch.complex128]
SIZES = {"a": 37, "b": 5, "c": 24, "d": 19, "e": 9, "i": 67, "j": 33, "k": 130, "x": 2, "y": 3, "u": 1}
ROUTES = {
    "adb,cd->cba": "tile product",
    "dac,bcd->ba": "tile product",
    "bij,bjd->bid": "matrix product",
    "ijb,jdb->idb": "tile product",
    "aec,dec->adc": "tile product",
    "xyk,ydx->dk": "tile product",
    "kxy,kyu->kxu": "streaming",
    "kxy,kyb->kxb": "matrix product",
    "ij,j->i": "matrix product",
    "ij,ij->i": "streaming",
    "ij,i->j": "matrix product",
    "ij,ij->j": "streaming",
    "aud,aud->": "streaming",
    "i,j->ji": "streaming",
    "abd,d->bda": "streaming",
    "ebe->b": "streaming",
    "abd->b": "streaming",
    ",->": "streaming",
    "abd->dab": "permutation",
    "ebe->be": "permutation",
}


@contextlib.contextmanager
def small_tiles(size):
    """Make a small problem take many tiles, steps and splits."""
    with mock.patch.multiple(plan, _THREAD_CYCLES=1, _SPLIT_CYCLES=1, _MOST_BYTES=size):
        forget()
        try:
            yield
        finally:
            forget()


@pytest.fixture(autouse=True)
def _nothing_is_brief(request, monkeypatch, fresh_plans):
    """Or these small problems would all go to the kernel of matrix products."""
    if "brief" not in request.node.name:
        monkeypatch.setattr(launches, "_BRIEF_WORK", 0)


def route(equation, *operands):
    return str(anystride.contract_path(equation, *operands)).splitlines()[1].rsplit("  ", 1)[1]


@pytest.mark.parametrize("equation", ROUTES)
def test_every_layout(equation):
    operands = operands_for(equation, SIZES)
    assert route(equation, *operands.values()) == ROUTES[equation]
    subject(equation).verify_layouts(operands)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("equation", ["adb,cd->cba", "abd,d->bda", "abd->dab"])
def test_every_layout_in_every_type(equation, dtype):
    subject(equation).verify_layouts(operands_for(equation, SIZES, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("equation", ["adb,cd->cba", "dac,bcd->ba", "xyk,ydx->dk"])
def test_a_brief_contraction_is_a_loop_of_matrix_products(equation, dtype):
    operands = operands_for(equation, SIZES, dtype)
    assert route(equation, *operands.values()) == "matrix product"
    subject(equation).verify_layouts(operands)


@pytest.mark.parametrize("side", [2, 5])
def test_many_short_vectors_against_a_small_matrix(side):
    operands = operands_for("ik,kj->ij", {"i": 20_001, "k": side, "j": side})
    assert route("ik,kj->ij", *operands.values()) in ("streaming", "tile product")
    subject("ik,kj->ij").verify_layouts(operands)


def test_a_left_factor_whose_batch_lies_innermost_is_packed():
    tilings = []

    def plan_tiling(*arguments):
        tilings.append(plan.plan_tiling(*arguments))
        return tilings[-1]

    a, b = torch.randn(2, 40, 40, 50).movedim(3, 1)
    with mock.patch.object(binding, "plan_tiling", plan_tiling):
        result = anystride.einsum("bik,bkj->bij", a, b)
    torch.testing.assert_close(result, (a.double() @ b.double()).float(), rtol=1e-4, atol=1e-4)
    assert [(x.roles.route.value, x.in_place(0, 8)) for x in tilings] == [("tile product", False)]


def test_every_layout_on_the_reference():
    subject("ebe,bd->de", "reference").verify_layouts(operands_for("ebe,bd", SIZES, torch.complex128))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("budget", [3000, 40_000])
def test_every_target_in_many_tiles(target, dtype, budget):
    torch.set_num_threads(3)
    with small_tiles(budget):
        for equation in ROUTES:
            subject(equation).verify(operands_for(equation, SIZES, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("equation", ["adb,cd->cba", "dac,bcd->ba", "ij,kj->ik", "ij,i->j", "i,j->ij", "abd->dab"])
def test_every_layout_of_out(equation, dtype):
    operands = [x.detach() for x in operands_for(equation, SIZES, dtype).values()]
    exact = formula(equation, *operands)
    alpha, beta = (0.5 - 2j, 1j + 3) if dtype.is_complex else (-0.5, 3.0)
    torch.set_num_threads(4)
    for tiles in (contextlib.nullcontext(), small_tiles(6000)):
        with tiles:
            for name, out in layouts(randn(*exact.shape, dtype=dtype).detach()):
                if not name.startswith(("expanded", "overlapping")):
                    expected = alpha * exact + beta * out.to(exact.dtype)
                    assert anystride.einsum(equation, *operands, out=out, alpha=alpha, beta=beta) is out
                    assert_close(out, expected, 8 * torch.finfo(dtype).eps, name)
                    anystride.einsum(equation, *operands, out=out.fill_(torch.nan), alpha=alpha)
                    assert_close(out, alpha * exact, 8 * torch.finfo(dtype).eps, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.complex128])
def test_many_short_axes_in_any_order(dtype):
    """They are gathered into runs, strands and squares of every width, which the boxes' edges then cut short."""
    rng = random.Random(str(dtype))
    for case in range(12):
        holders = rng.choices(rng.choice([["02"], ["02", "0"], ["02", "12", "01"], ["02", "012", "12", "01"]]), k=8)
        sizes = dict(zip(string.ascii_lowercase, rng.choices([2, 2, 2, 3, 3, 4, 5, 9], k=8), strict=False))
        terms = [[label for label, held in zip(sizes, holders, strict=True) if n in held] for n in "012"]
        first, second, result = ("".join(sorted(x, key=lambda c: ord(c) + rng.gauss(0, case / 3))) for x in terms)
        equation = f"{first},{second}->{result}" if second else f"{first}->{result}"
        operands = [x.detach() for x in operands_for(equation, sizes, dtype).values()]
        with small_tiles(rng.choice([2000, 10**6])), anystride.trace() as records:
            found = anystride.einsum(equation, *operands)
        assert [record.backend for record in records] == ["cpu"]
        assert_close(found, formula(equation, *operands), max(8 * torch.finfo(dtype).eps, 1e-13), equation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("start", [0, 1])
def test_results_that_are_stored_past_the_caches(dtype, start, monkeypatch):
    monkeypatch.setattr(costs, "STREAMED_BYTES", 0)
    x, memory = torch.randn(64, 5, 37).to(dtype), torch.zeros(37 * 5 * 64 + 2, dtype=dtype)
    out = anystride.einsum("abc->cba", x, out=memory[start : start - 2].view(37, 5, 64))
    assert torch.equal(out, x.permute(2, 1, 0)) and not memory[:start].any() and not memory[start - 2 :].any()


def test_a_large_complex_product_goes_to_pytorch_only_if_that_copies_nothing():
    dtype = torch.complex128
    operands = operands_for("ij,kj", {"i": 256, "j": 270, "k": 300}, dtype)
    assert route("ij,kj->ki", *operands.values()) == "torch.mm"
    subject("ij,kj->ki").verify(operands)
    for name, x in layouts(operands["x0"]):
        if name in ("stepped", "overlapping", "expanded rows", "negative bit"):
            assert route("ij,kj->ki", x, operands["x1"]) != "torch.mm"
    a, b = (x.detach() for x in operands.values())
    out = torch.full((300, 256), torch.nan, dtype=dtype)
    anystride.einsum("ij,kj->ki", a, b, out=out, alpha=2)
    assert_close(anystride.einsum("ij,kj->ki", a, b, out=out, beta=-1), -formula("ij,kj->ki", a, b), 1e-5)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,kj->ik", "ji,jk->ki", "ji,kj->ik", "ij,kj->ki"])
def test_conjugate_bits_are_never_resolved_by_a_copy(equation):
    operands = operands_for(equation, dict.fromkeys("ijk", 256), torch.complex64)
    for name, x in operands.items():
        subject(equation).verify(operands | {name: x.detach().conj().requires_grad_()})


def test_a_large_contraction_takes_only_bounded_scratch():
    torch.set_num_threads(2)
    for equation, shapes in (
        ("adb,cd->cba", [(300, 190, 180), (24, 190)]),
        ("dac,bcd->ba", [(190, 230, 200), (210, 200, 190)]),
    ):
        operands = [torch.randn(shape) for shape in shapes]
        allocation.tiles.size = allocation.partials.size = -1  # so that they are allocated afresh, and counted
        with allocations() as measured:
            result = anystride.einsum(equation, *operands)
        assert measured.total - result.nbytes < 2 * scratch.LIMIT_PER_THREAD < operands[0].nbytes
        assert_close(result, formula(equation, *operands), 1e-5)
        for _ in range(2):  # The first may grow the scratch.
            with allocations() as measured:
                anystride.einsum(equation, *operands, out=result, alpha=2, beta=0.5)
        assert measured.total == 0


def test_a_long_sum_fills_the_threads_and_repeats():
    torch.set_num_threads(4)
    x = torch.rand(5_000_001)
    axes = [plan.Axis(len(x), (4, 4, 0))]
    assert plan.plan_tiling(axes, [plan.Stored(4)] * 3, plan.Machine(8, 4, 4)).num_splits == 4
    sums = {anystride.einsum("i,i", x, x).item() for _ in range(10)}
    assert len(sums) == 1 and sums.pop() == pytest.approx(x.double().square().sum().item(), rel=1e-6)


@pytest.mark.parametrize("equation", ["dac,bcd->ba", "ij,i->j", "ij,j->i", "ij,i->i"])
def test_infinities_meet_no_padding(equation):
    first, second = (x.detach().abs() + 1 for x in operands_for(equation, SIZES).values())
    first.view(-1)[[0, -1]] = second.view(-1)[[0, -1]] = torch.inf
    for tiles in (contextlib.nullcontext(), small_tiles(3000)):
        with tiles:
            assert_close(anystride.einsum(equation, first, second), formula(equation, first, second), 1e-5)


@pytest.mark.parametrize("beta", [0, 0.5 - 2j])
def test_a_conjugate_that_blas_cannot_take_is_moved_to_the_result(beta, capsys):
    a, b, out = torch.randn(3, 256, 256, dtype=torch.complex128)
    anystride.contract_path("ij,kj->ik", a.conj(), b)
    assert "torch.mm" in capsys.readouterr().out
    expected = beta * out + (1 + 3j) * a.conj() @ b.T
    assert_close(anystride.einsum("ij,kj->ik", a.conj(), b, out=out, alpha=1 + 3j, beta=beta), expected, 1e-12)
