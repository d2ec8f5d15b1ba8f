"""Every kernel compiles for three GPUs that need not be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.absent_device import TARGETS

KERNELS = {
    *("attend", "merge_parts", "row_deltas", "query_gradient", "key_gradients", "bias_gradient"),
    *("contract", "project", "source_gradient", "parameter_sums", "grouped_gemm", "softmax"),
    *("total", "product", "online_softmax", "top_k"),
}


def printed(*arguments):
    environment, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[2]
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, dtype):
    kernels = printed("-m", "tests.gpu.ahead_of_time", target, "--types", dtype)
    assert {x["kernel"] for x in kernels} == KERNELS
    assert [x for x in kernels if x["shared"] > TARGETS[target][1] or x["atomics"]] == []
    products = [x for x in kernels if x["products"]]
    assert len({x["kernel"] for x in products}) == 11
    if dtype == "bfloat16":
        assert [x for x in products if not x["matrix"]] == []
    elif target != "gfx942":  # whose matrix unit multiplies float32 exactly
        assert [x for x in products if x["matrix"]] == []


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_programmable_attention_compiles(target):
    script = f"""if True:
        import json, torch
        from tests.gpu import ahead_of_time

        ahead_of_time.pretend({target!r})
        for kernel in ahead_of_time.compiled_by(ahead_of_time.programmable, torch.bfloat16):
            print(json.dumps(ahead_of_time.describe(kernel)))
    """
    kernels = printed("-c", script)
    assert {x["kernel"] for x in kernels} >= {"attend", "row_deltas", "query_gradient", "key_gradients"}
    assert all(x["matrix"] == x["products"] and x["atomics"] == (x["kernel"] == "query_gradient") for x in kernels)


def test_float64_beside_narrower_operands_compiles():
    script = """if True:
        import json, torch, anystride
        from tests.gpu import ahead_of_time

        def calls(new):
            x, mask = new(2, 16, 16).detach(), torch.ones(16, 16, dtype=torch.bool)
            yield anystride.einsum("abc,cd->dba", x.mT.half(), x[0])
            yield anystride.scaled_dot_product_attention(x, x, x, mask)

        ahead_of_time.pretend("sm_90")
        for kernel in ahead_of_time.compiled_by(calls, torch.float64):
            print(json.dumps(kernel.name))
    """
    assert printed("-c", script) == ["contract", "attend"]


def test_a_formula_keeps_denormals():
    script = """if True:
        import json, torch, anystride
        from tests.gpu import ahead_of_time

        ahead_of_time.pretend("sm_90")
        x = anystride.Vi(torch.ones(50, 1))
        (kernel,) = ahead_of_time.compiled_by(lambda _: [(x.sqrt() + x.log()).dense()], torch.float32)
        print(json.dumps([word for word in kernel.asm["ptx"].split() if "ftz" in word or "sqrt." in word]))
    """
    assert set(*printed("-c", script)) == {"sqrt.rn.f32"}


def test_tf32_is_obeyed_and_a_launch_shrinks_until_it_fits():
    script = """if True:
        import json, torch, anystride
        from anystride.gpu.tiling import Tiling
        from tests.gpu import absent_device, ahead_of_time

        absent_device.TARGETS["sm_80"] = absent_device.TARGETS["sm_80"][0], 40_000, 1
        Tiling.within = lambda tiling, *_: tiling
        ahead_of_time.pretend("sm_80")
        torch.backends.cuda.matmul.allow_tf32 = True
        calls = lambda new: [anystride.einsum("adb,cd->cba", new(64, 64, 64), new(128, 64)).detach()]
        print(json.dumps(ahead_of_time.describe(*ahead_of_time.compiled_by(calls, torch.float32))))
    """
    (kernel,) = printed("-c", script)
    assert kernel["matrix"] and 0 < kernel["shared"] <= 40_000


def test_no_product_may_be_fused_with_a_sum_and_long_sums_compile():
    """The assembler may fuse a multiplication only if it names no rounding. The library's own are inside exp."""
    script = """if True:
        import json, re, torch, anystride
        from anystride.gpu import machine
        from tests.gpu import ahead_of_time

        def calls(new):
            yield anystride.scaled_dot_product_attention(*new(3, 2, 64, 16), new(64, 64))
            yield (anystride.Vi(new(64, 1)) * anystride.Vj(new(64, 1))).logsumexp(1)

        ahead_of_time.pretend("sm_90")
        machine._CHAIN = 0
        for kernel in ahead_of_time.compiled_by(calls, torch.float32):
            print(json.dumps(re.findall(r"\\b(?:add|sub)(?:\\.rn)?\\.f32", kernel.asm["ptx"])))
    """
    assert {word for words in printed("-c", script) for word in words} == {"add.rn.f32", "sub.rn.f32"}
