"""Running small kernels on tensors."""

from anystride.core.layouts import layout_of, padded
from anystride.jit.launch import Counter, Grid, Launch, Placement
from anystride.jit.target import selected


def run(kernel, dtype, inputs, outputs, adds=False, **arguments):
    """Run one cell. Each tensor, of up to three axes, is an operand."""
    tensors = inputs | outputs
    for position, (name, tensor) in enumerate(tensors.items()):
        layout = layout_of(tensor)
        place = position, layout.dtype, layout.extent, Counter(0, ()), padded(layout.strides, 3, 0)
        arguments[name] = Placement(*place, layout.negated, written=name in outputs, adds=adds)
    Launch(kernel, dtype, selected(), Grid((), (), 1, 1), arguments)(*tensors.values())
