"""A `Definition` is checked when it is registered."""

from typing import NamedTuple

import pytest
import torch

from anystride.runtime.fused import Definition, register


class Settings(NamedTuple):
    dtype: torch.dtype
    backend: str


@pytest.mark.parametrize(
    ("schema", "run_time", "message"),
    [("str backend, ScalarType dtype", (), "in that order"), ("ScalarType dtype, str backend", ("eps",), "'eps'")],
)
def test_settings_that_do_not_fit_are_refused(schema, run_time, message):
    with pytest.raises(ValueError, match=message):
        register(Definition("refused", ("x",), (), Settings, schema, *[None] * 5, run_time))
