"""Checking the types and features that a user's kernel declares."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from attnbench.errors import InputError
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import FEATURES

# C and CUDA kernels have no place to write the terms' gradients.
COMPILED_FEATURES = tuple(feature for feature in FEATURES if feature != "term_gradients")


def checked_dtypes(declared: str | Iterable[str]) -> tuple[str, ...]:
    return _checked(declared, DTYPES, "dtypes", "types")


def checked_features(declared: str | Iterable[str], allowed: Collection[str] = FEATURES) -> tuple[str, ...]:
    return _checked(declared, allowed, "features", "features")


def _checked(declared: str | Iterable[str], allowed: Collection[str], attribute: str, plural: str) -> tuple[str, ...]:
    """One text may hold several names, with spaces or commas between them."""
    if not isinstance(declared, Iterable):
        raise InputError(f"{attribute} must be a list of names, not {declared!r}")
    names = tuple(declared.replace(",", " ").split() if isinstance(declared, str) else declared)
    for name in names:
        if name not in tuple(allowed):
            guess = "".join(f" (did you mean {x}?)" for x in get_close_matches(str(name), list(allowed), 1, 0.8))
            raise InputError(f"{attribute} holds {name!r}{guess}; the {plural} are {', '.join(allowed)}")
    return names
