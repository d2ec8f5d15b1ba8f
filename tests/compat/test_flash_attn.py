"""The stand-ins for flash-attn and xformers. They are called directly here, and by their names in new processes."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import anystride
from anystride.attention.cpu import sequences
from anystride.compat import _xformers as xformers
from anystride.compat._flash_attn import interface as flash
from anystride.compat._flash_attn import padding
from anystride.compat._flash_attn.cache import flash_attn_with_kvcache
from anystride.compat._flash_attn.rotary import apply_rotary_emb
from tests.attention.cases import randn
from tests.attention.test_keywords import formula

OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (3, -1), "softcap": 2.0},
    {"causal": True, "window_size": (4, 9), "alibi_slopes": torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64)},
]


def new(*shape):
    return randn(*shape, dtype=torch.float64)


def plain(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """For (..., length, heads, head_dim), with the last query beside the last key."""
    (left, right), shift = window_size, k.shape[-3] - q.shape[-3]
    window = None if left < 0 else left - shift, shift if causal else None if right < 0 else right + shift
    result, lse = formula(*(x.transpose(-3, -2) for x in (q, k, v)), alibi_slopes, window=window, softcap=softcap)
    return result.transpose(-3, -2), lse


def assert_same(found, expected, leaves):
    gradient = torch.randn_like(expected)
    assert_close(*[[y, *torch.autograd.grad(y, leaves, gradient)] for y in (found, expected)])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(5, 19), (19, 5)])
def test_dense_calls(queries, keys, options):
    q, kv = new(2, queries, 4, 8), new(2, keys, 2, 2, 8)
    found, lse, _ = flash.flash_attn_kvpacked_func(q, kv, **options, return_attn_probs=True)
    expected = plain(q, *kv.unbind(2), **options)
    assert found.is_contiguous()
    assert_close(lse, expected[1])
    assert_same(found, expected[0], (q, kv))


@pytest.mark.parametrize("route", ["listed", "long", "reference", "triton"])
@pytest.mark.parametrize("options", OPTIONS[1:])
def test_packed_calls_align_each_sequence_at_its_end(options, route, monkeypatch, fresh_plans):
    if route == "triton" and (pytest.importorskip("triton") and torch.cuda.is_available()):
        pytest.skip("these tensors are on the CPU")
    torch.set_num_threads(4)
    monkeypatch.setattr(sequences, "_SPLIT_WORK", 1 if route == "long" else 10**12)
    starts, (q, k, v) = ([0, 2, 30, 31], [0, 40, 47, 52]), (new(31, 4, 8), new(52, 2, 8), new(52, 2, 8))
    with anystride.use_backend("cpu" if route in ("listed", "long") else route):
        found = flash.flash_attn_varlen_func(q, k, v, *[torch.tensor(x).int() for x in starts], 28, 40, **options)
    spans = zip(*map(itertools.pairwise, starts), strict=True)
    expected = torch.cat([plain(q[slice(*a)], k[slice(*b)], v[slice(*b)], **options)[0] for a, b in spans])
    assert_same(found, expected, (q, k, v))


def test_a_padded_batch_through_packed_sequences():
    qkv, mask = new(3, 9, 3, 2, 8), torch.arange(9) < torch.tensor([9, 2, 5])[:, None]
    tokens, indices, offsets, longest, used = padding.unpad_input(qkv, mask)
    assert (offsets.tolist(), offsets.dtype, longest, used.tolist()) == ([0, 9, 11, 16], torch.int32, 9, [9, 2, 5])
    found = padding.pad_input(
        flash.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest, causal=True), indices, 3, 9
    )
    assert_same(found, flash.flash_attn_qkvpacked_func(qkv, causal=True) * mask[..., None, None], qkv)
    lengths = torch.zeros(3, 9, dtype=torch.int64)
    lengths[:, :2] = torch.tensor([[4, 5], [2, 0], [1, 4]])
    joined = padding.unpad_input_for_concatenated_sequences(qkv, lengths)
    assert torch.equal(joined[1], indices) and joined[2].tolist() == [0, 4, 9, 11, 12, 16]


def turned(x, angles, interleaved):
    """By complex multiplication. The angles are (length, half)."""
    half = angles.shape[-1]
    pairs = (
        x[..., : 2 * half].unflatten(-1, (half, 2)) if interleaved else x[..., : 2 * half].unflatten(-1, (2, half)).mT
    )
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles)[:, None])
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 2 * half :]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    x, angles, offsets = new(2, 5, 3, 8), torch.randn(20, 3, dtype=torch.float64), torch.tensor([0, 7])
    expected = torch.stack([turned(x[n], angles[start : start + 5], interleaved) for n, start in enumerate(offsets)])
    tables = angles.cos(), angles.sin(), interleaved
    flat = apply_rotary_emb(x.detach().flatten(0, 1).clone(), *tables, True, offsets, torch.tensor([0, 5, 10]), 5)
    assert_close(flat, expected.flatten(0, 1))
    assert_same(apply_rotary_emb(x, *tables, seqlen_offsets=offsets), expected, x)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("cache", ["plain", "indexed", "left-padded", "paged"])
@torch.no_grad()
def test_decoding_appends_to_the_cache(cache, options):
    q, k, v, angles = new(2, 3, 4, 8), new(2, 3, 2, 8), new(2, 3, 2, 8), torch.randn(16, 4, dtype=torch.float64)
    before, caches = torch.tensor([4, 11], dtype=torch.int32), new(2, 3, 16, 2, 8)
    rows, pads, expected = (
        [2, 0] if cache in ("indexed", "paged") else [0, 1],
        [1, 5] if cache == "left-padded" else [0, 0],
        caches.clone(),
    )
    tables = {
        "indexed": {"cache_batch_idx": torch.tensor(rows).int()},
        "left-padded": {"cache_leftpad": torch.tensor(pads).int()},
        "paged": {"block_table": torch.arange(12).view(3, 4)[rows].int()},
    }.get(cache, {})
    given = caches.view(2, 12, 4, 2, 8) if cache == "paged" else caches
    found = flash_attn_with_kvcache(
        q, *given, k, v, angles.cos(), angles.sin(), before, **tables, **options, return_softmax_lse=True
    )
    for n, (row, start) in enumerate(zip(rows, before.tolist(), strict=True)):
        own = angles[start : start + 3]
        expected[:, row, start : start + 3] = torch.stack([turned(k[n], own, True), v[n]])
        query = turned(q[n], own if options else own[[0, 0, 0]], True)
        assert_close((found[0][n], found[1][n]), plain(query, *expected[:, row, pads[n] : start + 3], **options))
    assert_close(caches, expected)


@pytest.mark.parametrize(
    "wrong",
    [
        {"cache_seqlens": torch.tensor([1, 8])},
        {"cache_seqlens": -1},
        {"cache_batch_idx": torch.tensor([0, 2])},
        {"alibi_slopes": torch.ones(3)},
        {"v": None},
        {"softmax_scale": math.nan},
        {"rotary_cos": torch.ones(8, 2)},
    ],
)
def test_a_bad_call_leaves_the_cache_as_it_was(wrong):
    caches, (q, k, v) = torch.zeros(2, 2, 8, 2, 4), torch.randn(3, 2, 1, 2, 4)
    with pytest.raises(ValueError, match=r"expected|fit"):
        flash_attn_with_kvcache(q, *caches, **{"k": k, "v": v, "cache_seqlens": 1} | wrong)
    assert not caches.any()


def test_the_two_steps_of_ring_attention():
    q, k, v, gradient = (new(1, 6, 2, 4) for _ in range(4))
    options, (whole, lse) = (0.0, 0.5, False, -1, -1, 0.0, None, False), plain(q, k, v)
    assert_close(flash.forward_step(q, k, v, *options)[:2], (whole, lse))
    d_q, (d_k, d_v) = torch.zeros(2, *q.shape).double(), torch.zeros(2, *k.shape).double()
    with torch.no_grad():
        for n, keys in enumerate((slice(0, 2), slice(2, 6))):
            flash.backward_step(
                gradient, q, k[:, keys], v[:, keys], whole, lse, d_q[n], d_k[:, keys], d_v[:, keys], *options
            )
    assert_close((d_q.sum(0), d_k, d_v), torch.autograd.grad(whole, (q, k, v), gradient))


BIASES = [
    lambda: None,
    lambda: new(12, 17),
    xformers.LowerTriangularMask,
    xformers.LowerTriangularFromBottomRightMask,
    lambda: xformers.BlockDiagonalMask.from_seqlens([3, 9], [10, 7]),
    lambda: xformers.BlockDiagonalMask.from_seqlens([3, 9], [10, 7]).make_causal(),
    lambda: xformers.BlockDiagonalMask.from_seqlens([3, 9], [7, 10]).make_causal_from_bottomright(),
]


@pytest.mark.parametrize("make", BIASES)
@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_memory_efficient_attention(heads, make):
    bias, q, kv = make(), new(1, 12, *heads, 8), new(1, 17, 2, *heads[:1], *[1] * (len(heads) - 1), 8)
    k, v = (x.expand(1, 17, *heads, 8) for x in xformers.unbind(kv, 2))
    dense = bias.materialize((12, 17), torch.float64) if isinstance(bias, xformers.AttentionBias) else bias
    scores = q.movedim(1, -2) @ k.movedim(1, -1) * 0.3 + (0 if dense is None else dense)
    expected = (scores.softmax(-1) @ v.movedim(1, -2)).movedim(-2, 1)
    assert_same(xformers.memory_efficient_attention(q, k, v, bias, scale=0.3), expected, (q, kv))


def test_block_diagonal_masks_pack_and_split():
    parts = [torch.randn(2, 3, 4), torch.randn(1, 2, 4)]
    mask, packed = xformers.BlockDiagonalMask.from_tensor_list(parts)
    assert_close(mask.split(packed), parts)
    assert torch.equal(
        mask.make_causal().materialize((8, 8)) == 0,
        torch.block_diag(*[torch.ones(n, n) for n in (3, 3, 2)]).tril() == 1,
    )
    with pytest.raises(ValueError, match="attn_bias is for"):
        xformers.memory_efficient_attention(*[packed[:, :7]] * 3, mask)


def test_real_callers(python):
    """diffusers' back ends agree with its native one, and transformers' own flash attention packs a padded batch."""
    pytest.importorskip("diffusers")
    script = """
        import torch, anystride
        anystride.compat.install("flash_attn"), anystride.compat.install("xformers")
        import diffusers, transformers
        from diffusers.models.attention_processor import Attention, XFormersAttnProcessor

        sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
        sizes |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
        flux = diffusers.FluxTransformer2DModel(in_channels=4, **sizes)
        inputs = [torch.randn(shape) for shape in ((2, 9, 4), (2, 5, 8), (2, 8), (2,), (9, 3), (5, 3))]
        expected = flux(*inputs).sample
        for name in ("flash", "flash_varlen", "xformers"):
            flux.set_attention_backend(name)
            with anystride.trace() as launches:
                torch.testing.assert_close(flux(*inputs).sample, expected)
            print(launches[0].op)
        layer, x = Attention(16, heads=2, dim_head=8), torch.randn(2, 7, 16)
        expected = layer(x)
        layer.set_processor(XFormersAttnProcessor())
        torch.testing.assert_close(layer(x), expected)

        sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.MistralConfig(num_hidden_layers=1, vocab_size=50, sliding_window=4, **sizes)
        model, ids = transformers.MistralModel(config).bfloat16(), torch.randint(50, (2, 11))
        mask = torch.arange(11) >= torch.tensor([0, 4])[:, None]
        expected = model(ids, mask).last_hidden_state[mask]
        model.config._attn_implementation = "flash_attention_2"
        transformers.modeling_flash_attention_utils.is_flash_attn_2_available = lambda **_: True  # It asks for a GPU.
        with anystride.trace() as launches:
            torch.testing.assert_close(model(ids, mask).last_hidden_state[mask], expected, atol=0.05, rtol=0.05)
        print(launches[0].op)
    """
    assert python(script, HF_HUB_OFFLINE="1").split() == [
        "attention",
        "varlen_attention",
        "attention",
        "varlen_attention",
    ]
