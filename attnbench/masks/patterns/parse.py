"""From the text of a pattern to its mask."""

import ast
import operator
import os
import re
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

from attnbench.errors import InputError, naming
from attnbench.masks.mask import ROW_BYTES, Mask, checked_shape
from attnbench.masks.patterns.catalogue import KINDS, PATTERNS
from attnbench.masks.patterns.frame import Frame
from attnbench.masks.place import Place
from attnbench.masks.user_rule import UserRule, from_rule
from attnbench.memory import require_memory

_OPERATOR = re.compile(r"&|(?<![\d.][eE])\+|\+(?!\d)")  # not the sign in 1e+0
RULE = re.compile(r"(.+?\.py):(\w+)(?:[:,](.*))?")
_NEXT_KEY = re.compile(r",(?!\s*[-\d.])")  # not a comma within a list of numbers


class _Term(NamedTuple):
    name: str
    sizes: list[tuple[str, int]]  # what it says about n and m
    build: Callable[[Frame], Mask]


def build_pattern(text: str, shape: tuple[int, int] | None, place: Place) -> Mask:
    """`shape` serves where the text gives no size."""
    union: list[list[_Term]] = []
    for operation, term in split_terms(text):
        if operation != "&":
            union.append([])
        union[-1].append(_rule_term(place, *rule.groups()) if (rule := RULE.fullmatch(term)) else _term(term))
    frame = _frame([term for product in union for term in product], shape)

    def build(term: _Term) -> Mask:
        with naming(term.name):
            return term.build(frame)

    return reduce(operator.or_, (reduce(operator.and_, map(build, product)) for product in union))


def check_pattern(text: str) -> None:
    """Refuse an unknown pattern, key or value, with no mask built and no rule's file run."""
    for _, term in split_terms(text):
        if not RULE.fullmatch(term):
            _term(term)


def split_terms(text: str, folder: Path = Path()) -> Iterator[tuple[str, str]]:
    """Each term, after the operator before it. The path of a rule's file may itself hold a + or an &."""
    operation = ""
    while True:
        text = text.strip()
        rule = RULE.match(text)
        exists = rule and os.path.isfile(os.path.join(folder, os.path.expanduser(rule[1])))
        if not (found := _OPERATOR.search(text, rule.end(1) if rule and exists else 0)):
            yield operation, text
            return
        yield operation, text[: found.start()].strip()
        operation, text = found[0], text[found.end() :]


def _rule_term(place: Place, path: str, name: str, rest: str | None) -> _Term:
    with naming(f"{path}:{name}"):
        written = _split_keys(rest or "")
        own = {key: _value(key, written.pop(key)) for key in ("n", "m", "batch", "head") if key in written}
    keywords = {key: _literal(value) for key, value in written.items()}
    rule = UserRule(
        None, (os.path.abspath(os.path.expanduser(path)), name), keywords, own.get("batch"), own.get("head")
    )
    return _Term(f"{path}:{name}", [(key, own[key]) for key in "nm" if key in own], partial(from_rule, rule, place))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _term(text: str) -> _Term:
    if not text:
        raise InputError("a pattern is missing beside a + or an &")
    name, _, rest = text.partition(":")
    name = name.strip().lower()
    if name not in PATTERNS:
        if "=" in name:
            raise InputError(f"a colon goes between a pattern's name and its keys, as in causal:n=1024, not {text!r}")
        raise InputError(f"there is no pattern named {name!r}{_hint(name, PATTERNS, 'the patterns are')}")
    pattern = PATTERNS[name]
    parameters = pattern.parameters
    with naming(name):
        written = {key.lower(): value for key, value in _split_keys(rest).items()}
        known = ["n", "m", *parameters]
        for key in written:
            if key not in known:
                raise InputError(f"there is no key {key!r}{_hint(key, known, 'the keys are')}")
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in written:
                raise InputError(f"{key}= is missing")
        keys = {key: _value(key, value) for key, value in written.items()}
    sizes = [(key, keys.pop(key)) for key in "nm" if key in keys]
    if implied := pattern.implied_n(**keys):
        sizes.append(("n", implied))
    return _Term(name, sizes, partial(pattern.build, **keys))


def _split_keys(text: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for item in filter(str.strip, _NEXT_KEY.split(text)):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals:
            raise InputError(f"{key!r} should be key=value, as in n=1024")
        if key.lower() in map(str.lower, keys):
            raise InputError(f"{key}= is given twice")
        keys[key] = value
    return keys


def _value(key: str, text: str) -> Any:
    try:
        return KINDS[key].read(text)
    except ValueError:
        raise InputError(f"{key} must be {KINDS[key].description}, not {text!r}") from None


def _frame(terms: list[_Term], shape: tuple[int, int] | None) -> Frame:
    sizes: dict[str, int] = {}
    for term in terms:
        for key, size in term.sizes:
            if sizes.setdefault(key, size) != size:
                raise InputError(f"{term.name}: the size is both {key}={sizes[key]} and {key}={size}; give it once")
    if "n" in sizes:
        shape = sizes.get("m", sizes["n"]), sizes["n"]
    elif sizes or shape is None:
        raise InputError(f"the size is missing: give n=, as in {terms[0].name}:n=1024")
    frame = Frame(*checked_shape(shape))
    require_memory(ROW_BYTES * frame.m + 16 * frame.n, f"a {frame.m:,} x {frame.n:,} mask")
    return frame


def _hint(word: str, known: Collection[str], listing: str) -> str:
    guess = "".join(f"did you mean {match}? " for match in get_close_matches(word, known, 1))
    return f"; {guess}{listing.capitalize() if guess else listing} {', '.join(known)}"
