"""From a planning function to calls that cost microseconds, whatever their sizes."""

from anystride.core import backends
from anystride.jit.compiler import link_failure
from anystride.runtime.program import Program

__all__ = ["Program"]

if backends.HAS_CPU_KERNELS and (_failure := link_failure()):
    backends.disable_kernels(_failure)
