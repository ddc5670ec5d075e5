"""Cutting a problem up for kernels that take one mask and know nothing of padding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.plan.head_slices import HeadSlice, edge_entries, head_slices, without_keys
from attnbench.masks.mask import Mask
from attnbench.problem.problem import HeadGroup, Problem


class FoldedGroup(NamedTuple):
    """A group of heads with its padding folded into its mask."""

    group: HeadGroup
    mask: Mask
    edge_entries: Any  # those of the edge bias that the mask keeps; None for all, or where there is none

    def slices(self, problem: Problem) -> list[HeadSlice]:
        """Slices in which contiguous tensors stay contiguous."""
        whole_items = len(self.group.heads) == problem.heads
        return list(head_slices(problem, self.group, problem.batch * problem.heads if whole_items else 1))


def folded_groups(problem: Problem, upload: Callable[[Any], Any] = np.asarray) -> list[FoldedGroup]:
    folded = []
    for group in problem.head_groups:
        mask = without_keys(group.mask, group.padded)
        is_cut = problem.edge_bias and problem.edge_bias.shape[1] > mask.nnz
        folded.append(FoldedGroup(group, mask, upload(edge_entries(problem, group)) if is_cut else None))
    return folded
