"""A stand-in for Triton's driver, so that launches are specialised, compiled and fitted as on a GPU, and never run."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024, 108),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024, 82),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024, 128),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024, 170),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024, 132),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024, 304),
}
"""With the bytes of shared memory that a program may have, and the number of processors."""


class Driver:
    """Device n is target n."""

    def __init__(self):
        self.device = 0
        self.utils = SimpleNamespace(
            get_device_properties=self.properties,
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda _: None,
        )

    def install(self):
        triton.runtime.driver.set_active(self)
        return self

    def properties(self, device):
        _, shared, processors = list(TARGETS.values())[device]
        return {"max_shared_mem": shared, "multiprocessor_count": processors}

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return list(TARGETS.values())[self.device][0]

    def launcher_cls(self, source, metadata):
        return lambda *_: None
