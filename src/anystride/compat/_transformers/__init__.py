"""`attn_implementation="anystride"` for Hugging Face transformers."""

import functools

from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface

from anystride.compat._transformers.attention import attend
from anystride.compat._transformers.loading import NAME, check_models_on_loading
from anystride.compat._transformers.masks import make_mask


@functools.cache
def install() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)  # a name with no mask function gets no padding mask at all
    check_models_on_loading()
