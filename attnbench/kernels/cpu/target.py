"""What the CPU that Numba compiles for can do."""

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


@cache
def target() -> Target:
    # Numba keeps the host's features under NUMBA_CPU_NAME, though whoever sets it wants that CPU's kernels.
    features = config.CPU_FEATURES
    if features is None:
        features = "" if config.CPU_NAME else codegen.get_host_cpu_features()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    machine = family.create_target_machine(cpu=config.CPU_NAME or llvm.get_host_cpu_name(), features=features)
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
