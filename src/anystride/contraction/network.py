"""A network of many tensors, as a sequence of contractions of one or two."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from anystride.contraction.notation import Network, tally
from anystride.contraction.problem import Labels, label_sizes
from anystride.core.layouts import Shape
from anystride.core.operands import is_integer
from anystride.core.operators import evaluated_while_compiling
from anystride.core.symbolic import bucket
from anystride.core.versions import size_hint

Path: TypeAlias = tuple[tuple[int, ...], ...]
"""As in opt_einsum: each entry names positions in the list of tensors left, whose product goes to its end."""

_SCRATCH_ELEMENTS = 1 << 19
_PATH_BITS = 3  # The order is chosen for sizes that are rounded up by at most a quarter.


class Step(NamedTuple):
    """Tensors are numbered from the operands on, and each step's result takes the next number."""

    tensors: tuple[int, ...]
    operands: tuple[Labels, ...]
    shapes: tuple[Shape, ...]
    result: Labels
    shape: Shape

    @property
    def work(self) -> int:
        """In multiply-adds."""
        return math.prod(label_sizes(list(zip(self.operands, self.shapes, strict=True))).values())


def find_path(network: Network, sizes: Mapping[int, int], optimize: Any) -> Path:
    count = len(network.operands)
    if isinstance(optimize, list | tuple):
        return _checked(optimize, count)
    if optimize is False or optimize is None or (count <= 2 and optimize in ("auto", True)):
        return (tuple(range(count)),)
    if not isinstance(optimize, str | bool) and not callable(optimize):
        raise TypeError(f"optimize is {optimize!r}, but a strategy's name, a path or a path finder is expected")
    hints = [(label, size_hint(size)) for label, size in sizes.items() if count > 2]
    # A user's own finder sees the true sizes, by which it may look up an order that it has stored.
    known = tuple([(label, int(n) if callable(optimize) else max(bucket(n, _PATH_BITS), 1)) for label, n in hints])
    return _checked(_search(network.operands, network.result, known, "auto" if optimize is True else optimize), count)


@evaluated_while_compiling
def _search(operands: tuple[Labels, ...], result: Labels, sizes: tuple[tuple[int, int], ...], strategy: Any) -> Path:
    import opt_einsum

    if isinstance(strategy, str):
        try:
            strategy = opt_einsum.paths.get_path_fn(strategy)
        except KeyError:
            raise ValueError(f"optimize is {strategy!r}, but one of opt_einsum's strategies is expected") from None
    if len(operands) <= 2:
        return (tuple(range(len(operands))),)
    symbol = opt_einsum.get_symbol
    sets = [frozenset(map(symbol, labels)) for labels in (*operands, result)]
    path = strategy(sets[:-1], sets[-1], {symbol(label): size for label, size in sizes}, None)
    return tuple(tuple(map(int, entry)) for entry in path)


def _checked(path: Sequence[Any], count: int) -> Path:
    entries = [entry for entry in path if not (isinstance(entry, str) and entry == "einsum_path")]  # NumPy's marker
    for entry in entries:
        listed = isinstance(entry, list | tuple) and all(map(is_integer, entry))
        if not listed or not 0 < len(entry) == len({n for n in entry if 0 <= n < count}):
            raise ValueError(f"optimize has the step {entry!r}, but distinct positions below {count} are expected")
        count -= len(entry) - 1
    if count != 1:
        raise ValueError(f"optimize is a path that leaves {count} tensors, but one that leaves 1 is expected")
    return tuple([tuple(entry) for entry in entries]) or ((0,),)


def path_by_labels(network: Network, summed: Labels) -> Path:
    """Join the two holders of each label in turn, and then whatever is left unconnected."""
    left, path = [set(labels) for labels in network.operands], []
    for label in summed:
        holders = tuple([position for position, labels in enumerate(left) if label in labels])
        if len(holders) == 2:
            path.append(holders)
            left.append(left.pop(holders[1]) | left.pop(holders[0]))
    return (*path, tuple(range(len(left)))) if len(left) > 1 or not path else tuple(path)


def steps_of(network: Network, shapes: Sequence[Shape], path: Path) -> list[Step]:
    tensors = list(zip(network.operands, shapes, strict=True))
    holders = tally([label for labels in (*network.operands, network.result) for label in dict.fromkeys(labels)])
    left, steps = list(range(len(tensors))), []

    def contract(numbers: tuple[int, ...], last: bool) -> int:
        operands = [tensors[number] for number in numbers]
        sizes = label_sizes(operands)
        for labels, _ in operands:
            for label in dict.fromkeys(labels):
                holders[label] -= 1
        result = network.result if last else tuple([label for label in sizes if holders[label]])
        for label in result:
            holders[label] += 1
        shape = tuple([sizes[label] for label in result])
        steps.append(Step(numbers, tuple([x[0] for x in operands]), tuple([x[1] for x in operands]), result, shape))
        tensors.append((result, shape))
        return len(tensors) - 1

    def summed_early(number: int, partner: int) -> int:
        """Sum the labels that only this tensor has, unless doing so within the product costs little more."""
        own, other = label_sizes([tensors[number]]), label_sizes([tensors[partner]])
        if all(holders[label] > 1 or size == 1 for label, size in own.items()):
            return number
        kept = math.prod([size for label, size in own.items() if holders[label] > 1])
        repeats = math.prod([size for label, size in other.items() if own.get(label, 1) == 1])
        return contract((number,), False) if repeats > (1 if kept <= _SCRATCH_ELEMENTS else 16) else number

    for place, entry in enumerate(path):
        last = place == len(path) - 1
        total, *others = [left[position] for position in entry]
        left = [number for position, number in enumerate(left) if position not in entry]
        if not others:
            total = contract((total,), last)
        for other in others:
            pair = summed_early(total, other), summed_early(other, total)
            total = contract(pair, last and other == others[-1])
        left.append(total)
    return steps
