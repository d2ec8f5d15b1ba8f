import importlib.util
import re
from pathlib import Path

import pytest
import torch
from torch.nn.functional import layer_norm, linear, rms_norm

import anystride
from tests.pair.cases import drawn, pair_bias, pair_bias_formula, pair_bias_operands, some_kept
from tests.testing.subjects import Subject


@pytest.fixture
def stand_in():
    anystride.compat.install("cuequivariance_torch")
    return importlib.import_module("cuequivariance_torch")


def test_the_names(stand_in):
    from cuequivariance_torch.primitives.triangle import triangle_attention

    anystride.compat.install("cuequivariance_torch")
    assert triangle_attention is stand_in.triangle_attention is anystride.triangle_attention
    assert importlib.import_module("cuequivariance_torch") is stand_in and importlib.util.find_spec(stand_in.__name__)
    with pytest.raises(AttributeError, match="SegmentedPolynomial is not provided"):
        _ = stand_in.SegmentedPolynomial
    with pytest.raises(ImportError, match="Linear is not provided"):
        from cuequivariance_torch import Linear  # noqa: F401
    with pytest.raises(ImportError, match="layers is not provided"):
        import cuequivariance_torch.layers  # noqa: F401


def test_the_real_package_is_not_replaced(python):
    script = """
        import sys, types, anystride
        sys.modules["cuequivariance_torch"] = types.ModuleType("cuequivariance_torch")
        try:
            anystride.compat.install("cuequivariance_torch")
        except RuntimeError as error:
            print(error)
    """
    assert "already imported" in python(script)


@pytest.mark.parametrize(
    ("last", "keywords", "meaning"),
    [
        ((), {}, {}),
        ((True, 3), {}, {}),
        ((False, 3), {}, {"compute_pair_bias": False}),
        ((False,), {"multiplicity": 3}, {"compute_pair_bias": False}),
        ((False, False), {}, {"return_z_proj": False}),
        ((True, True), {}, {"is_cached_z_proj": True}),
    ],
)
def test_the_first_two_generations_by_position(stand_in, last, keywords, meaning):
    x = pair_bias_operands(M=3, U=3, V=3, C=3)
    names = ["w_proj_z", "w_proj_g", "w_proj_o", "w_ln_z", "b_ln_z", "b_proj_z", "b_proj_g", "b_proj_o"]
    arguments = *map(x.get, "sqkvz"), x["mask"], 3, *map(x.get, names), 1e6, 1e-5, None, *last
    torch.testing.assert_close(stand_in.attention_pair_bias(*arguments, **keywords), pair_bias(**x, **meaning))


def newest_formula(single_repr, pair_repr, mask, norm_kind, **x):
    def normed(y, name):
        weight, bias = x.get(f"w_ln_{name}"), x.get(f"b_ln_{name}")
        if norm_kind == "rms_norm":
            return rms_norm(y, y.shape[-1:], weight, 0.1)
        return layer_norm(y, y.shape[-1:], weight, bias, 0.1)

    s = normed(single_repr, "a")
    q, k, v = (linear(s, x[f"w_proj_{name}"], x[f"b_proj_{name}"]) for name in "qkv")
    q, k, v = (y.unflatten(2, (3, 4)).transpose(1, 2) for y in (normed(q, "q"), k, v))
    z = linear(normed(pair_repr, "z"), x["w_proj_z"], x["b_proj_z"]).movedim(-1, 1)
    return pair_bias_formula(s, q, k, v, z, mask, is_cached_z_proj=True, **x)[0], z


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("norm_kind", ["layer_norm", "rms_norm"])
def test_the_third_generation(stand_in, norm_kind, result, backend):
    shapes = {"single_repr": (4, 7, 6), "pair_repr": (2, 7, 7, 5), "w_ln_a": (6,), "w_ln_q": (12,), "w_ln_z": (5,)}
    shapes |= {"w_proj_o": (6, 12), "b_proj_o": (6,), "w_proj_z": (3, 5), "b_proj_z": (3,)}
    shapes |= {f"{part}_proj_{name}": shape for name in "qkvg" for part, shape in (("w", (12, 6)), ("b", (12,)))}
    shapes |= {"b_ln_a": (6,), "b_ln_z": (5,)} if norm_kind == "layer_norm" else {}
    options = {"b_ln_a": None, "num_heads": 3, "eps": 0.1, "norm_kind": norm_kind, "return_z_proj": True}
    Subject(
        lambda **x: stand_in.attention_pair_bias(**options | x)[result],
        lambda **x: newest_formula(**x, norm_kind=norm_kind)[result],
        backend,
    ).verify(drawn(shapes) | {"mask": some_kept(2, 7)}, measure=False)


def test_the_third_generation_by_position_and_from_a_cache(stand_in):
    s, z, (q, k, v, g, o) = torch.randn(2, 7, 6), torch.randn(1, 7, 7, 5), torch.randn(5, 6, 6)
    rest = some_kept(2, 7), 3, torch.randn(6), None, q, None, k, v, g, o
    output, projection = stand_in.attention_pair_bias(s, z, *rest, torch.randn(3, 5), return_z_proj=True)
    again, nothing = stand_in.attention_pair_bias(s, projection, *rest, is_cached_z_proj=True)
    assert torch.equal(again, output) and nothing is None and projection.shape == (1, 3, 7, 7)
    with pytest.raises(ValueError, match="b_ln_k is given"):
        stand_in.attention_pair_bias(s, z, *rest, torch.randn(3, 5), b_ln_k=torch.ones(6), norm_kind="rms_norm")


def test_boltz_s_layer_gives_its_eager_outputs_and_gradients(python):
    example = Path(__file__).parents[2] / "examples" / "pairformer.py"
    printed = python(
        f"import runpy, sys; sys.argv[1:] = ['--tokens', '29']; runpy.run_path({str(example)!r}, run_name='__main__')"
    )
    assert "14 launches on cpu, 0 bytes copied" in printed
    assert float(re.search(r"agree to (\S+)", printed)[1]) < 1e-4
