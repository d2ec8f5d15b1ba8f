"""The CPU compiler: a small kernel language on llvmlite.

A kernel is a Python function that is run once, to write LLVM vector code. Python's own loops and conditions unroll
as it runs; `loop`, `when`, `cases` and `Var` exist at run time. LLVM is spoken only inside this package.
"""

from anystride.jit.control import Var, cases, loop, repeat, unravel, when
from anystride.jit.elementary import exp_nonpositive, finite_max, sigmoid, softmax_step, sqrt, tanh
from anystride.jit.function import computed_in
from anystride.jit.gemm import gemm
from anystride.jit.grid import Grid, at_most
from anystride.jit.kernel import Kernel
from anystride.jit.lanes import fold, sum_lanes
from anystride.jit.operands import Operand
from anystride.jit.parameters import (
    Added,
    Coordinate,
    Direct,
    Flag,
    Float,
    Input,
    Inputs,
    Int,
    MaybeCached,
    MaybeDirect,
    MaybeInput,
    MaybeOutput,
    Output,
    Table,
    Tile,
)
from anystride.jit.prefetch import Lines
from anystride.jit.routine import Routine
from anystride.jit.scratch import Scratch
from anystride.jit.summation import carry
from anystride.jit.tiles import accumulators, fill, multiply, rescale, vectors_of
from anystride.jit.values import (
    Index,
    Number,
    Value,
    any_lane,
    clamp,
    constant,
    first_lanes,
    lane_numbers,
    lift,
    maximum,
    minimum,
    where,
)
from anystride.jit.views import View, local

__all__ = [
    "Added",
    "Coordinate",
    "Direct",
    "Flag",
    "Float",
    "Grid",
    "Index",
    "Input",
    "Inputs",
    "Int",
    "Kernel",
    "Lines",
    "MaybeCached",
    "MaybeDirect",
    "MaybeInput",
    "MaybeOutput",
    "Number",
    "Operand",
    "Output",
    "Routine",
    "Scratch",
    "Table",
    "Tile",
    "Value",
    "Var",
    "View",
    "accumulators",
    "any_lane",
    "at_most",
    "carry",
    "cases",
    "clamp",
    "computed_in",
    "constant",
    "exp_nonpositive",
    "fill",
    "finite_max",
    "first_lanes",
    "fold",
    "gemm",
    "lane_numbers",
    "lift",
    "local",
    "loop",
    "maximum",
    "minimum",
    "multiply",
    "repeat",
    "rescale",
    "sigmoid",
    "softmax_step",
    "sqrt",
    "sum_lanes",
    "tanh",
    "unravel",
    "vectors_of",
    "when",
    "where",
]
