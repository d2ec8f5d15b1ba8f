"""Changes of the scores, and masks, as typed expressions: FlexAttention's `score_mod` and `mask_mod`.

Each crosses the operator as the text of its value and, if it can go wrong, of the truth value that says where it does.
The tensors and the numbers that it reads travel beside it.
"""

import contextlib
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.attention.problem import CAPTURED, Settings
from anystride.core.layouts import Layout, dense
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Plan
from anystride.core.splitk import add_partials
from anystride.core.symbolic import word_of
from anystride.expr.derivatives import pulled_back
from anystride.expr.graph import Node, apply, constant, from_text, leaf, ordered, substituted, to_text
from anystride.expr.typed import cast, given, load

Leaf = enum.IntEnum("Leaf", "SCORE BATCH HEAD QUERY KEY SHIFT SPLIT GRADIENT", start=0)
"""SHIFT is the number of keys less that of queries. Backward adds the last two."""
INDICES = (Leaf.BATCH, Leaf.HEAD, Leaf.QUERY, Leaf.KEY)
FAULT, SUMS = len(CAPTURED), len(CAPTURED) + 1
"""After the captured tensors in a kernel's table: the flag of a fault, and then what their gradients are added to."""


def text_of(value: Node, fault: Node | None = None) -> str:
    return to_text([value] if fault is None else [value, fault], Leaf)[0]


def leaves() -> list[Node]:
    return [leaf(int(number), 1) for number in Leaf]


def _alibi() -> str:
    score, batch, head, query, key, shift, *_ = leaves()
    distance = apply("magnitude", cast(query, "int64") + cast(shift, "int64") - cast(key, "int64"))
    return text_of(score - load(0, (batch, head)) * cast(distance, "real"))


ALIBI = _alibi()
"""Its slopes are the first captured tensor, of shape (B or 1, H or 1)."""


def with_softcap(settings: Settings) -> Settings:
    """The same settings, with the cap as the first step of the `score_mod`."""
    if settings.softcap is None:
        return settings
    numbers = *settings.numbers, word_of(settings.softcap), word_of(1 / settings.softcap)
    return settings._replace(
        softcap=None, score_mod=_capped(settings.score_mod, len(settings.numbers)), numbers=numbers
    )


@functools.lru_cache(maxsize=256)
def _capped(text: str, slot: int) -> str:
    score = leaves()[Leaf.SCORE]
    capped = given("real", slot) * apply("tanh", score * given("real", slot + 1))
    return text_of(*substituted(from_text(text) if text else [score], lambda x: x if x.detail else capped))


@dataclass(frozen=True)
class Mod:
    value: Node
    fault: Node | None = None

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(text: str) -> "Mod":
        return Mod(*from_text(text))

    @functools.cached_property
    def slope(self) -> Node:
        """The derivative by the score."""
        scores = [x for x in ordered([self.value]) if x.op == "leaf" and x.detail == Leaf.SCORE]
        return next(iter(pulled_back(self.value, constant(1), scores).values()), constant(0))

    @property
    def is_sloped(self) -> bool:
        return not self.slope.equals(1)

    def loads(self, slots: Sequence[int]) -> list[Node]:
        return [x for x in ordered([self.value]) if x.op == "load" and x.detail in slots]

    def slots(self, wanted: Sequence[int] = ()) -> set[int]:
        """Of the table, which it uses if these captured tensors' gradients are wanted."""
        nodes = ordered([self.value] if self.fault is None else [self.value, self.fault])
        read = {x.detail if x.op == "load" else x.detail[0] for x in nodes if x.op in ("load", "size")}
        return read | {SUMS + slot for slot in wanted} | (set() if self.fault is None else {FAULT})

    def axes_owned(self, slot: int, shape: Sequence[int], sizes: Sequence[int]) -> set[Leaf]:
        """Those of the four indices, which have these sizes, whose different values never meet in this tensor."""

        def direct(node: Node) -> set[tuple[int, int]]:
            indices = [(axis, x.detail) for axis, x in enumerate(node.arguments) if x.op == "leaf"]
            return {(axis, n) for axis, n in indices if n in INDICES and shape[axis] >= sizes[n - Leaf.BATCH]}

        found = list(map(direct, self.loads([slot])))
        return {Leaf(n) for _, n in set.intersection(*found)} if found else set(INDICES)


def gradient_terms(root: Node, targets: Sequence[Node]) -> dict[Node, Node]:
    """Each target's part of the GRADIENT leaf. A hidden score has no gradient, and the mod may well be NaN there."""
    grad_output = leaves()[Leaf.GRADIENT]
    found = pulled_back(root, grad_output, targets)
    return {x: y if y is grad_output else apply("where", apply("ne", grad_output, 0), y, 0) for x, y in found.items()}


def table_of(tensors: Mapping[str, Buffer], sums: Mapping[int, Buffer]) -> list[Buffer | None]:
    table = [*map(tensors.get, (*CAPTURED, "fault")), *map(sums.get, range(len(CAPTURED)))]
    return table[: max([slot + 1 for slot, x in enumerate(table) if x], default=0)]


def check_mods(tensors: Mapping[str, Layout], settings: Settings) -> None:
    """Require all that the mods read, so that no kernel can leave a tensor."""
    roots = [root for text in (settings.score_mod, settings.mask_mod) if text for root in from_text(text)]
    for node in ordered(roots):
        if node.op in ("real", "double", "integer") and node.detail >= len(settings.numbers):
            raise ValueError(f"a mod reads number {node.detail}, but there are only {len(settings.numbers)}")
        if node.op == "load":
            x = tensors.get(CAPTURED[node.detail])
            if x is None or len(x.shape) != len(node.arguments) or 0 in x.shape:
                raise ValueError(
                    f"a mod reads an element of {x}, but {len(node.arguments)} axes that are not empty are expected"
                )


def may_fault(settings: Settings) -> bool:
    return any(Mod.of(text).fault is not None for text in (settings.score_mod, settings.mask_mod) if text)


def raise_on_fault(flag: Tensor) -> None:
    if flag.any():
        raise IndexError(
            "score_mod or mask_mod indexes a captured tensor out of its range, or divides an integer by zero, "
            "at a score that is not hidden"
        )


def wanted_slots(tensors: Mapping[str, object]) -> tuple[int, ...]:
    return tuple([slot for slot, name in enumerate(CAPTURED) if f"grad_{name}" in tensors])


def own_sums(tensors: Mapping[str, Buffer]) -> dict[int, Buffer]:
    """The captured tensors' gradients themselves, as the sums of a single split."""
    gradients = {slot: tensors[f"grad_{CAPTURED[slot]}"] for slot in wanted_slots(tensors)}
    return {slot: x.strided((0, *x.strides), 0, (1, *x.shape)) for slot, x in gradients.items()}


@contextlib.contextmanager
def captured_sums(
    plan: Plan, tensors: Mapping[str, Buffer], copies: int, short: bool, settings: Settings
) -> Iterator[dict[int, Buffer]]:
    """For each captured tensor with a gradient, zeros for so many splits to add into. They are summed afterwards.

    They are float64, unless each is a `short` sum, with no more terms than the batch has entries.
    """
    dtype, own = compute_type(settings.dtype) if short else torch.float64, own_sums(tensors)
    apart = {
        slot: plan.empty(dense((copies, *x.shape[1:]), dtype))
        for slot, x in own.items()
        if copies > 1 or x.dtype != dtype
    }
    yield {slot: plan.zero(x) for slot, x in (own | apart).items()}
    for slot, x in apart.items():
        plan.then(add_partials, tensors[f"grad_{CAPTURED[slot]}"], x)
