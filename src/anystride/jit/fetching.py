"""A queue of cache lines, which whatever runs next fetches a few at a time.

A core can wait for only a few lines at once. Spread over all of a step's work, the next step's lines cost nothing.
"""

import enum
from dataclasses import dataclass

from anystride.jit.control import loop
from anystride.jit.values import Index, Value, minimum
from anystride.jit.views import View

_Word = enum.IntEnum("_Word", "NEXT END RATE LINES", start=0)
HEADER = int(_Word.LINES)
_RATE_BITS = 8


@dataclass(frozen=True)
class Queue:
    words: View
    """Of 64 bits: `HEADER` of them, and one for each line."""

    def clear(self) -> None:
        for word in (_Word.NEXT, _Word.END, _Word.RATE):
            self.words.set(word, 0)

    def add(self, address: Value, offsets: View, count: Value) -> None:
        """Both tables need room for a vector past their ends."""
        end = self.words.get(_Word.END)
        for n in loop(0, count, offsets.lanes):
            self.words[_Word.LINES + end + n] = offsets[n] + address
        self.words.set(_Word.END, end + count)

    def spread_over(self, cycles: Value) -> None:
        self.words.set(_Word.RATE, (self.words.get(_Word.END) << _RATE_BITS) // (cycles + 1))

    def advance(self, cycles: Index) -> None:
        """Fetch the share of work that takes about so long."""
        start, end, rate = map(self.words.get, (_Word.NEXT, _Word.END, _Word.RATE))
        stop = minimum(start + (rate * cycles >> _RATE_BITS) + 1, end)
        for n in loop(start, stop):
            self.words.elsewhere(self.words.get(_Word.LINES + n)).prefetch()
        self.words.set(_Word.NEXT, stop)
