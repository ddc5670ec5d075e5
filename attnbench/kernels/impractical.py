"""The reasons for which the BLAS kernels and the peers stay out of a default run."""

from collections.abc import Callable

from attnbench.errors import TooLargeError
from attnbench.kernels.protocol import LONGEST_CALL_SECONDS
from attnbench.problem.problem import Problem

_BACKWARD_COST = 2.5  # five products against two


def too_slow(problem: Problem, scores: int, seconds_a_score: float) -> str | None:
    """`seconds_a_score` is a modest guess for the forward pass, good enough to tell seconds from minutes."""
    if scores * seconds_a_score * (_BACKWARD_COST if problem.backward else 1) < LONGEST_CALL_SECONDS:
        return None
    return f"computing {scores:.2g} scores in every call would take minutes"


def too_large(require_memory: Callable[[], None]) -> str | None:
    try:
        require_memory()
    except TooLargeError as error:
        return str(error)
    return None
