"""The conformance suite: problems that bring out the faults of attention kernels."""

from attnbench.conformance.cases import CASES
from attnbench.conformance.suite import Outcome, check_case

__all__ = ["CASES", "Outcome", "check_case"]
