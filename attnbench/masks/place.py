"""Which batch item and head a mask is wanted for, and finding out whether its source cares."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

AXES = ("batch", "head")


@dataclass
class Place:
    batch: int | None = None  # None where the caller did not say
    head: int | None = None
    read: set[str] = field(default_factory=set)  # the axes that the source has turned out to depend on


class Unread:
    """Stands in for an index. Any use of it is noted in `uses`, and fails."""

    def __init__(self, uses: list[bool]) -> None:
        self._uses = uses

    def posing_as(self, tensor: Any) -> "Unread":
        """PyTorch's `and_masks` and `or_masks` make their constants from the batch index, whatever its value."""
        vars(self).update({name: getattr(tensor, name) for name in ("new_ones", "new_zeros", "device")})
        return self

    def _use(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._uses.append(True)
        raise TypeError("this index was withheld")

    __getattr__ = __bool__ = __index__ = __hash__ = __repr__ = __neg__ = __abs__ = __invert__ = _use
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _use
    __class__ = property(_use)  # type: ignore[assignment]  # for isinstance


for _operation in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Unread, f"__{_operation}__", Unread._use)
    setattr(Unread, f"__r{_operation}__", Unread._use)
