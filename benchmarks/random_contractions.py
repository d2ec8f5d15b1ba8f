"""Contractions drawn at random: three tensors of ranks 2 to 7, each with its axes in a random order."""

import math
import os
import random
import string

from benchmarks.contraction import contraction_row
from benchmarks.rows import Family, Row

_COUNT = 60
_HOLDERS = {"02": 3, "12": 3, "01": 3, "012": 1}  # the tensors that have a label, and how often that is drawn
_ELEMENTS, _WORK = (1e4, 1.6e7), (1e6, 2e9)  # of the largest tensor, and multiply-adds


def draw(rng: random.Random) -> tuple[str, dict[str, int]]:
    """An equation with a sum and a free label in each operand, and its sizes."""
    while True:
        holders = ["02", "12", "01", *rng.choices(list(_HOLDERS), list(_HOLDERS.values()), k=rng.randint(0, 7))]
        terms = [[label for label, x in zip(string.ascii_lowercase, holders, strict=False) if n in x] for n in "012"]
        longest = 2 ** rng.uniform(2, 11)
        labels = string.ascii_lowercase[: len(holders)]
        sizes = {label: round(2 * (longest / 2) ** rng.random() ** 0.5) for label in labels}
        largest, work = max(math.prod(map(sizes.__getitem__, term)) for term in terms), math.prod(sizes.values())
        if max(map(len, terms)) <= 7 and _ELEMENTS[0] <= largest <= _ELEMENTS[1] and _WORK[0] <= work <= _WORK[1]:
            return "{},{}->{}".format(*["".join(rng.sample(term, len(term))) for term in terms]), sizes


def _row(equation: str, sizes: dict[str, int]) -> Row:
    name = f"{equation}, {' '.join(str(size) for _, size in sorted(sizes.items()))}"
    return contraction_row(name, equation, sizes, backward=False, taxed=False, speedup=0.95)


_RNG = random.Random(int(os.environ.get("SEED", "0")))
FAMILY = Family(rows=[_row(*draw(_RNG)) for _ in range(_COUNT)], summarised=True)
