"""The name of our implementation, as `patch` leaves it in a model's configuration."""

from typing import Any

from anystride.compat._rows import ours_or

NAME = "anystride"


class Switched(str):
    """It equals NAME, and remembers the implementation that it replaced. That one takes the calls that we leave."""

    before: str

    def __new__(cls, before: str) -> "Switched":
        name = super().__new__(cls, NAME)
        name.before = before
        return name

    def __reduce__(self) -> Any:
        return ours_or(_unpickled, str), (self.before,)

    def __deepcopy__(self, _: object) -> "Switched":
        return self


def _unpickled(before: str) -> Switched:
    from anystride.compat._transformers import install  # which imports this module

    install()
    return Switched(before)
