"""Grouping points into clusters, and making block-sparse `ranges` of the pairs of clusters that matter."""

import functools
from typing import Any

import torch
from torch import Tensor

from anystride.core.operands import INTEGERS, compute_type, summing_type


def grid_cluster(x: Tensor, size: Any) -> Tensor:
    """For points of (M, D), labels 0, 1, ... that number the occupied cells of a grid from their least corner."""
    if not len(x):
        return x.new_zeros(0, dtype=torch.int32)
    # Integer points may lie on a grid of any size, and half dtypes cannot count the cells.
    dtype = compute_type(x.dtype) if x.is_floating_point() else torch.float64
    points = x.detach().to(dtype if x.is_floating_point() else torch.int64)
    cells = ((points - points.amin(0)).to(dtype) / torch.as_tensor(size, dtype=dtype, device=x.device)).floor().long()
    labels = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    for column in cells.unbind(1):  # Ranking after each axis keeps the numbers small, whatever the grid.
        labels = (labels * len(x) + column.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
    return labels.int()


def sort_clusters(x: Any, lab: Tensor) -> tuple[Any, Tensor]:
    """A tensor, or several, and the labels, with each cluster's points together."""
    labels, order = lab.flatten().sort(stable=True)
    return type(x)([y[order] for y in x]) if isinstance(x, tuple | list) else x[order], labels


def cluster_ranges(lab: Tensor, Nlab: Tensor | None = None) -> Tensor:
    """Where each cluster starts and ends once the points are sorted. `Nlab` has their sizes, if they are known."""
    counts = (lab.bincount() if Nlab is None else Nlab).long()
    return torch.stack([counts.cumsum(0) - counts, counts.cumsum(0)], 1)


def cluster_centroids(
    x: Tensor, lab: Tensor, Nlab: Tensor | None = None, weights: Tensor | None = None, weights_c: Tensor | None = None
) -> Tensor:
    weights = x.new_ones(len(x)) if weights is None else weights.flatten()
    totals = _by_cluster(weights, lab) if weights_c is None else weights_c.flatten()
    return _centroids(x, lab, weights, totals, [y.dtype for y in (weights, weights_c) if y is not None])


def cluster_ranges_centroids(
    x: Tensor, lab: Tensor, weights: Tensor | None = None, min_weight: float = 1e-9
) -> tuple[Tensor, Tensor, Tensor]:
    """Each cluster's range, centroid and total weight."""
    dtype = x.dtype if weights is None else torch.result_type(weights, min_weight)
    weights = x.new_ones(len(x)) if weights is None else _widened(weights.flatten()).clamp(min=min_weight)
    totals = _by_cluster(weights, lab)
    centroids = _centroids(x, lab, weights, totals, [dtype])
    return cluster_ranges(lab), centroids, totals if dtype in INTEGERS else totals.to(dtype)


def from_matrix(ranges_i: Tensor, ranges_j: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
    """The six arrays for the pairs of clusters where a matrix is true."""
    if tuple(keep.shape) != (len(ranges_i), len(ranges_j)):
        raise ValueError(f"keep has shape {tuple(keep.shape)}, but {(len(ranges_i), len(ranges_j))} is expected")
    sides = (ranges_i, ranges_j, keep.bool()), (ranges_j, ranges_i, keep.bool().T)
    return tuple(y for own, met, kept in sides for y in (own, kept.sum(1).cumsum(0), met[kept.nonzero()[:, 1]]))


def _centroids(x: Tensor, lab: Tensor, weights: Tensor, totals: Tensor, dtypes: list[torch.dtype]) -> Tensor:
    """In the dtype of a quotient of x and tensors of these dtypes. Only the last step rounds to that."""
    centroids = _by_cluster(_widened(x) * _widened(weights)[:, None], lab) / totals[:, None]
    dtype = functools.reduce(torch.promote_types, dtypes, x.dtype)
    return centroids if dtype in INTEGERS else centroids.to(dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.int64 if x.dtype in INTEGERS else summing_type(x))


def _by_cluster(x: Tensor, lab: Tensor) -> Tensor:
    terms, count = _widened(x), int(lab.max()) + 1 if len(lab) else 0
    return terms.new_zeros(count, *x.shape[1:]).index_add(0, lab.flatten().long(), terms)
