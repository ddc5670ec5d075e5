"""Each thread's own copies of the rows of K and V that its windows use again and again.

Rows that lie far apart, as in the bshd layout, fall into few of the cache's sets and evict each other. Rows of a type
with no dot product must be widened. A copy that lasts from job to job pays for either once, not once a window.

Key j is copied to slot `j % slots`, and `tags` says which key each slot holds.
"""

from attnbench.kernels.cpu.pool import KEPT_BYTES
from attnbench.kernels.cpu.row_steps import Matrix
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    larger,
    loop,
    loop_while,
    smaller,
    when,
)
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.cpu.vectors import row_chunks

_MOST_SLOTS = 16384
_HEADER_BYTES = 4 * _MOST_SLOTS + CACHE_LINE  # the tags, and the addresses of the head whose rows are copied
FAR_APART = 1024  # bytes between rows


class KeyCopies:
    """Writes code. The copies are empty at first, unless the thread's last job had the same K and V."""

    def __init__(self, variant: Variant, k: Matrix, v: Matrix, n: Value, scratch: Value) -> None:
        self.variant, self.originals = variant, (k, v)
        element = variant.real_bytes if variant.is_widened else variant.stored_bytes
        k_row, v_row = k.pitch(element), v.pitch(element)
        slots = Variable(constant(I64, _MOST_SLOTS))
        for _ in loop_while(lambda: slots.value * (k_row + v_row) > KEPT_BYTES - _HEADER_BYTES):
            slots.value >>= 1
        k_far, v_far = (
            larger(x.stride, -x.stride) >= larger(2 * row, FAR_APART) for x, row in ((k, k_row), (v, v_row))
        )
        self.would_help = (k_far | v_far | variant.is_widened) & (slots.value > 0)
        self.slots, self.tags = slots.value, Pointer(scratch - _HEADER_BYTES, I32)
        used = smaller(self.slots, n)
        start = self.tags.address - used * (k_row + v_row)
        self.matrices = Matrix(start, k_row, k.channels), Matrix(start + used * k_row, v_row, v.channels)

        held = Pointer(scratch, I64) + -2
        with when(self.would_help & (held[0].equals(v.start) & held[1].equals(k.start) ^ 1)):
            held[0], held[1] = v.start, k.start
            for slot in loop(0, used, 16):
                self.tags[slot] = constant(I32, -1, 16)

    def slot(self, key: Value) -> Value:
        return key.convert("sext", I64) & self.slots - 1

    def holds(self, key: Value) -> Value:
        return self.tags[self.slot(key)].equals(key)

    def find_missing(self, keys: Pointer, count: Value, missing: Pointer) -> Value:
        """Returns how many there are."""
        found = Variable(constant(I64, 0))
        for at in loop(0, count, unroll=2):
            missing[found.value] = key = keys[at]
            found.value += (self.holds(key) ^ 1).convert("zext", I64)
        return found.value

    def copy(self, keys: Pointer, count: Value) -> None:
        variant = self.variant
        for at in loop(0, count):
            key, slot = keys[at], self.slot(keys[at])
            self.tags[slot] = key
            for original, copied in zip(self.originals, self.matrices, strict=True):
                row, copy = Pointer(original.address(key), variant.stored), Pointer(copied.address(slot), variant.word)
                for parts in row_chunks(original.channels, variant.width * variant.pack, (4, 1)):
                    for part in parts:
                        copy[part[0] // variant.pack] = variant.load_words(row, part)
