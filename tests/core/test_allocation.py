import torch

from anystride.core.allocation import Arena


def test_an_arena_serves_any_type_whatever_it_held_before():
    arena = Arena()
    for count, dtype in ((1001, torch.float32), (7, torch.complex128), (3, torch.float64), (999, torch.complex64)):
        array = arena.array(count, dtype)
        assert (array.shape, array.dtype, array.data_ptr() % 64) == ((count,), dtype, 0)
