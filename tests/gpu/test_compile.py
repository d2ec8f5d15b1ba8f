"""Every kernel compiles for GPUs that need not be there, and its machine code is of the intended kind."""

import concurrent.futures
import json
import multiprocessing
import os
from collections import Counter

import pytest

from tests.gpu.absent_device import TARGETS
from tests.gpu.scripts import output_of

KERNELS = {
    *("attend", "merge_parts", "row_deltas", "query_gradient", "key_gradients", "bias_gradient"),
    *("move_panel", "contract", "project", "source_gradient", "parameter_sums", "parameter_gradients"),
    *("grouped_gemm", "packed_gemm", "softmax"),
    *("total", "product", "online_softmax", "top_k"),
}
WALKING = "attend", "query_gradient", "key_gradients"


def printed(script):
    """Run a script with no interpreter, in a process of its own. That is forked from one which has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return [json.loads(line) for line in pool.submit(output_of, script, environment).result().splitlines()]


@pytest.mark.parametrize(
    ("target", "dtype"), [*[(x, "bfloat16") for x in TARGETS], *[(x, "float32") for x in ("sm_86", "sm_90", "gfx942")]]
)
def test_every_kernel_compiles(target, dtype):
    kernels = printed(f"from tests.gpu import ahead_of_time; ahead_of_time.main({[target, '--types', dtype]})")
    assert {x["kernel"] for x in kernels} == KERNELS
    assert [x for x in kernels if x["shared"] > TARGETS[target][1] or x["atomics"]] == []
    products = [x for x in kernels if x["products"]]
    assert len({x["kernel"] for x in products}) == 12
    if dtype == "bfloat16":
        assert [x for x in products if not x["matrix"]] == []
    elif target != "gfx942":  # whose matrix unit multiplies float32 exactly
        exact = {x["kernel"] for x in products if not x["matrix"]}
        assert exact == {"contract", "grouped_gemm", "packed_gemm", "product"}


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_programmable_attention_compiles(target):
    script = f"""if True:
        import json, torch
        from tests.gpu import ahead_of_time

        ahead_of_time.pretend({target!r})
        for kernel in ahead_of_time.compiled_by(ahead_of_time.programmable, torch.bfloat16):
            print(json.dumps(ahead_of_time.describe(kernel)))
    """
    kernels = printed(script)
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
    assert printed(script) == ["contract", "attend"]


def test_a_formula_keeps_denormals():
    script = """if True:
        import json, torch, anystride
        from tests.gpu import ahead_of_time

        ahead_of_time.pretend("sm_90")
        x = anystride.Vi(torch.ones(50, 1))
        (kernel,) = ahead_of_time.compiled_by(lambda _: [(x.sqrt() + x.log()).dense()], torch.float32)
        print(json.dumps([word for word in kernel.asm["ptx"].split() if "ftz" in word or "sqrt." in word]))
    """
    assert set(*printed(script)) == {"sqrt.rn.f32"}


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
    (kernel,) = printed(script)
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
    assert {word for words in printed(script) for word in words} == {"add.rn.f32", "sub.rn.f32"}


def loops(call):
    """For each kernel of one call on sm_90 in bfloat16, with backward: a count of the opcodes in its first loop."""
    script = f"""if True:
        import collections, json, torch, anystride
        from anystride import einsum, scaled_dot_product_attention as attention
        from tests.gpu import ahead_of_time

        ahead_of_time.pretend("sm_90")
        for kernel in ahead_of_time.compiled_by(lambda new: [{call}], torch.bfloat16):
            for loop in ahead_of_time.loops_of(kernel)[:1]:
                print(json.dumps([kernel.name, collections.Counter(loop)]))
    """
    return [(name, Counter(opcodes)) for name, opcodes in printed(script)]


def count(opcodes, prefix):
    return sum(n for opcode, n in opcodes.items() if opcode.startswith(prefix))


def reads_ahead_in_vectors(opcodes):
    """Tiles come through the copies into shared memory, 16 bytes at a time. Only float32 statistics may not."""
    return opcodes["LDGSTS.E.BYPASS.128"] > 0 and not count(opcodes, ("LDG.E.U", "LDG.E.128"))


@pytest.mark.parametrize("mask", ["new(1024, 1024, 16).permute(2, 0, 1)", "new(16, 1024, 1024).mT.detach()"])
def test_a_strided_mask_is_read_ahead_in_vectors_and_softmax_is_computed_once(mask):
    found = dict(loops(f"attention(*new(3, 2, 16, 1024, 64), {mask})"))
    assert count(found["attend"], "MUFU.EX2") == 128 * 64 // 256 + 2  # for a thread's scores, and its two rows
    assert all(map(reads_ahead_in_vectors, [found["attend"]] if "mT" in mask else map(found.get, WALKING)))


@pytest.mark.parametrize("width", [24, 40, 72])
def test_heads_of_a_multiple_of_8_are_read_in_vectors(width):
    ((_, forward),) = loops(f"attention(*new(3, 2, 512, 3, {width}).detach().transpose(2, 3))")
    assert reads_ahead_in_vectors(forward)


def test_the_quick_loops_are_short_and_keep_the_matrix_unit_running():
    found = dict(loops("attention(*new(3, 4, 8, 1024, 64), is_causal=True)"))
    for opcodes in map(found.get, WALKING):
        assert opcodes.total() < 12 * count(opcodes, "MUFU.EX2") and not count(opcodes, ("FSEL", "LDL", "STL"))
        assert reads_ahead_in_vectors(opcodes) and count(opcodes, "WARPGROUP.DEPBAR") < count(opcodes, "HGMMA") / 2


@pytest.mark.parametrize(
    ("operands", "kernels"),
    [
        ("new(4, 128, 64), *new(2, 4, 8192, 64).detach()", ["query_gradient"]),
        ("new(4, 8192, 64).detach(), *new(2, 4, 128, 64)", ["key_gradients"]),
        (
            "new(2, 64, 64), new(512, 2, 64, 64).detach(), new(2, 64, 64), new(64, 64)",
            ["query_gradient", "key_gradients", "bias_gradient"],
        ),
    ],
)
def test_a_backward_of_few_programs_is_split_until_it_fills_the_device(operands, kernels):
    script = f"""if True:
        import json, torch, anystride
        from tests.gpu import absent_device, ahead_of_time

        grids = {{}}
        absent_device.Driver.launcher_cls = lambda _, __, x: lambda programs, *_: grids.update({{x.name: programs}})
        ahead_of_time.pretend("sm_90")
        ahead_of_time.compiled_by(lambda new: [anystride.scaled_dot_product_attention({operands})], torch.bfloat16)
        print(json.dumps(grids))
    """
    (grids,) = printed(script)
    assert min(grids[name] for name in kernels) >= TARGETS["sm_90"][2]


@pytest.mark.parametrize(
    "operands", ["'adb,cd->cba', new(64, 64, 64), new(96, 64)", "'dac,bcd->ba', *new(2, 64, 64, 64)"]
)
def test_both_factors_of_a_contraction_are_read_in_vectors(operands):
    found = loops(f"einsum({operands})")
    assert len(found) == 3 and all(reads_ahead_in_vectors(opcodes) for _, opcodes in found)


def test_a_repeated_launch_is_given_what_triton_would_give_it():
    script = """if True:
        import json, torch, triton, anystride
        from tests.gpu import absent_device, ahead_of_time

        def flat(x):
            if isinstance(x, tuple):
                return [z for y in x for z in flat(y)]
            return [x.data_ptr()] if hasattr(x, "data_ptr") else [x] if isinstance(x, int | float) else []

        launched, found, run = [], [], triton.JITFunction.run
        absent_device.Driver.launcher_cls = lambda *_: lambda *call: launched.append(flat(call[:3] + call[9:]))
        triton.JITFunction.run = lambda *call, **options: found.append(1) or run(*call, **options)
        ahead_of_time.pretend("sm_90")
        memory, out = torch.empty(9000), torch.empty(64, 32)
        for start, length in ((0, 64), (2048, 64), (2048, 64), (2049, 64), (2048, 48)):
            if len(launched) == 2:
                anystride.runtime.program.forget()
            anystride.einsum("ij->ji", memory[start:][: 32 * length].view(32, -1), out=out[:length], backend="triton")
            print(json.dumps([len(found), launched[-1]]))
    """
    counts, (first, replayed, fresh, *_) = zip(*printed(script), strict=True)
    assert counts == (1, 1, 2, 3, 4) and first != replayed == fresh
