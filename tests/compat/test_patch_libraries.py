"""Models of sentence-transformers, timm and diffusers, patched."""

import copy

import pytest
import torch

import anystride
from tests.compat.test_patch import assert_agree

pytestmark = pytest.mark.usefixtures("routed_whatever_the_speed")


def test_sentence_transformers():
    library, hub = pytest.importorskip("sentence_transformers"), pytest.importorskip("huggingface_hub")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A stride is a distance in memory.", "Hello"]
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"{name} is not cached, and the hub is out of reach: {error}")
    model = library.SentenceTransformer(name, device="cpu")
    expected = model.encode(texts)
    anystride.patch(model)
    with anystride.trace() as launches:
        torch.testing.assert_close(model.encode(texts), expected, rtol=1e-4, atol=1e-5)
    assert {x.op for x in launches} == {"linear", "attention"}


def test_timm(python):
    """In a process of its own, with a mock for torchvision, which timm imports and these models do not use."""
    script = """
        import sys, torch, unittest.mock
        for name in ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models",
                     ".models.feature_extraction"]:
            sys.modules["torchvision" + name] = unittest.mock.MagicMock()
        sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
        import timm
        from tests.compat.test_patch import assert_agree
        from anystride.routing import calls
        calls._LEAST_WORK = 0, 0
        small, x = {"img_size": 32, "num_classes": 3}, torch.randn(2, 3, 32, 32)
        for name in ("vit_tiny_patch16_224", "eva02_tiny_patch14_224"):
            model = timm.create_model(name, depth=1, embed_dim=48, patch_size=8, **small)
            print(sorted(assert_agree(model, lambda m: m(x))))
    """
    assert python(script).splitlines() == ["['attention', 'linear']"] * 2


@pytest.mark.filterwarnings("ignore")
def test_a_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=12,
        attention_head_dim=2,
    ).double()
    inputs = torch.randn(2, 4, 8, 8).double(), 10, torch.randn(2, 5, 12).double()
    assert assert_agree(unet, lambda m: m(*inputs).sample) == {"linear", "attention"}

    ours = copy.deepcopy(unet)
    anystride.patch(ours)
    ours.set_default_attn_processor()  # which spells attention out
    with anystride.trace() as launches:
        torch.testing.assert_close(ours(*inputs).sample, unet(*inputs).sample)
    assert {x.op for x in launches} == {"linear"}


@pytest.mark.filterwarnings("ignore")
def test_a_diffusers_transformer_that_dispatches_its_attention():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 6, "pooled_projection_dim": 6}
    flux = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **sizes
    )
    inputs = (
        torch.randn(1, 7, 4),
        torch.randn(1, 3, 6),
        torch.randn(1, 6),
        torch.ones(1),
        torch.rand(7, 3),
        torch.rand(3, 3),
    )
    assert assert_agree(flux, lambda m: m(*inputs).sample) == {"linear", "attention"}
