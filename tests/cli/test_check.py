"""`anystride check`, with real child processes."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from anystride.cli import main

OPERATORS = Path(__file__).with_name("operators.py")


@pytest.fixture
def check(capfd):
    """Gives the exit status and the JSON."""

    def run(function, *options, layouts=()):
        status = main(["check", f"{OPERATORS}:{function}", "--json", *options, *(f"--layout={x}" for x in layouts)])
        return status, json.loads(capfd.readouterr().out)

    return run


def found(report):
    return [(x["operand"], x["layout"], x["phase"], x["problem"]) for x in report["failures"]]


def test_a_sound_operator(check):
    status, report = check("sound", "--measure", "--operand=0", layouts=["stepped"])
    assert status == 0 and report["ok"] and report["passed"] == [{"name": "args[0]", "layout": "stepped"}]
    assert [x["layout"] for x in report["costs"]] == ["stepped"]


def test_the_module_prints_a_table(capfd, monkeypatch):
    monkeypatch.chdir(OPERATORS.parent)
    monkeypatch.setattr(sys, "argv", ["anystride", "check", "operators:viewing", "--skip", "padded rows"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("anystride", run_name="__main__")
    printed = capfd.readouterr()
    assert not printed.err and "padded rows" not in printed.out
    assert ["transposed", "-", "ERROR", "-"] in [line.split() for line in printed.out.splitlines()]


def test_the_check_goes_on_after_each_crash(check):
    status, report = check("fragile", layouts=["transposed", "stepped", "unaligned"])
    assert status == 1 and found(report) == [
        (0, "transposed", "forward", "crash"),
        ("grad", "transposed", "backward", "error"),
        ("grad", "stepped", "backward", "crash"),
    ]
    first, _, last = (x["detail"] for x in report["failures"])
    assert "SIGSEGV\nabout to fall\nFile" in first and last == "the process exited with status 3"
    assert [x["layout"] for x in report["passed"]] == ["stepped", "unaligned", "unaligned", "unaligned"]


def test_a_hang(check):
    status, report = check("hanging", "--timeout=2", layouts=["transposed", "unaligned"])
    assert status == 1 and found(report) == [(0, "transposed", "forward", "hang")]
    assert report["passed"] == [{"name": "x", "layout": "unaligned"}]


def test_a_crash_on_contiguous_tensors(check):
    status, report = check("always_crashing")
    assert status == 1 and found(report) == [("all", "contiguous", "forward", "crash")]
    assert "could not go on" in report["notes"][0]


def test_a_crash_that_the_values_cause_is_not_the_layouts(check):
    status, report = check("crashing_on_equal_values", layouts=["expanded scalar", "negative bit"])
    assert status == 0 and [x["layout"] for x in report["skipped"]] == ["expanded scalar"] and report["passed"]


@pytest.mark.parametrize("function", ["viewing", "by_keyword"])
def test_a_reproducer_is_a_whole_script(check, function, tmp_path, monkeypatch):
    (failure,) = check(function, layouts=["transposed"])[1]["failures"]
    (script := tmp_path / "reproducer.py").write_text(failure["reproducer"], "utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        runpy.run_path(str(script))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["operators"], "must be module:function"),
        (["operators:sound()"], "must be module:function"),
        (["absent.py:f"], "'absent.py', which does not exist"),
        (["absent_module:f"], "'absent_module', which is not in this folder or installed"),
        (["operators:absent"], "the function 'absent', but"),
        (["operators:bare"], "returned a Tensor, but must return (fn, args)"),
        (["operators:raising"], "KeyError: 'no such weights'"),
        (["operators:exiting"], "stopped outside a call of its operator: the process exited with status 5"),
        (["operators:mismatched"], "mm must work on contiguous tensors"),
        (["operators:sound", "--layout=step"], "layouts has 'step'"),
        (["operators:sound", "--operand=7"], "operands has 7"),
    ],
)
def test_a_wrong_call(arguments, message, capfd, monkeypatch):
    monkeypatch.chdir(OPERATORS.parent)
    assert main(["check", "--json", *arguments]) == 2
    printed = capfd.readouterr()
    assert message in printed.err and message in json.loads(printed.out)["error"]


@pytest.mark.parametrize("arguments", [[], ["check"], ["check", "a:b", "--timeout=0"], ["check", "a:b", "--timeout=x"]])
def test_wrong_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: anystride" in capsys.readouterr().err
