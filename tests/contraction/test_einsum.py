"""The contract's rules, and the inputs that break other implementations."""

import functools
import itertools

import numpy
import pytest
import torch

import anystride
from anystride import einsum
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.contraction.cases import formula, randn, subject

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
ones = torch.ones


def check(equation, *operands, backend, gradient=None):
    named = {f"x{n}": x for n, x in enumerate(operands)}
    subject(equation, backend).verify(named, gradient, measure=False)


@both
def test_the_founding_case(backend):
    x = ones(3, 3, dtype=torch.float64, requires_grad=True)
    with anystride.trace() as launches:
        einsum("ij,ij->", x, x, backend=backend).backward()
    assert torch.equal(x.grad, 2 * ones(3, 3)) and [launch.backend for launch in launches] == [backend] * 3


def test_nothing_is_read_on_the_host():
    """A meta tensor has no value to read."""
    x, alpha, beta = (ones(shape, device="meta", requires_grad=True) for shape in ((3, 3), (), ()))
    einsum("ij,ij->", x, x, alpha=alpha, beta=beta, out=ones((), device="meta")).backward()
    assert [tensor.grad.shape for tensor in (x, alpha, beta)] == [(3, 3), (), ()]


@both
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(3, 1), (4, 2)]),
        ("ij,ij->i", [(1, 4), (3, 1)]),
        ("ij,jk,jl->l", [(3, 1), (1, 2), (5, 4)]),
        ("ii->i", [(4, 4)]),
        ("ii", [(4, 4)]),
        ("iij,jii->j", [(3, 3, 4), (4, 3, 3)]),
        ("bA,Ac", [(2, 3), (3, 4)]),
        ("Ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j,j...->...i", [(2, 5, 4, 3), (3, 4)]),
        ("...i->i", [(2, 3, 4)]),
        ("i...->...", [(3,)]),
        ("ab,cd->ad", [(30, 40), (50, 60)]),
        ("ab,cd->", [(30, 40), (50, 60)]),
        (",i,->i", [(), (3,), ()]),
        ("", [()]),
        ("ab,bc,cd,de,ea->", [(1, 1)] * 5),
        ("ab,bc,cd,de,ea->", [(2, 3), (3, 0), (0, 2), (2, 4), (4, 2)]),
        ("ij,jk", [(3, 0), (0, 2)]),
        ("ij,jk", [(0, 3), (3, 2)]),
        ("ij,jk", [(3, 1), (0, 2)]),
        ("ia,ib,ic,i->abc", [(5, 2), (5, 3), (5, 4), (5,)]),
    ],
)
def test_as_pytorch(equation, shapes, backend):
    check(equation, *(randn(*shape) for shape in shapes), backend=backend)


@both
def test_conjugated_and_permuted_as_operand_and_as_gradient(backend):
    a, gradient = (randn(3, 4, 5, dtype=torch.complex128).conj().permute(2, 0, 1) for _ in range(2))
    check("abc,cd->abd", a, randn(4, 4, dtype=torch.complex128), backend=backend, gradient=gradient.detach())


@both
def test_an_expanded_operand_gets_a_gradient_of_full_size(backend):
    check("ij,jk", randn(1, 3).expand(4, 3), randn(3, 2), backend=backend)


def test_sliding_windows_are_not_copied():
    windows, weights = torch.randn(100_000).unfold(0, 64, 1), torch.randn(64)
    assert_close(einsum("ij,j", windows, weights), formula("ij,j", windows, weights), 1e-5)
    with allocations() as measured:
        result = einsum("ij,j", windows, weights)
    assert measured.total == result.nbytes


@both
def test_backward_twice_through_a_chain(backend):
    operands = [randn(3, 4), randn(4, 5), randn(5, 2)]
    loss = einsum("ab,bc,cd->", *operands, backend=backend)
    torch.testing.assert_close(*(torch.autograd.grad(loss, operands, retain_graph=True) for _ in range(2)))


@both
def test_60_labels_of_any_kind_most_of_size_1(backend):
    labels = [("axis", n) if n % 2 else n * 1000 for n in range(60)]
    a, b = (randn(*[3 if n in wide else 1 for n in range(30)]) for wide in ((0, 29), (0, 7)))
    result = einsum(a, labels[:30], b, labels[29:59], [labels[36], labels[0], labels[3]], backend=backend)
    assert_close(result, (a.squeeze() @ b.squeeze()).T[..., None], 1e-6)
    assert [x.shape for x in torch.autograd.grad(result.sum(), (a, b))] == [a.shape, b.shape]


def test_spellings():
    a, b = randn(2, 3), randn(3, 4)
    for arguments in (
        (" i j ,\r\n j\tk - > i k\n", a, b),
        ("αβ,β字->α字", a, b),
        ("×÷,÷字", a, b),
        ("ij,jk", [a, b]),
        (a, [0, 1], b, [1, 2]),
        (a, [..., 99], b, (99, 7), [..., 7]),
        (a, ["left", None], b, [None, 2.5]),
        (a, numpy.array([5, 1]), b, numpy.array([1, 9])),
    ):
        assert_close(einsum(*arguments), a @ b, 1e-6)
    assert torch.equal(einsum(a, [1, 0]), a.T)


