"""The conformance suite: problems that bring out the faults of attention kernels."""

from attnbench.conformance.cases import ALL_CASES, CASES, FEATURE_CASES
from attnbench.conformance.suite import Outcome, check_case

__all__ = ["ALL_CASES", "CASES", "FEATURE_CASES", "Outcome", "check_case"]
