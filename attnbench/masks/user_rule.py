"""Masks from the user's own function of query and key indices, evaluated a few rows at a time."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError, TooLargeError
from attnbench.masks.mask import ROW_BYTES, Mask
from attnbench.masks.place import AXES, Place, Unread
from attnbench.memory import require_memory
from attnbench.user_code import describe_error, load_object

_MOST_PAIRS = 1 << 38  # about ten minutes of array operations
_MOST_SINGLE_CALLS = 1 << 26
Evaluate = Callable[[NDArray[np.int64], NDArray[np.int64]], Any]  # queries and keys, both 1-D, to a table
Way = Callable[..., Evaluate]  # from the function and, for a mask_mod, its batch and head indices


@dataclass
class UserRule:
    """The function, or where to load it from, and its keyword arguments. It serves as the mask's `Rule`."""

    function: Callable[..., Any] | None = None
    origin: tuple[str, str] | None = None  # file and name
    keywords: dict[str, Any] = field(default_factory=dict)
    batch: int | None = None
    head: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}  # closures do not pickle, and the mask is whole without its rule

    def __call__(self, convert: Callable[[NDArray[Any]], Any]) -> Callable[[Any, Any], Any]:
        try:
            function, is_mask_mod = self.resolve()
        except FileNotFoundError as error:  # the mask has travelled to another machine
            raise InputError(str(error)) from None
        if not is_mask_mod:
            return function
        batch, head = (convert(np.array(index or 0)) for index in (self.batch, self.head))
        return lambda query, key: function(batch, head, query, key)

    def resolve(self) -> tuple[Callable[..., Any], bool]:
        """The function of indices alone, and whether it takes (batch, head, query, key)."""
        function = load_object(*self.origin) if self.origin else self.function
        if not callable(function):
            raise InputError(f"a mask rule is a function, not {type(function).__name__}")
        wanted = _required(function, self.keywords)
        if not wanted:  # a factory, such as sliding_window(size)
            try:
                return UserRule(function(**self.keywords)).resolve()
            except Exception as error:
                raise InputError(f"the function takes no indices, so it should return a rule: {error}") from error
        if len(wanted) not in (2, 4):
            raise InputError(
                f"a mask rule takes (query, key) or (batch, head, query, key), not ({', '.join(wanted)}); "
                "give any other argument as key=value"
            )
        return partial(function, **self.keywords) if self.keywords else function, len(wanted) == 4


def from_rule(rule: UserRule, place: Place, shape: tuple[int, int]) -> Mask:
    """The rule's mask at this place, unless the rule names its own."""
    m, n = shape
    if m * n > _MOST_PAIRS:
        raise InputError(f"a rule is tried on every pair, and {m:,} x {n:,} are too many: use a pattern or a file")
    require_memory(ROW_BYTES * m + 32 * n, f"a {m:,} x {n:,} mask")
    mask = apply_rule(rule, place, m * n, partial(tabulate, shape))
    mask.rule = replace(
        rule,
        batch=place.batch if rule.batch is None else rule.batch,
        head=place.head if rule.head is None else rule.head,
    )
    return mask


def apply_rule(rule: UserRule, place: Place, pairs: int, build: Callable[[Evaluate], Mask]) -> Mask:
    """`build`, which tries about `pairs` pairs, with the first way of calling the rule that works."""
    function, is_mask_mod = rule.resolve()
    named = {axis: index for axis in AXES if (index := getattr(rule, axis)) is not None}
    if named and not is_mask_mod:
        raise InputError("batch= and head= are for a rule of (batch, head, query, key)")
    indices = {axis: named.get(axis, getattr(place, axis)) for axis in AXES if is_mask_mod}
    needed = {axis for axis in (*named, *place.read) if indices.get(axis) is not None}  # no use in withholding these
    errors = []
    for way in _ways(is_mask_mod, pairs):
        try:
            mask, read = _with_fewest_indices(build, partial(way, function), indices, needed)
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        for axis in read:
            if indices[axis] is None and _has_second(axis, partial(way, function), indices):
                raise InputError(f"the rule depends on its {axis} index: say which mask you mean, as in {axis}=0")
        place.read.update(set(read) - named.keys())
        return mask
    # That arrays do not suit `if` and `and` is not the news where single numbers fail as well.
    failure = next((error for error in errors if not _is_branching(error)), errors[0])
    code = getattr(getattr(function, "func", function), "__code__", None)
    message = f"the rule failed: {describe_error(failure, code.co_filename if code else '')}"
    if pairs > _MOST_SINGLE_CALLS and _is_branching(errors[0]):
        message += "; at this size, write it with &, | and ~, which work on arrays"
    raise InputError(message) from failure


