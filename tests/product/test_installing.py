"""What a user gets, and the command that checks it."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from anystride import cli
from anystride.cli import doctor

ROOT = Path(__file__).parents[2]


def run_time_dependencies(name, extra, found):
    """Pairs of a name and one of its extras, which is "" for none."""
    for requirement in map(Requirement, importlib.metadata.requires(name) or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for wanted in {(requirement.name, x) for x in ("", *requirement.extras)} - found:
                found.add(wanted)
                run_time_dependencies(*wanted, found)
    return found


@pytest.mark.skipif(os.name != "posix", reason="makes symbolic links")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_example_runs_with_no_compiler(source, tmp_path):
    """The new environment has only the declared dependencies. They are linked from this one, to save a download."""
    venv.create(tmp_path / "env", symlinks=True)
    scripts = tmp_path / "env" / "bin"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    for name, _ in run_time_dependencies("anystride", "", set()):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))

    pip = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--wheel-dir",
        tmp_path,
    ]
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    subprocess.run([*pip, ROOT if source == "wheel" else f"git+{ROOT.as_uri()}"], check=True)
    (wheel,) = tmp_path.glob("anystride-*-py3-none-any.whl")
    installer = [sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--quiet", "--no-index"]
    # If pip chose to replace a dependency, it would write through the link, into the environment that runs this test.
    subprocess.run([*installer, "--no-deps", "--no-compile", wheel], check=True)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    bare = {"cwd": tmp_path, "env": {"PATH": str(scripts), "HOME": str(tmp_path)}, "text": True}
    command = (
        ["python", "-c", f"{example}\nprint(anystride.__file__)"] if source == "wheel" else ["anystride", "doctor"]
    )
    assert str(tmp_path) in subprocess.check_output(command, **bare)
    if source == "git":
        subprocess.run(["python", "-c", example], check=True, **bare)


def test_importing_loads_no_compiler_and_no_kernel(python):
    script = "import sys, torch; before = set(sys.modules); import anystride; print(*set(sys.modules) - before)"
    heavy = r"triton|rich|sympy|opt_einsum|torch\._dynamo|torch\._inductor|torch\.distributed\.tensor|.*\.[cg]pu\b"
    assert [name for name in python(script).split() if re.match(heavy, name)] == []


def test_the_doctor_reports_each_family(capsys, monkeypatch):
    assert cli.main(["doctor", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("ok      on cpu") == 7
    assert all(word in printed for word in ("torch", "llvmlite", "vector target", "threads", "kernel cache", "triton"))

    operator, formula, shapes = doctor.FAMILIES["lazy"]
    broken = {
        "wrong": (lambda *x: operator(*x) * 1.01, formula, shapes),
        "raising": (lambda *_: 1 / 0, formula, shapes),
    }
    monkeypatch.setattr(doctor, "FAMILIES", broken)
    assert cli.main(["doctor", "--device", "cpu"]) == 1
    assert re.search(r"wrong +FAILED.*raising +FAILED +ZeroDivisionError", capsys.readouterr().out, re.DOTALL)


def test_the_doctor_refuses_a_device_that_is_not_there(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--device", "cuda:99"])
    assert "'cuda:99' is not a device of this machine" in capsys.readouterr().err
