"""Small trunks of each program with random weights, and a padded batch of two for each."""

import functools
import os

import torch

os.environ.setdefault("LAYERNORM_TYPE", "torch")

TOKENS, ROWS, SINGLE, PAIR, MSA, ATOMS = 19, 5, 32, 16, 12, 24


def randomised(module):
    """Most layers start as zeros."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.5)
    return module


class Batch:
    def __init__(self):
        def draw(*shape):
            return torch.randn(shape).requires_grad_()

        self.s, self.z, self.m = draw(2, TOKENS, SINGLE), draw(2, TOKENS, TOKENS, PAIR), draw(2, ROWS, TOKENS, MSA)
        self.samples, self.atoms = draw(2, 3, TOKENS, SINGLE), draw(2, 3, ATOMS, SINGLE)
        self.windows = draw(2, ATOMS // 4, 4, 8, PAIR)
        self.mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [13]])).float()
        self.atom_mask = (torch.arange(ATOMS) < torch.tensor([[ATOMS], [22]])).float()
        self.pairs = self.mask[:, :, None] * self.mask[:, None]
        self.msa_mask = self.mask[:, None] * (torch.rand(2, ROWS, TOKENS) < 0.7)

    def leaves(self):
        return [x for x in vars(self).values() if x.requires_grad]

    def kept(self, s=None, z=None, m=None):
        """Where a whole row is masked, the penalty rounds its scores, and no two codes agree."""
        masks = self.mask, self.pairs, self.mask[:, None]
        return [x * mask[..., None] for x, mask in zip((s, z, m), masks, strict=True) if x is not None]


def boltz_pairformer(**flags):
    from boltz.model.layers.pairformer import PairformerModule

    module = PairformerModule(SINGLE, PAIR, 2, num_heads=4, pairwise_head_width=8, pairwise_num_heads=3, v2=True)
    return module, lambda f, x: x.kept(*f(x.s, x.z, x.mask, x.pairs, **flags))


def boltz_msa(chunks=()):
    from boltz.model.modules.trunkv2 import MSALayer

    def call(f, x):
        z, m = f(x.z, x.m, x.pairs, x.msa_mask, *chunks)
        return x.kept(z=z, m=m)

    return MSALayer(MSA, PAIR, 0.15, 0.25, 8, 2), call


def boltz_diffusion():
    from boltz.model.modules.transformersv2 import DiffusionTransformer

    def call(f, x):
        s, mask = (y.repeat_interleave(3, 0) for y in (x.s, x.mask))
        return [f(x.samples.flatten(0, 1), s, x.z, mask, multiplicity=3)]

    return DiffusionTransformer(2, PAIR // 2, SINGLE), call


def _to_keys():
    from boltz.model.modules.encodersv2 import get_indexing_matrix, single_to_keys

    return functools.partial(single_to_keys, indexing_matrix=get_indexing_matrix(ATOMS // 4, 4, 8, "cpu"), W=4, H=8)


def boltz_atoms():
    from boltz.model.modules.transformersv2 import AtomTransformer

    def call(f, x):
        atoms = x.atoms.flatten(0, 1)
        return [f(atoms, atoms.flip(0), x.windows, _to_keys(), x.atom_mask.repeat_interleave(3, 0), 3)]

    return AtomTransformer(4, 8, depth=2, heads=PAIR // 2, dim=SINGLE), call


def first_boltz_pairformer():
    from boltz.model.modules.trunk import PairformerLayer

    return PairformerLayer(SINGLE, PAIR, 4, 0.25, 8, 2), lambda f, x: x.kept(*f(x.s, x.z, x.mask, x.pairs))


def first_boltz_atoms():
    from boltz.model.modules.transformers import AtomTransformer

    def call(f, x):
        atoms, mask, cache = x.atoms.flatten(0, 1), x.atom_mask.repeat_interleave(3, 0), {}
        return [f(atoms, c, x.windows, _to_keys(), mask, 3, cache) for c in (atoms, atoms.flip(0))]

    return AtomTransformer(4, 8, depth=1, heads=4, dim=SINGLE, dim_pairwise=PAIR), call


def openfold3_pairformer(transition="swiglu", fused=False, **flags):
    from openfold3.core.model.latent.pairformer import PairFormerStack

    module = PairFormerStack(SINGLE, PAIR, 8, 4, 12, 8, 3, 2, transition, 2, 0.25, fused, None, 1e9)
    return module, lambda f, x: x.kept(*f(x.s.clone(), x.z.clone(), x.mask, x.pairs, **flags))


def openfold3_msa(**flags):
    from openfold3.core.model.latent.msa_module import MSAModuleBlock

    def call(f, x):
        m, z = f(x.m.clone(), x.z.clone(), x.msa_mask, x.pairs, **flags)
        return x.kept(z=z * (x.msa_mask.mT @ x.msa_mask > 0)[..., None], m=m)

    return MSAModuleBlock(MSA, PAIR, 4, 6, 12, 8, 3, 2, "swiglu", 2, 0.15, 0.25, True, False, 1e9, 1e-3), call


def openfold3_diffusion(window=(None, None)):
    from openfold3.core.model.layers.diffusion_transformer import DiffusionTransformer

    def call(f, x):
        if window[0]:
            return [f(x.atoms, x.atoms[:, :1].flip(0), x.windows[:, None], x.atom_mask[:, None])]
        return [f(x.samples, x.s[:, None], x.z[:, None], x.mask[:, None])]

    return DiffusionTransformer(SINGLE, SINGLE, PAIR, 8, 4, 2, 2, *window, 1e9), call


def protenix_pairformer(**flags):
    from protenix.model.modules.pairformer import PairformerStack

    module = PairformerStack(2, 4, PAIR, SINGLE)
    return module, lambda f, x: x.kept(*f(x.s.clone(), x.z.clone(), x.pairs, **flags))


def protenix_msa():
    from protenix.model.modules.pairformer import MSABlock

    def call(f, x):
        return list(f(x.m[0].clone(), x.z[0], x.pairs[0]))

    return MSABlock(MSA, PAIR, 6, msa_chunk_size=4, msa_max_size=8), call


def protenix_diffusion(windowed=False, fusion=False):
    from protenix.model.modules.transformer import DiffusionTransformer

    def call(f, x):
        if windowed:
            return [f(x.atoms, x.atoms[:, :1].flip(0), x.windows[:, None], 4, 8)]
        if fusion:
            return [f(x.samples[0], x.s[:1], x.z[:1].movedim(-1, 1), enable_efficient_fusion=True)]
        return [f(x.samples, x.s[:, None], x.z[:, None])]

    return DiffusionTransformer(SINGLE, SINGLE, PAIR, 2, 4, cross_attention_mode=windowed), call


def esmfold():
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    widths = {
        "sequence_state_dim": SINGLE,
        "pairwise_state_dim": PAIR,
        "sequence_head_width": 8,
        "pairwise_head_width": 8,
    }
    module = EsmFoldTriangularSelfAttentionBlock(TrunkConfig(**widths, dropout=0.1))
    return module, lambda f, x: x.kept(*f(x.s, x.z, x.mask, chunk_size=None))
