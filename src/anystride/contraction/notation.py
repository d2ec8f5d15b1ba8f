"""The three ways to write a contraction (equations, axes and ncon's labels), read into one form."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from anystride.contraction.problem import Labels
from anystride.core.layouts import Shape
from anystride.core.operands import is_integer


class Network(NamedTuple):
    """Labels are numbered from 0."""

    operands: tuple[Labels, ...]
    result: Labels
    names: tuple[str, ...]
    """What the user called each label."""

    def sizes(self, shapes: Sequence[Shape]) -> dict[int, int]:
        """The size of each label. Between operands, a size of 1 stands against any other."""
        sizes: dict[int, int] = {}
        holders: dict[int, int] = {}
        for position, (labels, shape) in enumerate(zip(self.operands, shapes, strict=True)):
            for label, size in zip(labels, shape, strict=True):
                if size != shape[labels.index(label)]:
                    raise ValueError(
                        f"label {self.names[label]} is repeated in operand {position}, of shape {shape}, "
                        "but its axes are expected to have one size"
                    )
                if sizes.get(label, 1) == 1:
                    sizes[label], holders[label] = size, position
                elif size != 1 and size != sizes[label]:
                    holder = holders[label]
                    raise ValueError(
                        f"label {self.names[label]} has size {sizes[label]} in operand {holder}, of shape "
                        f"{shapes[holder]}, but size {size} in operand {position}, of shape {shape}"
                    )
        return sizes


def tally(labels: Iterable[Any]) -> dict[Any, int]:
    """How often each label occurs. `torch.compile` cannot trace `collections.Counter`."""
    counts: dict[Any, int] = {}
    for label in labels:
        counts[label] = counts.get(label, 0) + 1
    return counts


def parse(equation: str) -> tuple[list[list[Any]], list[Any] | None]:
    """The sublists of an equation's operands, and of its result if that is given. White space doesn't matter."""
    operands, arrow, result = "".join(equation.split()).partition("->")

    def sublist(term: str) -> list[Any]:
        pieces = term.split("...")
        for character in "".join(pieces):
            if character.isascii() and not character.isalpha():  # opt_einsum draws labels from all of Unicode
                raise ValueError(
                    f"equation {equation!r} has {character!r} in {term!r}, but a letter or '...' is expected there"
                )
        return [label for piece in pieces for label in (..., *piece)][1:]

    return [sublist(term) for term in operands.split(",")], sublist(result) if arrow else None


def from_sublists(sublists: Sequence[Sequence[Any]], result: Sequence[Any] | None, shapes: Sequence[Shape]) -> Network:
    if len(sublists) != len(shapes):
        raise ValueError(f"the equation has labels for {len(sublists)} operands, but {len(shapes)} are given")
    for position, sublist in enumerate((*sublists, result or ())):
        holder = f"operand {position}" if position < len(shapes) else "the result"
        if not isinstance(sublist, list | tuple | range) or not all(isinstance(x, Hashable) for x in sublist):
            raise TypeError(f"{holder} has the labels {sublist!r}, but a list of hashable labels is expected")
        if sum(label is ... for label in sublist) > 1:
            raise ValueError(f"{holder} has the labels {_spelled(sublist)}, but at most one '...' is expected")

    covered = []  # how many axes each operand's ellipsis stands for
    for position, (sublist, shape) in enumerate(zip(sublists, shapes, strict=True)):
        named = sum(label is not ... for label in sublist)
        if named > len(shape) or len(sublist) == named < len(shape):
            raise ValueError(f"operand {position} has shape {shape}, which does not fit its labels {_spelled(sublist)}")
        covered.append(len(shape) - named)

    counts = tally([label for sublist in sublists for label in sublist if label is not ...])
    if result is None:
        once = [label for label in counts if counts[label] == 1]
        sortable = all(isinstance(x, str) for x in once) or all(isinstance(x, numbers.Real) for x in once)
        result = [..., *(sorted(once) if sortable else once)]
    for label, count in tally([label for label in result if label is not ...]).items():
        if count > 1 or label not in counts:
            fault = "more than once" if count > 1 else "but in no operand"
            raise ValueError(f"label {label!r} is in the result {_spelled(result)} {fault}")

    widest = max(covered)
    numbered = {label: widest + number for number, label in enumerate(counts)}

    def labels_of(sublist: Sequence[Any], ellipsis: int) -> Labels:
        return tuple([n for x in sublist for n in (range(widest - ellipsis, widest) if x is ... else [numbered[x]])])

    names = *[f"'...'[{axis - widest}]" for axis in range(widest)], *[f"{label!r}" for label in counts]
    return Network(tuple(map(labels_of, sublists, covered)), labels_of(result, widest), names)


def _spelled(sublist: Sequence[Any]) -> str:
    parts = ["..." if label is ... else str(label) for label in sublist]
    letters = all(label is ... or (isinstance(label, str) and len(label) == 1) for label in sublist)
    return repr("".join(parts)) if letters else f"[{', '.join(parts)}]"


def from_axes(axes: Any, first: Shape, second: Shape) -> Network:
    """`tensordot`'s: a count of the first's last axes and the second's first, or a pair of lists of axes."""
    if isinstance(axes, list | tuple) and len(axes) == 1:
        (axes,) = axes
    if is_integer(axes):
        if not 0 <= axes <= min(len(first), len(second)):
            raise ValueError(f"axes is {axes}, but the shapes {first} and {second} allow only 0 to the lower rank")
        axes = range(-axes, 0), range(axes)
    if not isinstance(axes, list | tuple) or len(axes) != 2:
        raise TypeError(f"axes is {axes!r}, but a count or a pair of lists of axes is expected")

    def chosen(given: Any, shape: Shape) -> list[int]:
        listed = [given] if is_integer(given) else given
        if not isinstance(listed, list | tuple | range) or not all(map(is_integer, listed)):
            raise TypeError(f"axes has {given!r}, but an axis or a list of axes is expected")
        found = [int(axis) % len(shape) for axis in listed if -len(shape) <= axis < len(shape)]
        if len(set(found)) != len(listed):
            raise ValueError(f"axes has {given!r}, but distinct axes of the shape {shape} are expected")
        return found

    summed, partners = chosen(axes[0], first), chosen(axes[1], second)
    if len(summed) != len(partners):
        raise ValueError(f"axes is {axes!r}, but two lists of one length are expected")
    own = tuple(range(len(first)))
    other = tuple([summed[partners.index(n)] if n in partners else len(first) + n for n in range(len(second))])
    names = *[f"for axis {n}" for n in own], *[f"for axis {n}" for n in range(len(second))]
    return Network((own, other), tuple([label for label in own + other if label not in summed]), names)


