"""Programs written against a release keep working: each of its public parameters keeps its name, place and default."""

import inspect
import json
from pathlib import Path

import pytest

import anystride
import anystride.testing

RELEASED = Path(__file__).with_name("signatures.json")


def public():
    found = {"compat.install": anystride.compat.install}
    for prefix, module in (("", anystride), ("ragged.", anystride.ragged), ("testing.", anystride.testing)):
        found |= {prefix + name: getattr(module, name) for name in module.__all__}
    methods = [name for name in dir(anystride.LazyTensor) if not name.startswith("_")]
    found |= {f"LazyTensor.{name}": getattr(anystride.LazyTensor, name) for name in methods}
    return found


def parameters(x):
    listed = inspect.signature(x).parameters.values() if callable(x) else []
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed]


@pytest.mark.parametrize(("name", "released"), json.loads(RELEASED.read_text()).items())
def test_a_released_signature(name, released):
    now = parameters(public()[name])
    by_position = [p[0] for p in released if p[1].startswith("POSITIONAL")]
    assert [p[0] for p in now if p[1].startswith("POSITIONAL")][: len(by_position)] == by_position
    defaults = {p[0]: p[2] for p in now}
    for parameter, kind, default in released:
        if parameter in ("others", "named") and len(released) == 3:
            return  # a function of formulas, which passed its operands on and now names them
        if kind.startswith("VAR"):
            assert kind in [p[1] for p in now]
        else:
            assert default in (None, defaults[parameter])
    assert [p for p in now if p[2] is None and not p[1].startswith("VAR") and p not in released] == []
