"""Compile what real calls would launch, for a GPU that isn't there: `python -m tests.gpu.ahead_of_time sm_90`.

It prints a line of JSON for each kernel. Planning, specialising and shrinking are the product's own.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile

import torch
import triton

import anystride
from anystride import LazyTensor, ragged
from anystride.core import backends
from tests.gpu.absent_device import TARGETS, Driver

MATRIX_INSTRUCTION = re.compile(r"\bmma\.sync|\bwgmma\.mma_async|\bv_mfma")


def attention(new):
    bias = new(1024, 1024, 8).permute(2, 0, 1)
    yield anystride.scaled_dot_product_attention(*new(3, 4, 8, 1024, 64), bias=bias, is_causal=True, dropout_p=0.1)
    yield anystride.scaled_dot_product_attention(new(1, 32, 1, 128), *new(2, 1, 8, 8192, 128), enable_gqa=True).detach()


def programmable(new):
    """It stands apart, since captured tensors' gradients take atomics."""
    (q, k, v), table, ids = new(3, 2, 4, 512, 64), new(32, 4), torch.zeros(2, 512, dtype=torch.int32)
    yield anystride.flex_attention(
        q,
        k,
        v,
        lambda s, b, h, i, j: 20 * (s / 20).tanh() + table[((i - j).abs().float() + 1).log2().long() % 32, h],
        mask_mod=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j // 3 <= i),
    )
    times = torch.zeros(512, dtype=torch.float64)
    yield anystride.flex_attention(
        *[x.detach() for x in (q, k, v)],
        lambda s, b, h, i, j: s.expm1().log1p() % times[j] + s / times[i] ** s + (ids[b, i] << j >> i),
    )
    paging = {"key_lengths": torch.tensor([100, 9]), "block_table": torch.arange(16).view(2, 8)}
    extras = {"alibi_slopes": new(4), "sinks": new(4), "return_lse": True}
    yield ragged.varlen_attention(
        new(40, 4, 64), *new(2, 16, 16, 4, 64), torch.tensor([0, 39, 40]), None, **paging, **extras
    )[1]


def contraction(new):
    yield anystride.einsum("adb,cd->cba", new(384, 384, 384).detach(), new(96, 384)).detach()
    yield anystride.einsum("ij,ij->i", *new(2, 4096, 512)).detach()


def pair(new):
    weights = {"p_in_weight": new(256, 128), "g_in_weight": new(256, 128), "p_out_weight": new(128, 128).detach()}
    x, gate = new(1, 32, 32, 128), new(128, 128).detach()
    yield anystride.triangle_multiplicative_update(x, mask=x[..., 0] > 0, **weights, g_out_weight=gate)


def packed(new):
    offsets = torch.tensor([0, 1000, 1000, 1037, 8192])
    yield ragged.segment_matmul(new(8192, 512), offsets, new(4, 512, 512)).detach()
    yield ragged.matmul(torch.nested.nested_tensor_from_jagged(new(8192, 64).detach(), offsets), new(64, 64)).values()
    yield ragged.segment_matmul(new(100, 64).detach(), torch.tensor([0, 100]), new(1, 64, 64).detach())
    yield ragged.softmax(torch.nested.nested_tensor_from_jagged(new(8192, 64).detach(), offsets), 1)


def lazy(new):
    distances = LazyTensor(new(20000, 1, 3).detach()).sqdist(LazyTensor(new(1, 20000, 3).detach()))
    yield from ((-distances).exp() @ new(20000, columns).detach() for columns in (1, 32))
    yield from (distances.logsumexp(1), distances.argKmin(10, 1))


CALLS = {f.__name__: f for f in (attention, contraction, pair, packed, lazy)}


def compiled_by(calls, dtype):
    kernels, run = [], triton.JITFunction.run

    def new(*shape):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    triton.JITFunction.run = lambda *arguments, **keywords: kernels.append(run(*arguments, **keywords))
    try:
        with anystride.use_backend("triton"):
            for result in calls(new):
                if result.requires_grad:
                    result.backward(torch.empty_like(result))
    finally:
        triton.JITFunction.run = run
    return dict.fromkeys(kernels)


def describe(kernel):
    code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": _spilled_bytes(kernel),
        "products": "tt.dot" in kernel.asm["ttir"],
        "matrix": bool(MATRIX_INSTRUCTION.search(code)),
        "atomics": "tt.atomic" in kernel.asm["ttir"],
    }


def loops_of(kernel):
    """The opcodes of each innermost loop that multiplies matrices, in an NVIDIA kernel's machine code."""
    opcodes, labels, spans = [], {}, []
    for line in _on_cubin(kernel, triton.knobs.nvidia.nvdisasm.path, "-c").splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)(?:.*(\.L_x_\d+))?", line):
            opcodes.append(instruction[1])
            spans += [(labels[instruction[2]], len(opcodes))] if instruction[2] in labels else []
    innermost = [opcodes[a:b] for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]
    return [loop for loop in innermost if any(opcode.startswith(("HMMA", "HGMMA")) for opcode in loop)]


def _on_cubin(kernel, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([*command, file.name], text=True)


def _spilled_bytes(kernel):
    """For each thread."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", _on_cubin(kernel, triton.knobs.nvidia.cuobjdump.path, "-res-usage"))[1])


def pretend(target):
    """CPU tensors pass for the target's."""
    Driver().install().device = list(TARGETS).index(target)
    backends._against_triton = lambda *_: None
    torch.cuda.device = lambda _: contextlib.nullcontext()


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--types", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    arguments = parser.parse_args(words)
    pretend(arguments.target)
    for dtype in arguments.types:
        for name in arguments.calls:
            for kernel in compiled_by(CALLS[name], getattr(torch, dtype)):
                print(json.dumps({"type": dtype, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main()