def from_ncon(labels: Any, order: Any, output: Any, shapes: Sequence[Shape]) -> tuple[Network, Labels]:
    """The network, and its summed labels in the order in which they are to be summed."""
    if not isinstance(labels, list | tuple):
        raise TypeError(f"labels is {labels!r}, but a list of integers for each tensor is expected")
    sublists = [_integers("labels", sublist) for sublist in labels]
    counts = tally([label for sublist in sublists for label in sublist])
    for label, count in counts.items():
        if count != (2 if label > 0 else 1) or label == 0:
            holders = [position for position, sublist in enumerate(sublists) if label in sublist]
            raise ValueError(
                f"label {label} appears {count} times, in operands {holders}, but each positive label is expected "
                "twice, each negative one once, and 0 never"
            )

    def arranged(name: str, given: Any, default: list[int]) -> list[int]:
        found = default if given is None else _integers(name, given)
        if sorted(found) != sorted(default):
            raise ValueError(f"{name} is {given!r}, but a permutation of {default} is expected")
        return found

    summed = arranged("order", order, sorted([label for label in counts if label > 0]))
    result = arranged("output", output, sorted([label for label in counts if label < 0], reverse=True))
    numbered = {label: number for number, label in enumerate(counts)}
    return from_sublists(sublists, result, shapes), tuple([numbered[label] for label in summed])


def _integers(name: str, given: Any) -> list[int]:
    if not isinstance(given, list | tuple | range) or not all(map(is_integer, given)):
        raise TypeError(f"{name} has {given!r}, but a list of integers is expected")
    return list(given)
