"""The code in the docs runs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCKS = {
    f"{page.name}-{number}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name, tmp_path, python):
    script = tmp_path / "block.py"
    script.write_text(BLOCKS[name], "utf-8")
    if "compat.install" in BLOCKS[name]:  # A stand-in would change what later tests import.
        assert python(f"import runpy; print('torch' in runpy.run_path({str(script)!r}))") == "True"
    else:
        assert {"torch", "np"} & runpy.run_path(str(script)).keys()


def test_the_demo_without_a_network(python, tmp_path):
    script = f"""
        import runpy, sys
        sys.argv[1:] = ["--tokens", "96"]
        runpy.run_path({str(ROOT / "examples" / "long_text.py")!r}, run_name="__main__")
    """
    printed = python(script, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "random weights" in printed and "48 launches on cpu, 0 bytes copied" in printed
    assert float(re.search(r"agree to (\S+)", printed)[1]) < 1e-3


def test_the_chat_demo_without_a_network(python, tmp_path):
    script = f"""
        import runpy, sys, anystride
        sys.argv[1:] = ["Hello", "--tokens", "3"]
        with anystride.trace() as launches:
            runpy.run_path({str(ROOT / "examples" / "chat.py")!r}, run_name="__main__")
        print(*sorted({{f"{{launch.op}}:{{launch.backend}}" for launch in launches}}))
    """
    printed = python(script, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "random weights" in printed and printed.count("tokens a second") == 3
    assert printed.endswith("attention:cpu gated_mlp:cpu linear:cpu norm:cpu")


def test_the_founding_cases_agree_with_stock_pytorch(python):
    script = f"import runpy; print(runpy.run_path({str(ROOT / 'examples' / 'founding_cases.py')!r})['main'](rounds=1))"
    printed = python(script, ANYSTRIDE_DEBUG="0")
    assert printed.count("launches on cpu, 0 bytes copied") == 5 and float(printed.split()[-1]) < 1e-4


def test_the_spin_chain_finds_its_ground_state():
    found, exact = runpy.run_path(str(ROOT / "examples" / "spin_chain.py"))["main"]()
    assert exact == pytest.approx(-3.37493260) and exact <= found < exact + 1e-3


def test_the_experts_learn_though_some_are_empty():
    history = runpy.run_path(str(ROOT / "examples" / "experts.py"))["main"]()
    assert history[-1][0] < history[0][0] / 10 and all(empty for _, empty in history)


def test_a_learned_score_change_finds_the_distance():
    loss, distances = runpy.run_path(str(ROOT / "examples" / "learned_positions.py"))["main"]()
    assert loss < 0.1 and 7 in distances


def test_the_delta_rule_learns_to_recall():
    assert runpy.run_path(str(ROOT / "examples" / "recall.py"))["main"]() > 0.9


def test_the_lazy_examples(tmp_path):
    def main(name):
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]

    assert main("kernel_regression")(500) < 0.06 and main("neighbours")(5000, 500) > 0.85
    losses = main("gradient_flow")(tmp_path / "flow.png", 200)
    assert losses[-1] < losses[0] / 100 and (tmp_path / "flow.png").stat().st_size
