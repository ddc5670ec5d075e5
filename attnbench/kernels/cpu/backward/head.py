"""One head's tensors, and what both kernels do with a window's rows before and after its keys."""

import operator

from attnbench.kernels.cpu.backward.steps import real_zeros, write_sum
from attnbench.kernels.cpu.row_steps import Matrix
from attnbench.kernels.cpu.simd import I32, I64, Pointer, Value, Variable, fma, loop, select, when
from attnbench.kernels.cpu.terms import add_in_base_2
from attnbench.kernels.cpu.variant import Fields, Variant
from attnbench.kernels.cpu.vectors import across, row_chunks


class Head:
    """Writes code, given a CALL, a STAGE and a TASK."""

    def __init__(self, variant: Variant, args: Fields, stage: Fields, task: Fields) -> None:
        self.variant, self.args, self.stage, self.task = variant, args, stage, task
        d, dv = variant.d or args.d, variant.dv or args.dv
        self.q, self.k, self.grad_q = (self._matrix(name, d) for name in ("q", "k", "grad_q"))
        self.v, self.out, self.grad = (self._matrix(name, dv) for name in ("v", "out", "grad"))
        self.k_sums, self.v_sums = Matrix(task.k_sums, task.k_sums_row, d), Matrix(task.v_sums, task.v_sums_row, dv)

    def _matrix(self, name: str, channels: Value | int) -> Matrix:
        return Matrix(getattr(self.task, name), getattr(self.args, f"{name}_row"), channels)

    def rows(self, item: Value) -> Pointer:
        """-1 marks an unused lane."""
        return Pointer(self.stage.rows, I32) + item * self.variant.lanes

    def read_rows(self, item: Value, lses: Pointer, deltas: Pointer) -> None:
        """Each row's lse in base 2, and its delta, which is `grad . out`.

        The lse becomes NaN if the row's `grad` is not finite. That takes the fault to dV, though dV is summed from a
        finite copy.
        """
        variant, task = self.variant, self.task
        for lane in loop(0, variant.lanes):
            row = self.rows(item)[lane].convert("sext", I64)
            with when(row >= 0):
                grad, out = (Pointer(matrix.address(row), variant.stored) for matrix in (self.grad, self.out))
                delta, fault = Variable(real_zeros(variant)), Variable(real_zeros(variant))
                for (part,) in row_chunks(self.out.channels, variant.width):
                    gradient = variant.load_reals(grad, part)
                    delta.value = fma(gradient, variant.load_reals(out, part), delta.value)
                    fault.value = fma(gradient, 0, fault.value)
                lse = Pointer(task.lse, variant.real)[row]
                lses[lane] = add_in_base_2(variant, lse, across(fault.value, operator.add)[0])
                deltas[lane] = total = across(delta.value, operator.add)[0]
                with when(self.args.deltas > 0):
                    Pointer(task.deltas, variant.real)[row] = total

    def put_query_gradients(self, item: Value, sums: Value) -> None:
        """Each row of `sums` goes to dQ, or to its partial."""
        variant, size = self.variant, self.args.partial_size
        for lane in loop(0, variant.lanes):
            row = self.rows(item)[lane]
            slot = Pointer(self.stage.slots, I32)[item * variant.lanes + lane].convert("sext", I64)
            with when(row >= 0):
                to = Pointer(select(slot < 0, self.grad_q.address(row), self.task.partials + slot * size), variant.real)
                write_sum.emit(variant, to, slot < 0, sums + lane * size, size, 1, self.q.channels)
