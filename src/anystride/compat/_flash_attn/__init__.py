"""Attention under the names of `flash_attn`, version 2."""

from anystride.compat._flash_attn import cache, interface, padding, rotary
from anystride.compat._modules import provide

_VERSION = "2.8.3"  # whose interface this is


def install() -> None:
    functions = {name: getattr(interface, name) for name in interface.__all__}
    functions["flash_attn_with_kvcache"] = cache.flash_attn_with_kvcache
    steps = {
        "_wrapped_flash_attn_forward": interface.forward_step,
        "_wrapped_flash_attn_backward": interface.backward_step,
    }
    modules = {
        "flash_attn": functions | {"__version__": _VERSION},
        "flash_attn.flash_attn_interface": functions | steps,
        "flash_attn.bert_padding": {name: getattr(padding, name) for name in padding.__all__},
        "flash_attn.layers": {},
        "flash_attn.layers.rotary": dict.fromkeys(
            ("apply_rotary_emb", "apply_rotary_emb_func"), rotary.apply_rotary_emb
        ),
    }
    provide(modules, _VERSION)
