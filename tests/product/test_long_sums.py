"""Every running sum, in every family and gradient, keeps its digits however long it is.

Terms are all alike, which is the worst case: each addition then rounds the same way.
"""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import anystride
from anystride import LazyTensor, Pm, Vi, Vj, einsum, ragged
from anystride import scaled_dot_product_attention as attention
from anystride.jit.target import runnable, select
from anystride.lazy.clusters import cluster_ranges_centroids

N = 1 << 21
TENTH = torch.tensor(0.1).item()


def tenths(*shape):
    return torch.full(shape, 0.1)


def repeated(*shape, value=0.1):
    return torch.tensor(value).expand(shape)


def gradient(function, x, grad_output=0.1):
    result = function(x.requires_grad_())
    return torch.autograd.grad(result, x, repeated(*result.shape, value=grad_output))[0]


def alternating(count):
    """Values of 1 and -1 for keys of 1 and -1. With a query of 0, each pair adds the same to its gradient."""
    return torch.tensor([1.0, -1.0]).repeat(count // 2)[:, None]


def pair_bias_gradient(n):
    """Of the last bias of a projection, which each of n positions adds a tenth to."""
    x, weights = (
        torch.zeros(n // 4, 2, 2, 2),
        {f"{name}_weight": torch.zeros(2, 2) for name in ("p_in", "g_in", "g_out")},
    )

    def update(bias):
        return anystride.triangle_multiplicative_update(x, p_out_weight=torch.zeros(2, 1), p_out_bias=bias, **weights)

    return gradient(update, torch.zeros(2), 0.2)


def one_component(values):
    return nested_tensor_from_jagged(values, torch.tensor([0, len(values)]))


def softmax_gradient(n, width):
    """The first entry takes no incoming gradient, so its own is -p Σ p g."""
    x, grad_output = torch.zeros(n, width, requires_grad=True), tenths(n, width)
    grad_output[0] = 0
    return (
        torch.autograd.grad(ragged.softmax(one_component(x), 1).values(), x, grad_output)[0][0] * -(n**2) * n / (n - 1)
    )


def low_beside_one_high(n, *others):
    """Scores whose exponentials are a 1 and then tenths."""
    scores = repeated(n, *others).log()
    scores[0] = 0
    return scores


# Each gives n tenths, summed.
SUMS = {
    "columns": lambda n: einsum("ij->j", tenths(n, 3)),
    "wide columns": lambda n: einsum("ij->j", tenths(n // 4, 32)) * 4,
    "rows": lambda n: einsum("ji->j", tenths(3, n)),
    "expanded": lambda n: einsum("ij->j", repeated(n, 3)),
    "expanded beside a vector": lambda n: einsum("ij,j->j", repeated(n, 20), torch.ones(20)),
    "two summed axes": lambda n: einsum("ikj->j", tenths(n // 2, 3, 3)[:, :2]),
    "complex": lambda n: torch.view_as_real(einsum("ij->j", tenths(n, 2) * (1 + 1j))),
    "deep product": lambda n: einsum("ki,kj->ij", tenths(n, 1).expand(n, 8), torch.ones(n, 2).repeat(1, 4)),
    "gradient of a product": lambda n: gradient(lambda w: einsum("nk,kj->nj", torch.ones(n, 6), w), torch.ones(6, 8)),
    "attention": lambda n: n * attention(torch.zeros(2, 1), torch.zeros(n, 1), tenths(n, 2)),
    "attention's row sum": lambda n: (
        1 / attention(torch.ones(2, 1), low_beside_one_high(n, 1), torch.eye(n, 1)) - 0.9  # 1 + (n - 1) / 10
    ),
    "query's gradient": lambda n: n * gradient(lambda q: attention(q, *[alternating(n)] * 2), torch.zeros(2, 1)),
    "attention of many queries": lambda n: n * attention(torch.zeros(9, 1), torch.zeros(n, 1), tenths(n, 2)),
    "many queries' gradient": lambda n: n * gradient(lambda q: attention(q, *[alternating(n)] * 2), torch.zeros(9, 1)),
    "attention over pages of one key": lambda n: (
        n
        * ragged.varlen_attention(
            torch.zeros(1, 1, 1),
            torch.zeros(1, 1, 1, 1),
            tenths(1, 1, 1, 1),
            torch.tensor([0, 1]),
            None,
            key_lengths=torch.tensor([n]),
            block_table=torch.zeros(1, n, dtype=torch.int32),
        )
    ),
    "value's gradient": lambda n: gradient(lambda v: attention(torch.ones(n, 1), v.detach(), v), torch.ones(1, 1)),
    "value's gradient over a batch": lambda n: (
        4 * gradient(lambda v: attention(torch.ones(n // 8, 2, 1), v.detach(), v), torch.ones(1, 1))
    ),
    "key's gradient": lambda n: (
        gradient(lambda k: attention(torch.ones(n, 1), k, alternating(2)), torch.zeros(2, 1)) * 2 * alternating(2)
    ),
    "bias's gradient over queries": lambda n: (
        gradient(lambda b: attention(torch.ones(n, 1), torch.zeros(2, 1), alternating(2), b), torch.zeros(1, 2))
        * (2 * alternating(2).T)
    ),
    "bias's gradient over a batch": lambda n: (
        gradient(lambda b: attention(torch.ones(n // 8, 2, 1), torch.zeros(2, 1), alternating(2), b), torch.zeros(2, 2))
        * (16 * alternating(2).T)
    ),
    "packed attention": lambda n: (
        n
        * ragged.varlen_attention(
            torch.zeros(1, 1, 1), torch.zeros(n, 1, 1), tenths(n, 1, 1), torch.tensor([0, 1]), torch.tensor([0, n])
        )
    ),
    "pair parameter": pair_bias_gradient,
    "ragged depth": lambda n: ragged.grouped_mm(tenths(2, n), torch.ones(n, 3), offs=torch.tensor([n])),
    "ragged bias": lambda n: gradient(
        lambda b: ragged.segment_matmul(torch.ones(n, 1), torch.tensor([0, n]), torch.ones(1, 1, 2), b), tenths(1, 2)
    ),
    "weight shared by components": lambda n: (
        16
        * gradient(
            lambda w: ragged.matmul(
                nested_tensor_from_jagged(torch.ones(n // 16, 2), torch.arange(n // 16 + 1)), w
            ).values(),
            torch.ones(2, 3),
        )
    ),
    "ragged softmax": lambda n: 1 / ragged.softmax(one_component(low_beside_one_high(n, 4)), 1).values()[0] - 0.9,
    "ragged softmax's gradient": lambda n: softmax_gradient(n, 4),
    "lazy sum": lambda n: (Vi(torch.ones(32, 1)) * Vj(tenths(n, 1))).sum(1),
    "lazy sum with one result": lambda n: Vj(tenths(n, 1)).sum(1),
    "lazy product": lambda n: (Vi(torch.zeros(32, 1)) * Vj(repeated(n, 1))).exp() @ tenths(n, 1).expand(n, 8),
    "lazy logsumexp": lambda n: (Vi(torch.zeros(32, 1)) + Vj(low_beside_one_high(n, 1))).logsumexp(1).exp() - 0.9,
    "lazy softmax": lambda n: n * (Vi(torch.zeros(32, 1)) * Vj(repeated(n, 1))).sumsoftmaxweight(Vj(tenths(n, 1)), 1),
    "nearest centre's gradient": lambda n: gradient(
        lambda y: (Vi(torch.zeros(n, 1)) + Vj(y)).min(1), torch.tensor([[0.0], [1.0]])
    )[0],
    "lazy parameter's gradient": lambda n: gradient(
        lambda p: (Pm(p) * Vi(torch.ones(n // 64, 1)) * Vj(torch.ones(64, 1))).sum(1), torch.ones(1)
    ),
    "lazy gradient over a batch": lambda n: (
        8 * gradient(lambda x: (Vi(x) * LazyTensor(torch.ones(n // 16, 1, 2, 1))).sum(2), torch.ones(32, 1))
    ),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", SUMS)
def test_two_million_tenths(name, threads):
    torch.set_num_threads(threads)
    with select(next(iter(runnable().values()))), anystride.trace() as launches:  # with no checks, which are slow
        found = SUMS[name](N)
    assert {launch.backend for launch in launches} == {"cpu"}
    torch.testing.assert_close(found.double(), torch.full_like(found.double(), N * TENTH), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_that_is_just_long_enough_to_be_carried(name):
    torch.set_num_threads(1)
    found = SUMS[name](n := 40_000)
    torch.testing.assert_close(found.double(), torch.full_like(found.double(), n * TENTH), rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    "name", ["expanded beside a vector", "deep product", "attention", "pair parameter", "ragged depth"]
)
def test_the_reference_back_end(name):
    with anystride.use_backend("reference"):
        found = SUMS[name](n := N // 4)
    torch.testing.assert_close(found.double(), torch.full_like(found.double(), n * TENTH), rtol=1e-5, atol=0)


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [0, 30_000, -1])
def test_what_is_not_finite_survives_being_carried(special, place):
    torch.set_num_threads(1)
    x = tenths(n := 40_000, 3)
    x[place] = special
    found = [
        einsum("ij->j", x),
        attention(torch.zeros(2, 1), torch.zeros(n, 1), x),
        ragged.grouped_mm(x.T, torch.ones(n, 3), offs=torch.tensor([n])),
        (Vi(torch.ones(32, 1)) * Vj(x)).sum(1),
    ]
    for result in found:
        torch.testing.assert_close(result, torch.full_like(result, special), equal_nan=True)


def test_a_maximum_that_rises_after_a_carry():
    torch.set_num_threads(1)
    scores, values = torch.linspace(-9, 0, n := 60_000)[:, None] + torch.randn(n, 1), torch.randn(n, 2) + 1
    expected = (scores.double().softmax(0).T @ values.double()).float()
    torch.testing.assert_close(attention(torch.ones(1, 1), scores, values), expected)
    found = (Vi(torch.ones(32, 1)) * Vj(scores)).sumsoftmaxweight(Vj(values), 1)
    torch.testing.assert_close(found, expected.expand(32, 2))
    found = ragged.softmax(one_component(scores.expand(n, 4)), 1).values()
    torch.testing.assert_close(found, scores.double().softmax(0).float().expand(n, 4), rtol=1e-5, atol=0)


def test_the_weight_of_a_large_cluster():
    x, labels = tenths(N, 1), torch.zeros(N, dtype=torch.int32)
    _, centroids, weights = cluster_ranges_centroids(x, labels, x[:, 0])
    torch.testing.assert_close((centroids, weights), (x[:1], x[0] * N))
