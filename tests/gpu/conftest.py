"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch

from tests.testing.layouts import LAYOUTS
from tests.testing.subjects import Subject

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def device():
    torch.manual_seed(0)
    if torch.cuda.is_available():
        with torch.device("cuda") as chosen:
            yield chosen
    else:
        yield torch.device("cpu")


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """It patches the whole language again for each call of a function, and forms overflow checks that it ignores."""
    if not triton.knobs.runtime.interpret:
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction, _patch_lang, interpreter_builder

    def call(self, *arguments, **keywords):
        return self.rewrite()(*arguments, **keywords)

    _patch_lang(triton.language.standard.sum.fn)  # once, for Triton's own functions, which use `core`
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))
        patch.setattr(InterpretedFunction, "__call__", call)
        yield


@pytest.fixture
def verify_layouts():
    """A GPU compiles a kernel for each pattern of strides. So there, every operand takes the same layout at once."""

    def together(subject, operands):
        with torch.no_grad():
            gradient = torch.randn_like(subject.operator(**operands))
        for name in ("transposed", "stepped and reversed", "unaligned", "expanded rows", "negative bit"):
            moved = {key: x if (y := LAYOUTS[name](x)) is None else y for key, x in {**operands, "": gradient}.items()}
            subject.verify({key: moved[key].requires_grad_(x.requires_grad) for key, x in operands.items()}, moved[""])

    return together if torch.cuda.is_available() else Subject.verify_layouts
