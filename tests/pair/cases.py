"""The plain formulas, and operands for them."""

import functools

import torch
from torch.nn.functional import linear

import anystride
from tests.testing.subjects import Subject

OUTPUT = ("w_proj_g", "w_proj_o", "b_proj_g", "b_proj_o")


def layer_norm(x, weight, bias, eps):
    """Spelled out, since PyTorch's own has wrong second derivatives under `jacrev`."""
    centred = x - x.mean(-1, keepdim=True)
    unit = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    return unit * (1 if weight is None else weight) + (0 if bias is None else bias)


def drawn(shapes, dtype=torch.float32):
    """Matrices are scaled so that nothing grows with their width."""
    scaled = {
        name: torch.randn(shape) * (max(shape[-1], 1) ** -0.5 if len(shape) == 2 else 1)
        for name, shape in shapes.items()
    }
    return {name: x.to(dtype).requires_grad_() for name, x in scaled.items()}


def some_kept(*shape):
    """A mask that keeps at least the first of each row."""
    mask = torch.rand(shape) < 0.6
    mask[..., :1] = True
    return mask


def pair_bias_operands(B=2, M=1, U=7, V=11, D=6, H=3, DH=4, C=5, Dout=9, dtype=torch.float32):
    shapes = {"s": (B * M, U, D), "q": (B * M, H, U, DH), "k": (B * M, H, V, DH), "v": (B * M, H, V, DH)}
    shapes |= {"z": (B, U, V, C), "w_proj_z": (H, C), "w_ln_z": (C,), "b_ln_z": (C,), "b_proj_z": (H,)}
    shapes |= dict(zip(OUTPUT, ((H * DH, D), (Dout, H * DH), (H * DH,), (Dout,)), strict=True))
    return drawn(shapes, dtype) | {"mask": some_kept(B * M, V)}


def pair_bias(**arguments):
    return anystride.attention_pair_bias(
        **{"mask": None, "w_proj_z": None, "num_heads": arguments["q"].shape[1]} | arguments
    )


def pair_bias_formula(s, q, k, v, z, mask=None, inf=1e6, eps=1e-5, attn_scale=None, **rest):
    if rest.get("is_cached_z_proj"):
        bias = z
    elif not rest.get("compute_pair_bias", True):
        bias = z.movedim(-1, 1)
    else:
        normed = layer_norm(z, rest.get("w_ln_z"), rest.get("b_ln_z"), eps)
        bias = linear(normed, rest["w_proj_z"], rest.get("b_proj_z")).movedim(-1, 1)
    bias = bias.repeat_interleave(len(s) // max(len(z), 1), 0)
    if mask is not None:
        bias = bias - inf * (1 - mask.to(bias.dtype).repeat_interleave(len(s) // max(len(mask), 1), 0)[:, None, None])
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if attn_scale is None else attn_scale) + bias
    mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
    gate = linear(s, rest["w_proj_g"], rest.get("b_proj_g")).sigmoid()
    return linear(gate * mixed, rest["w_proj_o"], rest.get("b_proj_o")), bias


def pair_bias_subject(operands, result=0, backend="cpu", **options):
    """It may allocate a few tensors the size of the projection or of the single representation."""
    q, k = operands["q"], operands["k"]
    workspace = 8 * (4 * q.shape[:3].numel() * k.shape[2] + 12 * q.numel() + 3 * q.shape[:3].numel()) + 8000
    workspace += 8 * 3 * q.shape[0] * q.shape[2] * operands["w_proj_o"].shape[0]
    return Subject(
        lambda **x: pair_bias(**x, **options, return_z_proj=bool(result))[result],
        lambda **x: pair_bias_formula(**x, **options)[result],
        backend,
        workspace,
    )


def attention_operands(B=2, N=5, H=3, Q=7, K=11, D=4, dtype=torch.float32):
    shapes = {"q": (B, N, H, Q, D), "k": (B, N, H, K, D), "v": (B, N, H, K, D), "bias": (B, 1, H, Q, K)}
    return drawn(shapes, dtype) | {"mask": some_kept(B, N, 1, 1, K)}


def attention_scores(q, k, bias, mask=None, scale=None, kv_lengths=None, rounded=True):
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale) + bias
    if mask is not None:
        scores = scores - 1e9 * (1 - mask.to(scores.dtype))
        if rounded:  # In float32 the penalty rounds a wholly masked row's scores away.
            scores = scores + (scores.float() - scores).detach() * (mask == 0)
    if kv_lengths is not None:
        scores = scores.masked_fill(torch.arange(k.shape[-2]) >= kv_lengths, -1e300)
    return scores


def attention_formula(q, k, v, bias, **options):
    result = attention_scores(q, k, bias, **options).softmax(-1) @ v
    result = result if options.get("kv_lengths") is None else result * (options["kv_lengths"] > 0)
    return result if result.ndim == 5 else result[None]


def attention_subject(operands, backend="cpu", **options):
    """It may allocate two numbers for each query."""
    q = operands["q"]
    oracle = functools.partial(attention_formula, **options, rounded=q.dtype != torch.float64)
    workspace = q.shape[:-1].numel() * (2 + (backend == "triton")) * max(q.itemsize, 4) + 64
    return Subject(functools.partial(anystride.triangle_attention, **options), oracle, backend, workspace)


def update_operands(batch=(2,), N=7, C=5, D=3, dtype=torch.float32):
    layers = {
        "norm_in": (C,),
        "p_in": (2 * D, C),
        "g_in": (2 * D, C),
        "norm_out": (D,),
        "p_out": (C, D),
        "g_out": (C, C),
    }
    shapes = {f"{x}_{part}": shape[:n] for x, shape in layers.items() for part, n in (("weight", 2), ("bias", 1))}
    return drawn({"x": (*batch, N, N, C), **shapes}, dtype) | {"mask": some_kept(*batch, N, N)}


def update_formula(x, direction="outgoing", mask=None, eps=1e-5, **parameters):
    def of(layer):
        return parameters.get(f"{layer}_weight"), parameters.get(f"{layer}_bias")

    h = layer_norm(x, *of("norm_in"), eps)
    both = linear(h, *of("p_in")) * linear(h, *of("g_in")).sigmoid()
    a, b = (both if mask is None else both * mask[..., None]).tensor_split(2, -1)
    t = torch.einsum("...ikd,...jkd->...ijd" if direction == "outgoing" else "...kid,...kjd->...ijd", a, b)
    return linear(layer_norm(t, *of("norm_out"), eps), *of("p_out")) * linear(h, *of("g_out")).sigmoid()


def update_subject(operands, backend="cpu", **options):
    """It may allocate a, b, t and their gradients. A half type's parameters are summed through small temporaries."""
    x, hidden = operands["x"], operands["p_in_weight"].shape[0] // 2
    workspace = 6 * hidden * x.shape[:-3].numel() * (x.shape[-2] ** 2 + 48) * max(x.itemsize, 4)
    workspace += sum(24 * y.numel() for y in operands.values() if y.ndim < 3 and y.dtype != torch.float32)
    operator = functools.partial(anystride.triangle_multiplicative_update, **options)
    return Subject(operator, functools.partial(update_formula, **options), backend, workspace)