def _with_fewest_indices(
    build: Callable[[Evaluate], Mask], way: Way, indices: dict[str, int | None], needed: set[str]
) -> tuple[Mask, tuple[str, ...]]:
    """The mask, and the indices that it took. A mask that came out with an index withheld holds for all its values."""
    for given in ((), ("head",), ("batch",)):
        if indices and needed <= set(given):
            uses: list[bool] = []
            try:
                mask = build(way(*(index or 0 if axis in given else Unread(uses) for axis, index in indices.items())))
            except TooLargeError:
                raise
            except Exception:
                continue
            if not uses:  # the rule may have caught the error itself
                return mask, given
    return build(way(*(index or 0 for index in indices.values()))), tuple(indices)


def _has_second(axis: str, way: Way, indices: dict[str, int | None]) -> bool:
    """False for a rule whose tables hold a single batch item or head, since it can mean no other."""
    try:
        way(*(1 if name == axis else index or 0 for name, index in indices.items()))(np.arange(1), np.arange(1))
    except Exception as error:
        return not isinstance(error, IndexError)
    return True


def _required(function: Callable[..., Any], keywords: dict[str, Any]) -> list[str]:
    try:
        signature = inspect.signature(function)
        given = signature.bind_partial(**keywords).arguments
    except (TypeError, ValueError) as error:
        raise InputError(f"the rule cannot be called: {error}") from None
    return [
        name
        for name, parameter in signature.parameters.items()
        if name not in given and parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
    ]


def _ways(is_mask_mod: bool, pairs: int) -> Iterator[Way]:
    """How the function might expect to be called, the likeliest first. PyTorch is slow to import."""
    torch_first = is_mask_mod and "torch" in sys.modules
    if not torch_first:
        yield _on_arrays
    if "torch" in sys.modules or (is_mask_mod and find_spec("torch")):
        import torch

        yield partial(_on_tensors, "cpu")
        if torch.cuda.is_available():  # its tables may be there
            yield partial(_on_tensors, "cuda")
    if torch_first:
        yield _on_arrays
    if pairs <= _MOST_SINGLE_CALLS:
        yield _on_numbers


def _on_arrays(function: Callable[..., Any], *indices: int | Unread) -> Evaluate:
    leading = [index if type(index) is Unread else np.int64(index) for index in indices]  # type: ignore[arg-type]

    def evaluate(queries: NDArray[np.int64], keys: NDArray[np.int64]) -> Any:
        table = function(*leading, queries[:, None], keys[None, :])
        if np.ndim(table) == 0 and len(queries) * len(keys) > 1 and _reads_pair(partial(function, *leading)):
            raise ValueError("it gave one answer for a whole table of pairs: give its sums and norms an axis")
        return table

    return evaluate


def _reads_pair(rule: Callable[[Any, Any], Any]) -> bool:
    uses: list[bool] = []
    with suppress(Exception):
        rule(Unread(uses), Unread(uses))
    return bool(uses)


def _on_numbers(function: Callable[..., Any], *indices: int | Unread) -> Evaluate:
    return lambda queries, keys: [[function(*indices, q, k) for k in keys.tolist()] for q in queries.tolist()]


def _on_tensors(device: str, function: Callable[..., Any], *indices: int | Unread) -> Evaluate:
    """Under vmap, as in FlexAttention: a mask_mod is written for single indices, and may reduce or stack."""
    import torch

    class Index(torch.Tensor):
        def __hash__(self) -> int:
            """A tensor's own hash is its identity, so it is never found in a set or a dict."""
            return hash(self.item())

    def of_pair(query: Any, key: Any) -> Any:
        return function(*leading, query.as_subclass(Index), key.as_subclass(Index))

    tensor = partial(torch.as_tensor, device=device)
    leading = [x.posing_as(tensor(0)) if type(x) is Unread else tensor(x).as_subclass(Index) for x in indices]
    table = torch.vmap(torch.vmap(of_pair, (None, 0)), (0, None))
    return lambda queries, keys: table(tensor(queries), tensor(keys)).cpu()


def _is_branching(error: Exception) -> bool:
    return "ambiguous" in str(error) or "control flow" in str(error)


def tabulate(shape: tuple[int, int], evaluate: Evaluate) -> Mask:
    keys = np.arange(shape[1])
    return Mask.from_row_blocks(
        shape,
        shape[0] * shape[1] // 4,
        lambda first, end: Mask.from_dense(_table(evaluate, np.arange(first, end), keys)),
    )


def _table(evaluate: Evaluate, queries: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    table = np.asarray(evaluate(queries, keys))
    if table.dtype != bool and (other := table[(table != 0) & (table != 1)]).size:
        raise InputError(f"a mask rule returns true (attend) or false, but this one returned {other.flat[0]}")
    return np.broadcast_to(table.astype(bool, copy=False), (len(queries), len(keys)))
