"""The tilings that `--tiles` tries in place of the planned ones. The nth trial gives each kernel its nth."""

from collections.abc import Iterator

_SIDES = "rows", "columns", "warps", "stages"
_SCORES = [(128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3), (64, 128, 4, 2), (64, 32, 4, 3)]
_PROJECTIONS = [(128, 64, 8, 2), (64, 64, 4, 2), (64, 32, 4, 2), (128, 32, 8, 2), (64, 128, 4, 1), (128, 128, 8, 1)]
_PRODUCTS = [(128, 256, 8, 3), (256, 128, 8, 3), (128, 128, 4, 4), (128, 128, 8, 4), (64, 128, 4, 4), (128, 64, 4, 4)]
_CANDIDATES = {
    **dict.fromkeys(("attend", "query_gradient", "key_gradients", "bias_gradient"), _SCORES),
    **dict.fromkeys(("project", "source_gradient", "parameter_sums"), _PROJECTIONS),
    **dict.fromkeys(("contract", "packed_gemm"), _PRODUCTS),
    "total": [(128, 4, 4, 1), (128, 16, 4, 1), (64, 16, 4, 1), (32, 32, 4, 1), (16, 128, 4, 1), (32, 64, 8, 1)],
}


def trials() -> Iterator[dict[str, dict[str, int]]]:
    for tilings in zip(*_CANDIDATES.values(), strict=True):
        yield {kernel: dict(zip(_SIDES, x, strict=True)) for kernel, x in zip(_CANDIDATES, tilings, strict=True)}
