"""The tensors that the harness hands to kernels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from attnbench.devices.device import Device, Outputs
from attnbench.measure.operations import Operation
from attnbench.measure.progress import announce
from attnbench.problem.inputs import Inputs, bits, negated
from attnbench.problem.layouts import allocate
from attnbench.problem.tensors import Scales, Tensors

Signs = dict[str, Any]  # for "d" and "dv", the channels that are negated


class WrongError(Exception):
    """The kernel is wrong, for the reason in the message."""


class Buffers:
    """An operation's tensors on a device, in the problem's layout."""

    def __init__(self, operation: Operation, device: Device) -> None:
        self.operation, self.device = operation, device
        specs = operation.inputs | operation.outputs
        device.require_memory(2 * sum(spec.nbytes for spec in specs.values()), "holding and checking the tensors")
        self.tensors = allocate(operation.problem, specs, device.xp)

    def scaled(self, scales: Scales) -> Tensors:
        return replace(self.tensors, scales=scales)

    def write(self, inputs: Inputs, signs: Signs | None = None) -> None:
        for name, array in inputs.arrays.items():
            values = self.device.upload(bits(array)).view(array.dtype)
            bits(getattr(self.tensors, name))[...] = bits(self.with_signs(name, values, signs))
        self.device.synchronise()

    def poison_outputs(self) -> None:
        """All ones is NaN in every float type, and -128 is outside the symmetric int8 range."""
        for name in self.operation.outputs:
            out = bits(getattr(self.tensors, name))
            out.fill(out.dtype.type(0x80 if out.itemsize == 1 else 256**out.itemsize - 1))
        self.device.synchronise()

    def with_signs(self, name: str, array: Any, signs: Signs | None) -> Any:
        channels = (self.operation.inputs | self.operation.outputs)[name].channels
        return negated(array, signs[channels]) if signs and channels else array

    def require_unchanged(self, inputs: Inputs) -> None:
        announce("checking")
        for name, array in inputs.arrays.items():
            if not (bits(getattr(self.tensors, name)) == self.device.upload(bits(array))).all():
                raise WrongError(f"it changed its input {name.upper() if len(name) == 1 else name}")

    def outputs(self, returned: Any) -> Outputs:
        """Each output: the array that a call returned for it, or else the tensor."""
        own = {name: getattr(self.tensors, name) for name in self.operation.outputs}
        given = {} if returned is None else returned if isinstance(returned, Mapping) else {"out": returned}
        for name, array in given.items():
            if (wanted := own.get(name)) is None:
                raise WrongError(f"it returned {name}, and the outputs are {', '.join(own)}")
            if not isinstance(array, type(wanted)):
                raise WrongError(f"it returned {type(array).__name__}, not a {self.device.xp.__name__} array")
            if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
                raise WrongError(f"it returned {array.dtype} {array.shape}, not {wanted.dtype} {wanted.shape}")
        return own | dict(given)
