"""A mod's arithmetic is PyTorch's, in every dtype."""

import math

import numpy
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import anystride
from anystride import flex_attention
from tests.attention.mods import flex_formula

N = 64
DRAW = torch.Generator().manual_seed(0)
TIMES = 1.7e9 + torch.arange(N, dtype=torch.float64)
BITS = torch.randint(-(2**63), 2**63 - 1, (N,), generator=DRAW)
BYTES, WORDS = BITS.to(torch.uint8), BITS.to(torch.int32)
POWERS, TENS = 2.0 ** torch.arange(-20, N - 20), 10.0 ** (torch.arange(N) % 10)
NEGATED, EMBEDDING = torch._neg_view(torch.ones(2, 2, dtype=torch.int64)), torch.nn.Embedding(2 * N, 1)


def aliased(i, j):
    causal, copy = i >= j, j.clone()
    window = causal
    window &= i - j < 4
    copy += 9
    j -= 1
    return causal | (copy == j) | (j.clamp_(min=0) == 0) & (j >= 0)


MASKS = {
    "float64": lambda i, j: (TIMES[j] <= TIMES[i]) & (TIMES[j] > 1.7e9 + 2.5) | ((j.double() + 2**40) % 2 == 1),
    "shift right": lambda i, j: (BITS[i] >> j) & 1 == 1,
    "shift left": lambda i, j: BITS[i] & (1 << j) != 0,
    "shift out": lambda i, j: ((BITS[i] >> j + 40) < 0) ^ ((BITS[i] << j + 40) == 0) ^ ((i << j - 9) == 0),
    "real quotient": lambda i, j: (i // 6.4 == j // 6.4) | ((i - j) // -1.6 == 5),
    "real remainder": lambda i, j: ((j - i) % 0.1 > 0.05) & (torch.fmod(j - 7.0, math.inf) != 0),
    "logarithms": lambda i, j: (POWERS[j].log2().floor() + 20 == i) | (TENS[j].log10().long() == i),
    "powers": lambda i, j: ((3 ** (j % 39)) % 7 == i % 7) ^ ((i * 90 + j + 500) ** 5 % 2 == 0) ^ ((-1) ** (j + 60) > 0),
    "negative powers": lambda i, j: (i - 3) ** (j - 9).clamp(max=4) > 0,
    "negative bit": lambda i, j: NEGATED[i // 32, j // 32] < 0,
    "bytes": lambda i, j: (BYTES[i] - BYTES[j] < 100) ^ (~BYTES[j] > 9) ^ ((i - j).to(torch.int8) * 5 < 0),
    "words": lambda i, j: WORDS[i] * WORDS[j] % 7 < 3,
    "in place": aliased,
}
SCORES = {
    "float64": (0.1, torch.float64, lambda s, w, i, j: s * w - w * (TIMES[i] - TIMES[j]).abs().pow(1.5) / 3),
    "softplus": (-17, None, lambda s, w, i, j: functional.softplus(s + w).log() + s * 4e-8 / functional.softplus(w)),
    "near zero": (1e-6, None, lambda s, w, i, j: ((s * w).expm1() + (s * w).sinh() + (s * w).atanh()) * 1e6),
    "ties": (0, None, lambda s, w, i, j: s + torch.maximum(w, w * 0) * j / 9 + torch.minimum(w * 2, -w) * (j % 2)),
    "clamp at a tie": (0, None, lambda s, w, i, j: s + w.clamp(min=0) * j / 9),
    "remainder": (1.7, None, lambda s, w, i, j: (s + j) % w + torch.fmod(j - 20.5, w)),
    "activations": (1, None, lambda s, w, i, j: functional.elu(s * w) + functional.hardtanh(s) + torch.arctan(input=s)),
    "pairs": (0.3, None, lambda s, w, i, j: torch.logaddexp(s, w * j / 9) + torch.lerp(s, w, 0.25).nan_to_num()),
    "hypot": (0.1, None, lambda s, w, i, j: s + torch.hypot(i * w, (j + 1) * w) + w.where(condition=j > 9, other=s)),
    "embedding": (1, None, lambda s, w, i, j: s + w * EMBEDDING(i - j + N)[..., 0]),
}


def check_mask(name, backend):
    q, k, v = torch.randn(3, 1, 1, N, 8)
    found = flex_attention(q, k, v, mask_mod=lambda b, h, i, j: MASKS[name](i, j), backend=backend)
    expected = flex_formula(q.double(), k.double(), v.double(), None, lambda b, h, i, j: MASKS[name](i, j.clone()))[0]
    assert_close(found, expected.float())


def check_score(name, backend):
    (start, dtype, mod), (q, k, v, incoming) = SCORES[name], torch.randn(4, 1, 1, N, 8)

    def run(attend, q, w):
        result = attend(q.requires_grad_(), k.to(q), v.to(q), lambda s, b, h, i, j: mod(s, w[h], i, j))
        return [x.float() for x in (result, *torch.autograd.grad(result, (q, w), incoming.to(q)))]

    weight = torch.full((1,), start, dtype=dtype or torch.float32, requires_grad=True)
    found = run(lambda *call: flex_attention(*call, backend=backend), q, weight)
    expected = run(lambda *call: flex_formula(*call)[0], q.detach().double(), weight.double())
    assert_close(found, expected, rtol=2e-4, atol=5e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, backend):
    check_mask(name, backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", SCORES)
def test_scores(name, backend):
    check_score(name, backend)


def test_a_distance_has_a_gradient_at_the_origin():
    w, q = torch.ones(1, requires_grad=True), torch.randn(1, 1, 9, 4)
    flex_attention(q, q, q, lambda s, b, h, i, j: s + torch.hypot(i * w[h], j * w[h])).sum().backward()
    assert w.grad.isfinite().all() and w.grad.any()


def test_second_derivatives_of_a_mod_that_is_undefined_where_hidden():
    def call(q, w):
        mods = {"score_mod": lambda s, b, h, i, j: s * w[h] * (i - j + 1).log(), "mask_mod": lambda b, h, i, j: j <= i}
        return flex_attention(q, q, q, **mods)

    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 4, 2), (2,))]
    assert torch.autograd.gradgradcheck(call, operands)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


