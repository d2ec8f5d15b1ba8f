"""`attn_implementation="anystride"` and `experts_implementation="anystride"`, for Hugging Face transformers."""

import functools

from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import AttentionMaskInterface

from anystride.compat._transformers.attention import attend
from anystride.compat._transformers.batching import allow_continuous_batching
from anystride.compat._transformers.experts import run_experts
from anystride.compat._transformers.loading import check_models_on_loading
from anystride.compat._transformers.masks import make_mask
from anystride.compat._transformers.switching import NAME


@functools.cache
def install() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)  # a name with no mask function gets no padding mask at all
    ExpertsInterface.register(NAME, run_experts)
    allow_continuous_batching()
    check_models_on_loading()
