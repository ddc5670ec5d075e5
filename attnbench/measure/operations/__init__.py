"""What is computed. An operation owns its inputs and outputs, their gold, and its flops and bytes."""

from attnbench.measure.operations.backward import Backward
from attnbench.measure.operations.forward import Forward
from attnbench.measure.operations.operation import Operation
from attnbench.problem.problem import Problem


def operation_of(problem: Problem) -> Operation:
    return Backward(problem) if problem.backward else Forward(problem)
