"""What the CPU that Numba compiles for can do."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import codegen, config

_PROBE = """
define void @probe(ptr %from, ptr %to) {
  %narrow = load <16 x half>, ptr %from
  %wide = fpext <16 x half> %narrow to <16 x float>
  %sum = fadd <16 x float> %wide, %wide
  store <16 x float> %sum, ptr %to
  ret void
}
"""


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    converts_fp16: bool
    bf16_dot: bool
    int8_dot: bool

    @property
    def name(self) -> str:
        """Such as "avx512+bf16+vnni"."""
        base = {64: "avx512", 32: "avx2"}.get(self.vector_bytes, "sse2" if self.registers == 16 else "neon")
        extras = {"bf16": self.bf16_dot, "vnni": self.int8_dot}
        return "+".join([base, *(name for name, present in extras.items() if present)])


@cache
def target() -> Target:
    # Numba keeps the host's features under NUMBA_CPU_NAME, though whoever sets it wants that CPU's kernels.
    features = config.CPU_FEATURES
    if features is None:
        features = "" if config.CPU_NAME else codegen.get_host_cpu_features()
    return _target_of(config.CPU_NAME or llvm.get_host_cpu_name(), features)


def instruction_set() -> tuple[str, str | None]:
    """The name of the kernels' instruction set, and a warning if Numba's settings hold it below the CPU's own."""
    best = _target_of(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if target() == best:
        return best.name, None
    settings = "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"
    cause = " and ".join(name for name in settings if name in os.environ) or "its configuration"
    return target().name, f"Numba is held to {target().name} by {cause}; this CPU has {best.name}"


def _target_of(cpu: str, features: str) -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    machine = family.create_target_machine(cpu=cpu, features=features)
    # A CPU's name implies features that LLVM will not list, but its code shows them.
    code = machine.emit_assembly(llvm.parse_assembly(_PROBE))
    vector_bytes = 64 if "%zmm" in code else 32 if "%ymm" in code else 16
    listed = set(features.split(","))
    return Target(
        vector_bytes=vector_bytes,
        registers=16 if family.name.startswith("x86") and vector_bytes < 64 else 32,
        converts_fp16="vcvtph2ps" in code or "fcvtl" in code,
        bf16_dot=vector_bytes == 64 and "+avx512bf16" in listed,
        int8_dot={64: "+avx512vnni", 32: "+avxvnni"}.get(vector_bytes) in listed,
    )
