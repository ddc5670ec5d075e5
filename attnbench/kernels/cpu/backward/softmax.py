"""From a block's scores to P and dS, through the terms, and from dS to the gradients of the biases."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from attnbench.kernels.cpu.backward.head import Head
from attnbench.kernels.cpu.biases import BIAS, EDGE_BIAS, TermScratch, add_to_entries, term_scratch_size
from attnbench.kernels.cpu.simd import Pointer, Value, constant, fma, loop, select, shuffle, smaller, when
from attnbench.kernels.cpu.terms import TERMS, add_biases, cap_scores, fetch_terms, open_terms
from attnbench.kernels.cpu.variant import Fields, Variant, as_real

SOFTMAX_BUFFERS = 4


class Block(NamedTuple):
    """Some keys of one window. The floats are indexed [key][lane]."""

    keys: Pointer
    bits: Pointer
    scores: Pointer  # q . k
    grad_weights: Pointer  # grad . v, which is dP
    length: Value


class Gradients(NamedTuple):
    """Vectors of P and of dS, from place [key][lane] on."""

    key: Value
    lane: int
    weights: list[Value]
    grad_scores: list[Value]


def softmax_buffers(variant: Variant, keys: int) -> list[int]:
    """The bytes of each scratch buffer, for blocks of up to this many keys."""
    block = (keys + variant.width) * variant.lanes * variant.real_bytes
    return [term_scratch_size(variant, keys), term_scratch_size(variant, keys), block, block]


class Softmax:
    """Writes code. A kernel calls `open` for each window, then `differentiate` for each block of its keys, in order."""

    def __init__(self, head: Head, buffers: list[Value]) -> None:
        self.head, self.variant, self.args = head, head.variant, head.args
        self.terms_scratch, self.gradients_scratch = buffers[:2]
        self.cap_slopes, self.grad_biases = (Pointer(buffer, head.variant.real) for buffer in buffers[2:])
        # The biases' gradients lie as the biases do, but are always of the summed type.
        self.of_gradients = replace(self.variant, bias=self.variant.bias and self.variant.real_bytes, alibi=False)

    def open(self, item: Value) -> None:
        head, args, stage = self.head, self.args, self.head.stage
        ranks = select(stage.ranks > 0, stage.ranks + item * (4 * self.variant.lanes), 0)
        window = head.task.item, head.task.head, head.rows(item), ranks
        open_terms.emit(self.variant, args.terms, *window, self.terms_scratch)
        with when(args.term_gradients > 0):
            open_terms.emit(self.of_gradients, args.term_gradients, *window, self.gradients_scratch)

    def fetch(self, soon: Pointer, later: Pointer) -> None:
        """As `fetch_terms`, with the terms' gradients."""
        args, task = self.args, self.head.task
        fetch_terms(self.variant, args.terms, task.head, soon, later)
        with when(args.term_gradients > 0):
            fetch_terms(self.of_gradients, args.term_gradients, task.head, soon, later)

    def differentiate(
        self, block: Block, kept: Callable[[Value, int], Value], lses: Pointer, deltas: Pointer, vectors: int = 1
    ) -> Iterator[Gradients]:
        """A loop that gives `vectors` of each at a time, down the keys. Both are zero for a dropped entry, even of NaN.

        `kept(key, lane)` is the mask of one vector. dS is the gradient of `scale * q . k`.
        """
        variant, width, lanes = self.variant, self.variant.width, self.variant.lanes
        side, scale = min(lanes, width), as_real(variant, self.args.score_scale)
        keys_a_vector, has_terms = width // side, variant.softcap or variant.has_biases
        if has_terms:
            for lane in range(0, lanes, width):
                for key in loop(0, block.length, keys_a_vector):
                    at = key * lanes + lane
                    block.scores[at] = select(kept(key, lane), block.scores.load(at, width) * scale, -math.inf)
            self._apply_terms(block)
        for lane in range(0, lanes, width):
            by_lane = (x.load(lane, side) for x in (lses, deltas))
            lse, delta = (shuffle(x, x, [i % side for i in range(width)]) for x in by_lane)
            for first in loop(0, block.length, keys_a_vector * vectors):
                found = Gradients(first, lane, [], [])
                for key in (first + i * keys_a_vector for i in range(vectors)):
                    at = key * lanes + lane
                    score = block.scores.load(at, width)
                    is_kept = score.equals(-math.inf) ^ 1 if has_terms else kept(key, lane)
                    below_lse = score - lse if has_terms else fma(score, scale, -lse)
                    # Rounding can leave a huge score far above its lse.
                    weight = select(is_kept, variant.probability(smaller(0, below_lse)), 0)
                    grad_score = select(weight.equals(0), 0, weight * (block.grad_weights.load(at, width) - delta))
                    if variant.bias or variant.edge_bias:
                        self.grad_biases[at] = grad_score
                    if variant.softcap:
                        grad_score = select(is_kept, grad_score * self.cap_slopes.load(at, width), 0)
                    found.weights.append(weight)
                    found.grad_scores.append(grad_score)
                yield found
        if variant.bias or variant.edge_bias:
            with when(self.args.term_gradients > 0):
                self._add_to_biases(block)

    def _apply_terms(self, block: Block) -> None:
        variant = self.variant
        if variant.softcap:
            cap_scores.emit(variant, self.args.terms, block.scores, block.length)
            inverse = constant(variant.real, 1) / as_real(variant, Fields(self.args.terms, TERMS).softcap)
            for at in loop(0, block.length * variant.lanes, variant.width):
                tanh = block.scores.load(at, variant.width) * inverse
                self.cap_slopes[at] = fma(-tanh, tanh, 1)
        add_biases.emit(variant, block.keys, block.bits, block.length, block.scores, self.terms_scratch)

    def _add_to_biases(self, block: Block) -> None:
        wanted, own = Fields(self.args.term_gradients, TERMS), TermScratch(self.of_gradients, self.gradients_scratch)
        for which, name in ((BIAS, "bias"), (EDGE_BIAS, "edge_bias")):
            if getattr(self.variant, name):
                with when(getattr(wanted, name) > 0):
                    add_to_entries(
                        self.of_gradients, own, which, block.keys, block.bits, block.length, self.grad_biases
                    )
