"""How work is divided: checked on plans alone at full size, and by running with small budgets."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from anystride.attention.cpu import plan, tiling
from anystride.attention.problem import Settings, result_layouts
from anystride.attention.space import KEYS, QUERIES, space_of
from anystride.core import division
from anystride.core.layouts import Layout, dense_strides
from anystride.jit import kernel
from anystride.jit.scratch import LIMIT_PER_THREAD
from anystride.runtime.program import forget
from tests.attention.cases import check, qkv, randn

PROGRAM_WORK = 16 * 10**9


@contextlib.contextmanager
def small_budgets(size):
    """Make a small problem take the routes of a large one: many programs, splits, boxes, sweeps and slices."""

    with (
        mock.patch.multiple(plan, PARTIAL_BYTES=size, _SPLIT_WORK=1),
        mock.patch.object(division, "THREAD_WORK", 1),
        mock.patch.object(tiling, "SCRATCH_BYTES", max(10 * size, 100_000)),
        mock.patch.object(kernel, "_SLICE", 200_000),
    ):
        forget()
        try:
            yield
        finally:
            forget()


def sweeps(query, key, bias=None, order=None, dtype=torch.float32, threads=2, right=None):
    """The forward sweep and the backward ones."""
    layouts = {name: Layout(x, dense_strides(x), dtype) for name, x in (("query", query), ("key", key), ("value", key))}
    if bias:
        layouts["bias"] = Layout(bias, dense_strides(bias, order), dtype)
    gradients = {f"grad_{name}": layout for name, layout in layouts.items()}
    settings = Settings(None, None, None, right, 0.0, dtype, "cpu")
    result, statistics = result_layouts(list(layouts.values()), settings)
    forward = layouts | {"result": result, "statistics": statistics}

    def planned(layouts):
        dtypes = {name: layout.dtype for name, layout in layouts.items()}
        with mock.patch.object(plan, "slice_work", lambda _: PROGRAM_WORK):
            return plan.plan_sweeps(space_of(layouts, settings), dtypes, torch.float32, threads)

    return *planned(forward), planned(forward | gradients | {"grad_result": result})


PROBLEMS = {
    "many heads": ((1, 16, 2048, 64), (1, 16, 2048, 64)),
    "one head": ((8192, 64), (8192, 64)),
    "one very long head": ((300_000, 128), (300_000, 128)),
    "one query": ((1, 128), (1_000_000, 128)),
    "few keys": ((1_000_000, 64), (77, 64)),
    "groups": ((1, 32, 32_768, 128), (1, 8, 32_768, 128)),
    "wide": ((1, 128, 4096, 576), (1, 1, 4096, 576)),
    "bias shared by rows": ((1, 768, 4, 768, 32), (1, 768, 4, 768, 32), (1, 1, 4, 768, 768)),
    "large shared bias": ((4, 8, 8192, 64), (4, 8, 8192, 64), (1, 8, 8192, 8192)),
    "heads innermost": ((1, 6, 4096, 64), (1, 6, 4096, 64), (1, 6, 4096, 4096), (0, 2, 3, 1)),
    "many tiny batches": ((100_000, 3, 8), (100_000, 5, 8)),
}


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_plans_fill_the_threads_within_budget(problem, dtype, threads):
    forward, backward = sweeps(*PROBLEMS[problem], dtype=dtype, threads=threads)
    assert sorted(name for sweep in backward for name in sweep.outputs) == sorted(
        name for name in backward[0].space.operands if name.startswith("grad_") and name != "grad_result"
    )
    for sweep in (forward, *backward):
        assert sweep.tasks >= 0.7 * threads and sweep.program_work <= PROGRAM_WORK
        tiles = sum(shape.size(torch.float32) for shape in tiling.scratch_shapes(sweep.tiling, sweep.space).values())
        boxes = list(sweep.boxes(torch.float32))
        assert sum(math.prod(box.sizes) for box in boxes) == math.prod(sweep.space.sizes)
        assert all(tiles + 4 * sweep.partial_elements(box.sizes) / threads <= LIMIT_PER_THREAD for box in boxes)


@pytest.mark.parametrize("problem", ["many heads", "one head", "few keys", "bias shared by rows", "heads innermost"])
def test_common_problems_take_one_backward_sweep(problem):
    assert len(sweeps(*PROBLEMS[problem])[1]) == 1


def test_cells_stay_short_under_causality():
    forward, backward = sweeps((2, 65_536, 64), (2, 1_000_000, 64), right=0)
    assert all(sweep.program_work <= PROGRAM_WORK for sweep in (forward, *backward))


def test_heads_that_share_cache_lines_are_taken_together():
    assert sweeps(*PROBLEMS["heads innermost"])[0].tiling.group == 6


def test_heads_of_a_group_take_the_place_of_a_single_query():
    assert sweeps((1, 32, 1, 64), (1, 8, 8192, 64))[0].space.sizes[QUERIES] == 4


def test_the_keys_of_a_single_query_are_dealt_out():
    forward, _ = sweeps(*PROBLEMS["one query"], threads=4)
    assert (forward.split_axis, forward.num_splits) == (KEYS, 4)


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("budget", [3_000, 3_000_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_route_gives_the_same_answer(dtype, budget, threads):
    torch.set_num_threads(threads)
    with small_budgets(budget):
        check(qkv((), 150, 170, dtype=dtype), is_causal=True, dropout_p=0.2)
        check(qkv((), 2, 900, dtype=dtype) | {"attn_mask": torch.arange(900) > torch.tensor([[500], [900]])})
        check(
            qkv((5, 4), 70, 90, dtype=dtype, key_batch=(1, 2)) | {"bias": randn(70, 90, dtype=dtype)}, enable_gqa=True
        )
