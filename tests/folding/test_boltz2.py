"""A whole Boltz-2 of reduced depth, run by Lightning as its command line runs it."""

import copy

import pytest
import torch
from torch.nn.functional import one_hot

import anystride
from tests.folding.programs import randomised
from tests.folding.test_programs import assert_agree

TOKENS, ATOMS, ROWS = 20, 64, 6
OUTPUTS = "s", "z", "coords", "plddt", "pde", "pae", "confidence_score"


def model():
    from boltz.model.models.boltz2 import Boltz2

    pairformer = {"num_blocks": 1, "num_heads": 4, "pairwise_head_width": 8, "v2": True}
    depths = {f"{part}_depth": 1 for part in ("atom_encoder", "token_transformer", "atom_decoder")}
    heads = {f"{part}_heads": 4 for part in ("atom_encoder", "token_transformer", "atom_decoder")}
    built = Boltz2(
        *(16, 8, 32, 16, 64, {}, {}),
        embedder_args={"atom_encoder_depth": 1, "atom_encoder_heads": 4},
        msa_args={"msa_s": 8, "msa_blocks": 1, "msa_dropout": 0.15, "z_dropout": 0.25, "pairwise_head_width": 8},
        pairformer_args=pairformer,
        score_model_args=depths | heads | {"conditioning_transition_layers": 1},
        diffusion_process_args={},
        diffusion_loss_args={},
        confidence_model_args={"pairformer_args": dict(pairformer), "confidence_args": {}},
        atom_feature_dim=388,
        alpha_pae=1,
        validate_structure=False,
        predict_args={"recycling_steps": 1, "sampling_steps": 3, "diffusion_samples": 2, "max_parallel_samples": 2},
        steering_args=dict.fromkeys(("fk_steering", "physical_guidance_update", "contact_guidance_update"), False),
        use_kernels=True,
    )
    return randomised(built)


def features():
    """Two chains of residues with three atoms each, and padding."""
    tokens, atoms = torch.arange(TOKENS), torch.arange(ATOMS)
    present, residues = (atoms < 3 * TOKENS).float(), one_hot(torch.randint(2, 22, (TOKENS,)), 33)
    owner = (atoms // 3).clamp(max=TOKENS - 1)
    drawn = {
        **dict.fromkeys(("token_index", "residue_index"), tokens),
        **dict.fromkeys(("asym_id", "entity_id"), tokens // 12),
        **dict.fromkeys(("sym_id", "mol_type", "cyclic_period"), tokens * 0),
        **dict.fromkeys(("atom_pad_mask", "atom_resolved_mask"), present),
        **dict.fromkeys(("has_deletion", "deletion_value", "msa_paired"), torch.zeros(ROWS, TOKENS)),
        "token_pad_mask": torch.ones(TOKENS),
        "res_type": residues,
        "profile": residues.float(),
        "deletion_mean": torch.zeros(TOKENS),
        "token_bonds": torch.zeros(TOKENS, TOKENS, 1),
        "contact_conditioning": one_hot(torch.zeros(TOKENS, TOKENS, dtype=torch.int64), 5),
        "contact_threshold": torch.zeros(TOKENS, TOKENS),
        "msa": torch.randint(2, 22, (ROWS, TOKENS)),
        "msa_mask": (torch.rand(ROWS, TOKENS) < 0.9).long(),
        "ref_pos": torch.randn(ATOMS, 3),
        "ref_space_uid": owner,
        "ref_charge": torch.zeros(ATOMS),
        "ref_element": one_hot(atoms % 3 + 6, 128),
        "ref_atom_name_chars": one_hot(torch.randint(64, (ATOMS, 4)), 64),
        "atom_to_token": one_hot(owner, TOKENS) * present[:, None].long(),
        "token_to_rep_atom": one_hot(3 * tokens + 1, ATOMS),
        "frames_idx": 3 * tokens[:, None] + torch.arange(3),
    }
    return {name: x[None] for name, x in drawn.items()}


def predict(module, batch, precision):
    from pytorch_lightning import Trainer

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    loader = torch.utils.data.DataLoader([batch], batch_size=None)
    torch.manual_seed(2)
    (found,) = Trainer(accelerator="cpu", precision=precision, **quiet).predict(module, loader)
    return [found[name] for name in OUTPUTS]


@pytest.mark.parametrize(("precision", "tolerance"), [(32, 1e-3), ("bf16-mixed", 0.1)])
def test_a_prediction(precision, tolerance, routed_whatever_the_speed):
    eager, batch = model(), features()
    ours = copy.deepcopy(eager)
    assert not anystride.patch(ours).left
    with anystride.trace(skipped=True) as launches:
        found = predict(ours, batch, precision)
    assert {x.backend for x in launches} == {"cpu"}, {x.reason for x in launches}
    assert {x.op for x in launches} >= {"triangle_update", "attention", "gated_mlp", "pair_bias", "outer_product"}
    expected = predict(eager, batch, precision)
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    assert_agree(found, expected, tolerance)