def test_a_result_is_new_and_contiguous():
    a = randn(3, 4)
    for equation in ("ij", "ji"):
        assert einsum(equation, a).is_contiguous() and einsum(equation, a).data_ptr() != a.data_ptr()


TYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16]
TYPES += [torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", TYPES)
def test_promotion(first):
    for second, shape in itertools.product(TYPES, [(11,), ()]):
        a, b = (torch.randint(-4 * x.is_signed, 5, size).to(x) for x, size in ((first, (11,)), (second, shape)))
        if not (shape == () and first in (torch.float16, torch.bfloat16) and second.is_complex):
            with anystride.trace() as launches:
                found = einsum("i,...->i...", a, b)
            expected = a[(..., *[None] * b.ndim)] * b
            assert found.dtype == expected.dtype and torch.equal(found, expected), (second, shape)
            assert launches[0].backend == ("cpu" if found.is_floating_point() or found.is_complex() else "reference")


def test_integers_are_exact():
    a = torch.tensor([[2**31 + 1, 3], [5, -7]])
    assert torch.equal(einsum("ij,jk", a, a, alpha=-1), -a @ a)
    assert einsum("ij->i", torch.tensor([[True, True], [False, False]])).tolist() == [True, False]


@both
def test_real_against_complex(backend):
    check("ij,jk,k->i", randn(9, 20), randn(20, 17, dtype=torch.complex64), randn(17), backend=backend)


@pytest.mark.parametrize(("equation", "count"), [("ij,jk", 2), ("ij,ij->ij", 2), ("ij->i", 1), ("ij,jk,kl", 3)])
def test_autocast_is_as_for_pytorch(equation, count):
    operands = [randn(9, 9) for _ in range(count)]
    with torch.autocast("cpu", torch.bfloat16), anystride.trace() as launches:
        found = einsum(equation, *operands)
        assert found.dtype == torch.einsum(equation, *operands).dtype
        assert einsum(equation, *operands, out=torch.empty(found.shape)).dtype == torch.float32
    assert_close(found, formula(equation, *operands), torch.finfo(found.dtype).eps * 4)
    assert all(layout.dtype == torch.float32 for launch in launches for layout in launch.layouts.values())


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_alpha_beta_and_out_get_gradients(backend, dtype):
    def function(a, b, old, alpha, beta):
        return einsum("ij,jk->ki", a, b, out=old.clone(), alpha=alpha, beta=beta, backend=backend)

    a, b, old, alpha, beta = tensors = [randn(*shape, dtype=dtype) for shape in ((2, 3), (3, 2), (2, 2), (), ())]
    torch.testing.assert_close(function(*tensors), alpha * (a @ b).T + beta * old)
    assert torch.autograd.gradcheck(function, tensors) and torch.autograd.gradgradcheck(function, tensors)
    assert torch.autograd.gradcheck(function, (a, b, old, alpha, torch.zeros_like(beta, requires_grad=True)))
    assert torch.autograd.gradcheck(
        functools.partial(function, alpha=2j if dtype.is_complex else 2, beta=-3), (a, b, old)
    )


@both
@pytest.mark.parametrize("beta", [0, torch.tensor(0.0), torch.tensor(0.0, requires_grad=True)])
def test_with_beta_0_out_is_not_read(backend, beta):
    out = torch.full((2,), torch.nan)
    assert einsum("ij->i", ones(2, 3), out=out, beta=beta, backend=backend).tolist() == [3, 3]


@both
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_half_types_are_scaled_before_they_are_rounded(backend, needs_gradient):
    x = ones(70_000, dtype=torch.float16, requires_grad=needs_gradient)
    alpha = torch.tensor(1 / 70_000, requires_grad=needs_gradient)
    mean = einsum("i->", x, alpha=alpha, backend=backend)
    assert mean == 1 and mean.dtype == torch.float16
    assert not needs_gradient or torch.autograd.grad(mean, alpha)[0] == 70_000
    for beta in (2, torch.tensor(2.0)):
        assert einsum("i->i", x[:1] * -60_000, out=x.detach()[:1] * 60_000, beta=beta, backend=backend) == 60_000


@pytest.mark.parametrize("side", [255, 256])
def test_unusual_alphas_mean_the_same_on_every_route(side):
    x = ones(side, side)
    assert einsum("ij,jk", x * torch.nan, x, alpha=0).isnan().all() and einsum("ij,jk", x, x, alpha=1e40).isinf().all()
    assert (einsum("ij,jk", x, x, alpha=2**70) == side * 2.0**70).all()


@both
def test_a_real_alpha_keeps_an_infinite_part_to_itself(backend):
    assert einsum("i->i", torch.tensor([complex(torch.inf, 1)]), alpha=2, backend=backend) == complex(torch.inf, 2)


def test_a_beta_of_0_does_not_promote():
    assert einsum("i->", torch.arange(4), beta=0.0).dtype == torch.int64


def test_an_inference_tensor_is_not_written_outside_its_mode():
    with torch.inference_mode():
        out = einsum("ij->i", ones(2, 3), out=torch.zeros(2))
    with pytest.raises(RuntimeError, match="out is an inference tensor"):
        einsum("ij->i", ones(2, 5), out=out)
    assert out.tolist() == [3, 3]


def test_an_empty_sum_still_scales_out():
    assert einsum("ij->i", ones(2, 0), out=ones(2), beta=3).tolist() == [3, 3]


def test_writing_to_out_is_seen_by_autograd():
    out = ones(2)
    loss = (randn(2) * out).sum()
    einsum("ij->i", ones(2, 3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_interleave_with_an_operand():
    buffer = ones(3, 6)
    einsum("ij->ji", buffer[:, :3], out=buffer[:, 3:], alpha=2)
    assert buffer.tolist() == [[1, 1, 1, 2, 2, 2]] * 3


A, B, SQUARE, VAST = ones(2, 3), ones(3, 4), ones(3, 3), ones(1).expand(10**7)
BAD = [
    (
        ("ij,jk", A, ones(5, 4)),
        {},
        ValueError,
        r"label 'j' has size 3 in operand 0, .* size 5 in operand 1, of shape \(5, 4\)",
    ),
    (("...j,...j", A, SQUARE), {}, ValueError, "has size 2 in operand 0, .* size 3 in operand 1"),
    (("ii", ones(1, 3)), {}, ValueError, "label 'i' is repeated in operand 0"),
    (("i1,jk", A, B), {}, ValueError, "has '1' in 'i1', but a letter"),
    (("i..,jk", A, B), {}, ValueError, r"has '\.'"),
    (("ij->i->j", A), {}, ValueError, "has '-'"),
    (("ij->i,j", A), {}, ValueError, "has ','"),
    (("...i...", A), {}, ValueError, "at most one"),
    (("ij,jk", A), {}, ValueError, "labels for 2 operands, but 1 are given"),
    (("ij",), {}, ValueError, "no operand"),
    (("ijk", A), {}, ValueError, r"operand 0 has shape \(2, 3\), which does not fit its labels 'ijk'"),
    (("i", A), {}, ValueError, "does not fit"),
    (("ij->ii", A), {}, ValueError, "label 'i' is in the result 'ii' more than once"),
    (("ij->k", A), {}, ValueError, "label 'k' is in the result 'k' but in no operand"),
    ((A, B), {}, TypeError, "equation is of type Tensor"),
    ((A, [0, 1], B), {}, TypeError, "labels after each operand"),
    ((A, 5), {}, TypeError, "operand 0 has the labels 5"),
    ((A, [0, {}]), {}, TypeError, "hashable"),
    (("ij,j", A, [1, 2, 3]), {}, TypeError, "operand 1 is of type list"),
    (("ij,jk", A, B.to("meta")), {}, ValueError, "operand 1 is on meta"),
    (("ij", A.to_sparse()), {}, TypeError, "operand 0 has layout"),
    (("ij", A.to(torch.float8_e5m2)), {}, TypeError, "operand 0 has dtype torch.float8"),
    (("ij", A.long()), {"backend": "cpu"}, RuntimeError, "all operands are integers"),
    (("ij", A), {"backend": "blas"}, ValueError, "backend is 'blas'"),
    (("ij", A), {"alpha": "2"}, TypeError, "alpha is '2'"),
    (("ij", A), {"alpha": ones(1)}, ValueError, r"alpha has shape \(1,\)"),
    (("ij", A), {"beta": 1}, ValueError, "beta is 1, but with no out"),
    (("ij", A), {"out": ones(3, 2)}, ValueError, r"out has shape \(3, 2\)"),
    (("ij", A), {"out": A.double()}, TypeError, "out has dtype torch.float64"),
    (("ij", A), {"out": A + 1, "alpha": 1j}, TypeError, "out has dtype torch.float32"),
    (("ij", A), {"out": ones(3).expand(2, 3)}, ValueError, "overlaps itself"),
    (("ij,jk", SQUARE + 1, SQUARE), {"out": SQUARE.T}, ValueError, "out overlaps operand 1"),
    (("ij,jk", A, B), {"optimize": "best"}, ValueError, "optimize is 'best'"),
    (("ij,jk", A, B), {"optimize": 2.5}, TypeError, "optimize is 2.5"),
    (("ij,jk", A, B), {"optimize": [(0, 2)]}, ValueError, r"optimize has the step \(0, 2\)"),
    (("ij,jk", A, B), {"optimize": []}, ValueError, "leaves 2 tensors"),
    (("i,j", VAST, VAST), {}, torch.OutOfMemoryError, "the result has shape .* 400,000,000,000,000 bytes"),
    (("i,j,i,j->", *[VAST] * 4), {"optimize": False}, torch.OutOfMemoryError, "the intermediate of step 1"),
]


@pytest.mark.parametrize(("arguments", "options", "kind", "message"), BAD, ids=[row[3][:30] for row in BAD])
def test_bad_input(arguments, options, kind, message):
    with anystride.trace() as launches, pytest.raises(kind, match=message):
        einsum(*arguments, **options)
    assert not launches and (SQUARE == 1).all()