ROWS = torch.ones(N, 3)


@pytest.mark.parametrize(
    ("mod", "words"),
    [
        (lambda s, i, j: Reversed.apply(s), "custom autograd"),
        (lambda s, i, j: s + torch.no_grad()(torch.mul)(s, 2), "no_grad"),
        (lambda s, i, j: s + torch.as_tensor(i - j), "torch.tensor"),
        (lambda s, i, j: s + numpy.ones(N)[i], "NumPy"),
        (lambda s, i, j: s << 1, "shift"),
        (lambda s, i, j: s + (ROWS[i] - ROWS[j]).sum(), r"shape \(64, 3\)"),
        (lambda s, i, j: s + ROWS[i], r"shape \(64, 3\)"),
        (lambda s, i, j: torch.full_like(ROWS, s), r"shape \(64, 3\)"),
        (lambda s, i, j: ROWS.add_(s), "change to a captured"),
    ],
)
def test_what_cannot_be_traced_is_named(mod, words):
    with pytest.raises(TypeError, match=words):
        flex_attention(*torch.randn(3, 1, 1, 9, 4), lambda s, b, h, i, j: mod(s, i, j))


def test_accelerate_gives_our_reason_where_pytorch_could_not_train_either():
    from torch.nn.attention import flex_attention as stock

    q = torch.randn(1, 1, 9, 16, requires_grad=True)
    with anystride.accelerate(), pytest.raises(NotImplementedError, match="lgamma"):
        stock.flex_attention(q, q, q, lambda s, *_: s.lgamma())
