"""Time the Triton back end on a GPU, in bfloat16 and with backward: `python -m benchmarks.gpu`.

It needs PyTorch and Triton alone. Each row is printed as it ends, so a run that is cut short keeps what it has.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import grouped_mm, pad, scaled_dot_product_attention

import anystride
from anystride import LazyTensor, ragged
from benchmarks import pair
from benchmarks.rows import Operands, Operator

DISAGREES = "ITS VALUES DIFFER FROM OURS"


class Row(NamedTuple):
    name: str
    operands: Operands
    ours: Operator
    peers: Mapping[str, Operator]
    target: float
    """Against the fastest peer."""


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def _with_compiled(formula: Operator) -> dict[str, Operator]:
    return {"eager": formula, "compiled": torch.compile(formula, dynamic=False)}


def _flex(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor) -> Tensor:
    return flex_attention(query, key, value, lambda score, _, h, i, j: score + attn_mask[0, h, i, j])


def _attention_rows(shrink: int) -> Iterator[Row]:
    length, ours = 4096 // shrink, anystride.scaled_dot_product_attention
    for width in (64, 128):
        qkv = {name: _randn(4, 16, length, width) for name in ("query", "key", "value")}
        for name, options in (("Plain", {}), ("Causal", {"is_causal": True})):
            peers = {"fused": partial(scaled_dot_product_attention, **options)}
            yield Row(f"{name} attention, width {width}", qkv, partial(ours, **options), peers, 0.8)
    qkv = {name: _randn(4, 16, length, 64) for name in qkv}
    for name, mask in (
        ("Transposed mask", _randn(1, 16, length, length).detach().mT),
        ("Learned mask, heads innermost", _randn(1, length, length, 16).detach().movedim(-1, 1).requires_grad_()),
    ):
        peers = _with_compiled(lambda **x: scaled_dot_product_attention(**x))
        peers["copied first"] = lambda **x: scaled_dot_product_attention(**{n: y.contiguous() for n, y in x.items()})
        peers["flex_attention"] = torch.compile(_flex, dynamic=False)
        yield Row(name, qkv | {"attn_mask": mask}, ours, peers, 2)


def _pair_rows(shrink: int) -> Iterator[Row]:
    for row in (
        pair.pair_bias_row(1024 // shrink, 32, 2),
        pair.triangle_attention_row(512 // shrink),
        pair.update_row(512 // shrink),
    ):
        operands = row.operands()
        halves = {name: x.detach().bfloat16().requires_grad_() for name, x in operands.items() if name != "mask"}
        yield Row(row.name, operands | halves, row.ours, row.peers, 2)


def _other_rows(shrink: int) -> Iterator[Row]:
    n = 384 // shrink
    for equation, shapes in (("adb,cd->cba", [(n, n, n), (96, n)]), ("dac,bcd->ba", [(n, n, n)] * 2)):
        operands = {"a": _randn(*shapes[0]), "b": _randn(*shapes[1])}
        ours, theirs = (lambda a, b, f=f, e=equation: f(e, a, b) for f in (anystride.einsum, torch.einsum))
        yield Row(equation, operands, ours, {"eager": theirs}, 0.95)

    lengths = 16 * (1 + (128 // shrink * torch.rand(64) ** 2).long())  # `grouped_mm` needs aligned groups.
    offsets, ends, total = pad(lengths.cumsum(0), (1, 0)), lengths.cumsum(0).int(), int(lengths.sum())
    known, width = {"min_seqlen": int(lengths.min()), "max_seqlen": int(lengths.max())}, 1024 // shrink
    operands = {"x": _randn(total, width), "w": _randn(64, width, width)}
    peers: dict[str, Operator] = {
        "grouped_mm": lambda x, w: grouped_mm(x, w, offs=ends),
        "jagged bmm": lambda x, w: nested_tensor_from_jagged(x, offsets, **known).bmm(w).values(),
    }
    yield Row("Ragged product", operands, lambda x, w: ragged.segment_matmul(x, offsets, w), peers, 0.95)

    def jagged_attention(**x: Tensor) -> Tensor:
        nested = (nested_tensor_from_jagged(y, offsets, **known).transpose(1, 2) for y in x.values())
        return scaled_dot_product_attention(*nested).transpose(1, 2).values()

    ours = partial(ragged.varlen_attention, q_offsets=offsets, k_offsets=offsets)
    yield Row("Ragged attention", {x: _randn(total, 8, 64) for x in "qkv"}, ours, {"jagged": jagged_attention}, 0.95)

    def gaussian(lazy: Callable[[Tensor], Any], x: Tensor, y: Tensor, b: Tensor) -> Tensor:
        squares = (lazy(x[:, None]) - lazy(y[None])) ** 2
        distances = squares.sum(-1) if lazy is LazyTensor else squares.sum(-1, keepdim=True)
        return ((-distances).exp() * lazy(b[None])).sum(1)

    operands = {name: _randn(20_000 // shrink, 1 if name == "b" else 3) for name in "xyb"}
    peers = _with_compiled(lambda **x: gaussian(lambda y: y, **x))
    yield Row("Gaussian kernel product", operands, partial(gaussian, LazyTensor), peers, 0.95)


def _seconds(run: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def measure(row: Row, rounds: int) -> dict[str, Any]:
    """Contestants alternate. A peer that cannot run, or that disagrees with ours, is left out with the reason."""
    with torch.no_grad():
        gradient = torch.randn_like(row.ours(**row.operands))

    def step(operator: Operator) -> list[Tensor]:
        result = operator(**row.operands)
        wanted = [x for x in row.operands.values() if x.requires_grad]
        return [result, *torch.autograd.grad(result, wanted, gradient)]

    found, runs, absent = step(row.ours), {"ours": partial(step, row.ours)}, {}
    for how, peer in row.peers.items():
        try:
            theirs = step(peer)
        except (RuntimeError, NotImplementedError) as error:
            absent[how] = str(error).splitlines()[0]
            continue
        scale = max(x.float().norm() for x in theirs)  # Some gradients are sums that cancel to nothing.
        if not all(
            (a - b).float().norm() <= 0.05 * b.float().norm() + 2e-3 * scale for a, b in zip(found, theirs, strict=True)
        ):
            absent[how] = DISAGREES
            continue
        runs[how] = partial(step, peer)
    times: dict[str, list[float]] = {how: [] for how in runs}
    repeats = {how: max(1, int(0.02 / _seconds(run, 1))) for how, run in runs.items()}
    for _ in range(rounds):
        for how, run in runs.items():
            times[how].append(_seconds(run, repeats[how]))
    ours = times.pop("ours")
    speedups = {how: median(a / b for a, b in zip(x, ours, strict=True)) for how, x in times.items()}
    return {"row": row.name, "seconds": median(ours), "speedups": speedups, "absent": absent, "target": row.target}


def rows(shrink: int = 1) -> Iterator[Row]:
    for family in (_attention_rows, _pair_rows, _other_rows):
        yield from family(shrink)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", default="", metavar="TEXT", help="only the rows whose names contain this")
    parser.add_argument("--rounds", type=int, default=7, help="how often the contestants alternate")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.set_default_device("cuda")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
    for row in (row for row in rows() if arguments.rows.lower() in row.name.lower()):
        with anystride.use_backend("triton"):
            results["rows"].append(figures := measure(row, arguments.rounds))
        against = [f"{x:.2f}× {how}" for how, x in figures["speedups"].items()]
        against += [f"no {how} ({why})" for how, why in figures["absent"].items()]
        print(f"{row.name}: {figures['seconds'] * 1e3:.2f} ms; {', '.join(against)}; target {row.target}×", flush=True)
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    if any(DISAGREES in row["absent"].values() for row in results["rows"]):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
