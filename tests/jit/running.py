"""Running small kernels on tensors."""

from anystride.jit import Added, Grid
from anystride.runtime.program import run_once


def run(kernel, dtype, inputs, outputs, adds=False, **arguments):
    """Run one program. Each tensor, of up to three axes, is an operand."""

    def plan_launch(plan, buffers):
        named = zip(inputs | outputs, buffers, strict=True)
        operands = {name: Added(x) if adds and name in outputs else x for name, x in named}
        kernel.launch(plan, Grid(), dtype, 1, **operands, **arguments)

    run_once(plan_launch, list((inputs | outputs).values()))
