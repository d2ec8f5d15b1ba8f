"""NumPy operands: NumPy's values and dtypes, on every layout that an array can have, with no copy."""

import os
import sys
import tracemalloc

import numpy
import opt_einsum
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import anystride
from anystride import einsum, ncon, tensordot, transpose
from anystride.testing.memory import allocations

pytestmark = pytest.mark.filterwarnings("error")


def random(*shape, dtype="float64"):
    generator, dtype = numpy.random.default_rng(int(torch.randint(1 << 30, ()))), numpy.dtype(dtype)
    if dtype.kind in "biu":
        return numpy.asarray(generator.integers(0, 2 if dtype.kind == "b" else 100, shape)).astype(dtype)
    real, imaginary = generator.standard_normal((2, *shape))
    return numpy.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def laid_out(x, steps, order=None):
    """The same values, at these multiples of dense strides, with NaN in the gaps."""
    order = range(x.ndim) if order is None else order
    memory = numpy.full([x.shape[n] * abs(steps[n]) for n in order], numpy.nan, x.dtype)
    view = memory.transpose(numpy.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = x
    return view


def read_only(x):
    x = x.view()
    x.flags.writeable = False
    return x


def unaligned(x):
    view = numpy.zeros(x.nbytes + 1, numpy.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def field(x):
    """Its strides are no multiple of its item size."""
    records = numpy.zeros(x.shape, [("value", x.dtype), ("tag", f"V{x.itemsize // 2}")])
    records["value"] = x
    return records["value"]


class Subclass(numpy.ndarray):
    pass


IN_PLACE = {
    "contiguous": lambda x: x,
    "Fortran": numpy.asfortranarray,
    "first axis reversed": lambda x: laid_out(x, [-1] + [1] * (x.ndim - 1)),
    "last axis reversed": lambda x: laid_out(x, [1] * (x.ndim - 1) + [-1]),
    "stepped backwards": lambda x: laid_out(x, [-2] * x.ndim),
    "read-only": lambda x: read_only(laid_out(x, [-1] * x.ndim)),
    "broadcast": lambda x: numpy.broadcast_to(x[:1], x.shape),
    "broadcast together": lambda x: numpy.broadcast_arrays(x[..., :1], x)[0],
    "subclass": lambda x: x.view(Subclass),
}
COPIED = {"byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()), "unaligned": unaligned, "field": field}


def wide(x):
    return numpy.array(x, numpy.complex128 if numpy.iscomplexobj(x) else numpy.float64)


def assert_close(found, expected, dtype, size=1):
    """Errors are measured against the largest value, or the `size` of terms that cancel."""
    assert isinstance(found, numpy.ndarray) and found.dtype == dtype and found.shape == numpy.shape(expected)
    bound = (100 if found.itemsize > 2 else 1) * numpy.finfo(dtype).eps * max(size, abs(expected).max(initial=0))
    numpy.testing.assert_allclose(wide(found), expected, rtol=0, atol=bound)


def verify(equation, *operands, backend="cpu", **options):
    """Gives the bytes copied."""
    before = [numpy.array(x) for x in operands]
    with anystride.trace() as launches:
        found = einsum(equation, *operands, backend=backend, **options)
    assert launches and {x.backend for x in launches} == {backend}
    assert type(found) is numpy.ndarray and found.flags.c_contiguous and found.flags.writeable
    expected = options.get("alpha", 1) * numpy.einsum(equation, *map(wide, operands), optimize=True)
    squares = numpy.einsum(equation, *[abs(wide(x)) ** 2 for x in operands], optimize=True)
    assert_close(found, expected, numpy.result_type(*[x.dtype for x in before]), squares.max() ** 0.5)
    assert all(map(numpy.array_equal, before, operands))
    return sum(x.copied for x in launches)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("layout", [*IN_PLACE, *COPIED])
def test_each_layout(layout, dtype):
    a, b = random(7, 5, 9, dtype=dtype), random(6, 5, dtype=dtype)
    x, y = map((IN_PLACE | COPIED)[layout], (a, b))
    copies = layout in COPIED
    assert verify("adb,cd->cba", x, b) == copies * a.nbytes
    assert verify("adb,cd->cba", a, y) == copies * b.nbytes
    assert verify("adb,cd->cba", x, y, alpha=2) == copies * (a.nbytes + b.nbytes)


ROUTES = {
    "matrix product": ("ij,jk->ik", {"i": 37, "j": 300, "k": 41}),
    "batch": ("bij,bjk->bik", {"b": 9, "i": 6, "j": 7, "k": 8}),
    "matrix and vector": ("ij,j->i", {"i": 70, "j": 90}),
    "tile product": ("aebf,dfce->abcd", {"a": 13, "b": 12, "c": 14, "d": 15, "e": 11, "f": 17}),
    "split-K": ("ij,ij->", {"i": 700, "j": 900}),
    "elementwise": ("ij,ji->ij", {"i": 33, "j": 19}),
    "permutation": ("abc->cab", {"a": 9, "b": 17, "c": 20}),
    "diagonal": ("iij,j->i", {"i": 11, "j": 5}),
    "network": ("ab,bc,cd,da->", {"a": 4, "b": 5, "c": 6, "d": 7}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_strides_of_random_signs(route):
    equation, sizes = ROUTES[route]
    *terms, result = equation.replace("->", ",").split(",")
    generator = numpy.random.default_rng(0)

    def scattered(term, dtype):
        steps = generator.choice([1, -1, -1, -2], len(term))
        return laid_out(random(*map(sizes.get, term), dtype=dtype), steps, generator.permutation(len(term)))

    for trial in range(int(os.environ.get("EXAMPLES", 3))):
        dtype = ("float64", "float64", "complex64")[trial % 3]
        operands = [scattered(term, dtype) for term in terms]
        assert verify(equation, *operands) == 0
        if trial % 3 and result:
            out = scattered(result, dtype)
            expected = 3 * wide(out) + 2 * numpy.einsum(equation, *map(wide, operands), optimize=True)
            assert einsum(equation, *operands, out=out, alpha=2, beta=3) is out
            assert_close(out, expected, dtype)


def test_a_product_that_blas_reads_in_place():
    a, b = random(256, 257, dtype="complex64"), random(257, 258, dtype="complex64")
    assert verify("ij,jk->ik", read_only(a[:, ::-1]), b[::-1]) == 0  # Both walk j backwards, so it is turned round.
    assert verify("ij,jk->ik", a[::-1], b) == 0


@pytest.mark.parametrize("layout", ["last axis reversed", "stepped backwards", "read-only", "broadcast"])
def test_only_the_result_is_allocated(layout):
    a, b = (IN_PLACE[layout](x) for x in (random(40, 50, 30), random(50, 200)))
    out = numpy.empty((40, 30, 200))[::-1]
    calls = [
        (lambda: tensordot(a, b, ([1], [0])), out.nbytes),
        (lambda: ncon([a, b], [[-1, 1, -2], [1, -3]], conj=[True, False]), out.nbytes),
        (lambda: einsum("adb,dc->abc", a, b, out=out), 0),
    ]
    for call, size in calls:
        assert_close(call(), numpy.tensordot(a, b, ([1], [0])), "float64")
        with allocations() as by_torch:
            tracemalloc.start()
            call()
            _, by_numpy = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert by_torch.total == size and by_numpy < b.nbytes // 2


def test_the_trace_shows_signed_strides():
    with anystride.trace() as launches:
        tensordot(random(3, 4)[::-1], random(4, 5)[:, ::-1], 1)
    assert [x.strides for x in launches[0].layouts.values()] == [(-4, 1), (5, -1)]


def test_without_the_debug_mode_a_call_is_all_machine_code(python):
    script = """
        import sys, numpy, anystride
        from anystride.runtime import program
        a, b = numpy.arange(12.0).reshape(3, 4)[::-1], numpy.broadcast_to(numpy.arange(5.0), (4, 5))
        anystride.tensordot(a, b, ([1], [0]))
        program.finder, counts = None, [sys.getrefcount(a), sys.getrefcount(b)]
        found = anystride.tensordot(a, b, ([1], [0]))
        print((found == a @ b).all(), counts == [sys.getrefcount(a), sys.getrefcount(b)])
    """
    assert python(script, ANYSTRIDE_DEBUG="0") == "True True"


@pytest.mark.parametrize(
    "dtypes",
    ["f2 f2", "f2 f4", "f4 f8", "f8 c8", "f4 c8", "i8 f4", "i1 f4", "? f8", "u4 f4", ">f4 f4", ">i4 f8"],
)
def test_promotion_is_numpys(dtypes):
    first, second = dtypes.split()
    verify("ij,jk->ik", random(6, 7, dtype=first), random(7, 8, dtype=second))


def test_dtypes_of_one_size_do_not_share_a_plan():
    for dtype in ("f8", "i8", "c8", ">f8", "u8", "f8"):
        verify("ij,jk->ik", random(6, 7, dtype=dtype), random(7, 8))


@pytest.mark.parametrize("dtypes", ["i8 i8", "i1 i1", "u1 i1", "u2 u2", "u8 u4", "? ?", "u4 i2"])
def test_integers_wrap_round_as_numpys_do(dtypes):
    first, second = dtypes.split()
    a, b = random(3, 40, dtype=first)[::-1], random(40, 5, dtype=second)
    with anystride.trace() as launches:
        found = tensordot(a, b, 1)
    assert [x.backend for x in launches] == ["reference"]
    numpy.testing.assert_array_equal(found, a @ b, strict=True)


@pytest.mark.parametrize("scalar", [numpy.array(3.0), numpy.float64(3), 3.0])
def test_a_scalar_operand_counts_in_full(scalar):
    verify("i,->i", random(5, dtype="float32"), scalar)
    verify(",->", scalar, numpy.float32(2))


@pytest.mark.parametrize(
    ("given", "alpha", "dtype"),
    [("f4", 0.5, "f4"), ("f4", numpy.array(0.5), "f4"), ("f4", 2j, "c8"), ("i4", 0.5, "f8"), ("i4", 2j, "c16")],
)
def test_alpha_counts_only_by_its_kind(given, alpha, dtype):
    x = random(5, 3, dtype=given)
    assert_close(einsum("ij->ji", x, alpha=alpha), alpha * wide(x).T, dtype)


def test_empty_arrays():
    assert_close(einsum("ij,jk", random(3, 0)[::-1], random(0, 4)), numpy.zeros((3, 4)), "float64")
    assert einsum("ij,jk", random(0, 3), random(3, 4)[::-1]).shape == (0, 4)
    out = numpy.ones((3, 4))[::-1]
    assert (einsum("ij,jk", random(3, 0), random(0, 4), out=out, beta=2) == 2).all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("layout", ["stepped backwards", "subclass", *COPIED])
def test_out(layout, backend):
    a, b, old = random(6, 7)[::-1], random(7, 8), random(6, 8, dtype="complex128")
    out = (IN_PLACE | COPIED)[layout](old.copy())
    assert einsum("ij,jk", a, b, out=out, alpha=2, beta=1j, backend=backend) is out
    assert_close(wide(out), 2 * a @ b + 1j * old, "complex128")
    out[...] = numpy.nan
    assert_close(wide(einsum("ij,jk", a, b, out=out, backend=backend)), a @ b, "complex128")


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_other_back_ends_copy_a_reversed_array(backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("only Triton's interpreter takes the CPU's memory")
    a = random(6, 7, dtype="float32")
    assert verify("ij,kj->ik", a[::-1], a, backend=backend) == a.nbytes


def test_the_other_spellings():
    a, b = random(4, 5, dtype="complex128")[::-1], read_only(random(5, 6, dtype="complex128"))
    for found in (einsum(a, [0, 1], b, [1, 2]), einsum("ij,jk", [a, b]), tensordot(a, b, dims=numpy.array([[1], [0]]))):
        assert_close(found, a @ b, "complex128")
    assert_close(ncon([a, b], [[-2, 1], [1, -1]], conj=[True, False]), (a.conj() @ b).T, "complex128")
    assert anystride.contract_path("ij,jk", a, b) == [(0, 1)]


def test_transpose_gives_a_view():
    x = read_only(random(2, 3, 4)[:, ::-1])
    for axes in (None, (1, 2, 0), [-1, 0, 1], torch.tensor([1, 0, 2])):
        expected = x.transpose(axes.tolist() if torch.is_tensor(axes) else axes)
        assert transpose(x, axes).__array_interface__ == expected.__array_interface__
    assert type(transpose(numpy.float32(2))) is numpy.ndarray


def test_autocast_leaves_arrays_alone():
    with torch.autocast("cpu"):
        verify("ij,jk", random(6, 7, dtype="float32"), random(7, 8, dtype="float32"))
        verify("ij,jk,kl", *[random(6, 6, dtype="float32")] * 3, backend="reference")


def test_within_a_derivative_of_torch_func():
    a = random(6, 6)
    product, _ = torch.func.vjp(lambda x: x * torch.from_numpy(tensordot(a, a, 1)), torch.ones(6, 6).double())
    assert_close(product.detach().numpy(), a @ a, "float64")


A, T = random(3, 3), torch.ones(3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tensordot(A, T), TypeError, "operand 1 is of type Tensor, .* as operand 0 is: convert one"),
        (lambda: einsum("ij,jk", T, A), TypeError, "operand 0 is of type Tensor, but a NumPy array is expected"),
        (lambda: einsum("ij,jk", A, [[1.0]]), TypeError, "operand 1 is of type list"),
        (lambda: einsum("ij", A, out=T), TypeError, "out is of type Tensor, but a NumPy array is expected"),
        (lambda: einsum("ij", T, out=A), TypeError, "out is of type ndarray, but a tensor is expected"),
        (lambda: einsum("ij", A, alpha=T[0, 0]), TypeError, "with NumPy operands a number is expected"),
        (lambda: tensordot(A, A.astype(object)), TypeError, "operand 1 has dtype object"),
        (lambda: tensordot(A.astype("m8[s]"), A), TypeError, "operand 0 has dtype timedelta64"),
        (lambda: tensordot(A, A.astype("U4")), TypeError, "operand 1 has dtype <U4"),
        (lambda: tensordot(A, numpy.ma.masked_less(A, 0)), TypeError, "operand 1 is a masked array"),
        (lambda: tensordot(A, random(4, 3), 1), ValueError, "has size 3 in operand 0"),
        (lambda: transpose(A, (0, 0)), ValueError, "a permutation of the axes of shape"),
        (lambda: einsum("ij", A, beta=1), ValueError, "with no out to multiply"),
        (lambda: einsum("ij", A, out=read_only(A.copy())), ValueError, "out is a read-only array"),
        (lambda: einsum("ij", A, out=A[::-1]), ValueError, "out overlaps operand 0"),
        (lambda: einsum("ij", A, out=as_strided(A.copy(), (3, 3), (8, 8))), ValueError, "overlaps itself"),
        (lambda: einsum("ij", A, out=random(3, 4)), ValueError, r"out has shape \(3, 4\)"),
        (lambda: einsum("ij", A, out=A.astype("f4")), TypeError, "out has dtype float32, but the result's, float64"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a long double may be a double")
def test_long_doubles_are_refused():
    with pytest.raises(TypeError, match="operand 0 has dtype float128"):
        tensordot(A.astype(numpy.longdouble), A)


NETWORK = "ab,bcd,de,ex->acx"
SHAPES = (4, 5), (5, 3, 6), (6, 7), (7, 2)


def test_opt_einsum():
    operands = [read_only(random(*shape)[::-1]) for shape in SHAPES]
    expected, out = numpy.einsum(NETWORK, *operands), numpy.empty((4, 3, 2))
    with anystride.trace() as launches:
        assert_close(opt_einsum.contract(NETWORK, *operands, backend="anystride"), expected, "float64")
        opt_einsum.contract(NETWORK, *operands, out=out, use_blas=False, backend="anystride")
    assert_close(out, expected, "float64")
    assert [(x.backend, x.copied) for x in launches] == [("cpu", 0)] * 6


@pytest.mark.filterwarnings("ignore::UserWarning:cotengra")
@pytest.mark.parametrize("kind", [numpy.asarray, torch.from_numpy])
@pytest.mark.parametrize("strip_exponent", [False, True])
def test_cotengra_with_sliced_outputs(kind, strip_exponent):
    cotengra = pytest.importorskip("cotengra")
    arrays = [random(*shape) for shape in SHAPES]
    tree = cotengra.einsum_tree(NETWORK, *SHAPES, optimize="greedy")
    tree.remove_ind_("c").remove_ind_("d")
    with anystride.trace() as launches:
        found = tree.contract(list(map(kind, arrays)), backend="anystride", strip_exponent=strip_exponent)
    found = found[0] * 10 ** found[1] if strip_exponent else found
    assert type(found) is type(kind(arrays[0])) and {x.backend for x in launches} == {"cpu"}
    assert_close(found.numpy() if torch.is_tensor(found) else found, numpy.einsum(NETWORK, *arrays), "float64")


def test_importing_everything_hides_no_builtin():
    assert not {"abs", "max"} & set(anystride.__all__)


def test_a_refused_call_does_not_spoil_an_equal_one():
    a = numpy.ones((3, 3, 1))
    with pytest.raises(TypeError, match="an axis or a list of axes"):
        tensordot(a, a, ((1.0, 2), (0, 2)))
    assert (tensordot(a, a, ((1, 2), (0, 2))) == 3).all()


def test_fake_tensors_leave_arrays_alone():
    a = numpy.ones((30, 40), "f4")
    with torch._subclasses.FakeTensorMode():
        assert (einsum("ij,kj", a, a) == 40).all() and (einsum("ij,jk,kl", a, a.T, a) == 1200).all()
