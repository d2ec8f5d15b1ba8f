"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter."""

import os

import pytest
import torch

from tests.testing.layouts import LAYOUTS
from tests.testing.subjects import Subject

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def device():
    torch.manual_seed(0)
    if torch.cuda.is_available():
        with torch.device("cuda") as chosen:
            yield chosen
    else:
        yield torch.device("cpu")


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
