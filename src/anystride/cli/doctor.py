"""Print versions and settings, and check each family of operators on this machine's devices.

The exit status is 0 if every check passes, and 1 if not.
"""

import argparse
import importlib.metadata
import os
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import anystride
from anystride import scan
from anystride.core import backends

Pair = tuple[Callable[..., Tensor], Callable[..., Tensor], list[tuple[int, ...]]]
"""An operator, its plain formula, and the shapes of their operands."""


def _lazy(x: Tensor, y: Tensor) -> Tensor:
    result: Tensor = (-anystride.Vi(x).sqdist(anystride.Vj(y))).exp() @ y
    return result


def _update(x: Tensor, w: Tensor) -> Tensor:
    return anystride.triangle_multiplicative_update(
        x, p_in_weight=w, g_in_weight=w, p_out_weight=w[:, :4], g_out_weight=w
    )


def _update_formula(x: Tensor, w: Tensor) -> Tensor:
    h = torch.layer_norm(x, (8,)) @ w.T
    t = torch.einsum("ikd,jkd->ijd", *(h * h.sigmoid()).chunk(2, -1))
    return torch.layer_norm(t, (4,)) @ w[:, :4].T * h.sigmoid()


def _scan(x: Tensor, decay: Tensor, b: Tensor) -> Tensor:
    return scan.selective_scan_fn(x, x.square(), -decay.exp(), b, b)  # type: ignore[return-value]


def _scan_formula(x: Tensor, decay: Tensor, b: Tensor) -> Tensor:
    state, results = torch.zeros_like(decay), []
    for now, along in zip(x[..., None].unbind(2), b[:, None].unbind(3), strict=True):
        state = (-decay.exp() * now.square()).exp() * state + now**3 * along
        results.append((state * along).sum(-1))
    return torch.stack(results, -1)


FAMILIES: dict[str, Pair] = {
    "attention": (
        lambda q, k, bias: anystride.scaled_dot_product_attention(q, k, k, bias),
        lambda q, k, bias: (q @ k.mT / 4 + bias).softmax(-1) @ k,
        [(2, 37, 16), (2, 43, 16), (37, 43)],
    ),
    "contractions": (
        lambda a, b: anystride.einsum("adb,cd->cba", a, b),
        lambda a, b: torch.einsum("adb,cd->cba", a, b),
        [(5, 21, 7), (19, 21)],
    ),
    "dense products": (
        lambda x, w: anystride.linear(x, w, activation="silu"),
        lambda x, w: torch.nn.functional.silu(x @ w.T),
        [(37, 21), (19, 21)],
    ),
    "pair operators": (_update, _update_formula, [(9, 9, 8), (8, 8)]),
    "scans": (_scan, _scan_formula, [(2, 9, 21), (9, 5), (2, 5, 21)]),
    "ragged": (
        lambda x, w: anystride.ragged.segment_matmul(x, torch.tensor([0, 3, 40], device=x.device), w),
        lambda x, w: torch.cat([x[:3] @ w[0], x[3:] @ w[1]]),
        [(40, 17), (2, 17, 9)],
    ),
    "lazy": (_lazy, lambda x, y: (-(x[:, None] - y).square().sum(-1)).exp() @ y, [(37, 3), (43, 3)]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_device, action="append", help="such as cuda:1; the default is the CPU and the accelerator"
    )


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device of this machine: {_first_line(error)}") from None


def run(arguments: argparse.Namespace) -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = arguments.device or [torch.device("cpu"), *([accelerator] if accelerator else [])]
    for name, value in _facts(devices):
        print(f"{name:16}{value}")
    passed = True
    for device in devices:
        print(f"\nOn {device}, with transposed operands, against float64, forward and backward:")
        for name, family in FAMILIES.items():
            ok, outcome = _checked(family, device)
            print(f"  {name:16}{'ok' if ok else 'FAILED':8}{outcome}", flush=True)
            passed &= ok
    return 0 if passed else 1


def _facts(devices: list[torch.device]) -> Iterator[tuple[str, str]]:
    from anystride.jit import cache, target, threads

    yield "anystride", anystride.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in ("torch", "llvmlite", "numpy", "triton"):
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed"
    try:
        chosen = target.selected()
        checks = ", with bounds checks" if chosen.checked else ""
        yield "vector target", f"{chosen.name}{checks} (this processor runs {', '.join(target.runnable())})"
    except (RuntimeError, ValueError) as error:
        yield "vector target", str(error)
    pooled = backends.HAS_CPU_KERNELS and threads.has_pool()
    yield "threads", f"{torch.get_num_threads()}, {'in the OpenMP pool' if pooled else 'plain ones'}"
    yield "kernel cache", _cache(cache.directory)
    for name in backends.NAMES:
        obstacles = {str(x): backends.obstacle(name, x.type, x.index) for x in devices}
        usable = [device for device, reason in obstacles.items() if reason is None]
        yield f"{name}", f"runs on {', '.join(usable)}" if usable else f"unavailable: {[*obstacles.values()][-1]}"


def _cache(directory: Callable[[], os.PathLike[str]]) -> str:
    try:
        folder = os.fspath(directory())
        os.makedirs(folder, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in os.scandir(folder)]
    except (OSError, RuntimeError) as error:
        return f"not writable, so every process compiles anew: {error}"
    return f"{folder}, {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"


def _checked(family: Pair, device: torch.device) -> tuple[bool, str]:
    (operator, formula, shapes), generator = family, torch.Generator().manual_seed(0)
    exact = [torch.randn(shape[::-1], dtype=torch.float64, generator=generator) for shape in shapes]
    exact = [anystride.transpose(x).requires_grad_() for x in exact]
    expected = formula(*exact)
    grad_output = torch.randn(expected.shape, dtype=torch.float64, generator=generator)
    try:
        operands = [x.detach().to(device, torch.float32).requires_grad_() for x in exact]
        with anystride.trace() as launches, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A fallback shows in the back end's name.
            result = operator(*operands)
            found = result, *torch.autograd.grad(result, operands, grad_output.to(result))
        pairs = zip(found, (expected, *torch.autograd.grad(expected, exact, grad_output)), strict=True)
        error = torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()
    except Exception as failure:
        return False, f"{type(failure).__name__}: {_first_line(failure)}"
    return error < 1e-4, f"on {', '.join(sorted({launch.backend for launch in launches}))}, error {error:.0e}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
