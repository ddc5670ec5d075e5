"""The same kernels, compiled for other CPUs."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from attnbench.kernels.cpu.target import Target, target
from attnbench.kernels.cpu.variant import Variant

ROOT = Path(__file__).parents[3]
QUICK = "any_shape or long_rows or 16_bit or nearest_even or past_a_tensor or inside_a_vector"


def run_python(arguments, cpu, features=""):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("cpu", "features", "needs", "vector_bytes", "selection"),
    [
        ("generic", "", "sse2", 16, QUICK),
        ("haswell", "", "avx2", 32, QUICK),
        ("haswell", "+avxvnni", "avxvnni", 32, "any_shape and int8"),
        ("skylake-avx512", "", "avx512bw", 64, "any_shape and (int8 or bf16)"),
    ],
    ids=["generic", "avx2", "avx2-vnni", "avx512-without-dot-products"],
)
def test_other_x86_cpus_match_the_formula(cpu, features, needs, vector_bytes, selection):
    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this CPU lacks {needs}")
    probe = "from attnbench.kernels.cpu.target import target; print(target().vector_bytes, target().int8_dot)"
    assert run_python(["-c", probe], cpu, features).split() == [str(vector_bytes), str(bool(features))]
    run_python(["-m", "pytest", "-qx", "tests/kernels/cpu/test_kernels.py", "-k", selection], cpu, features)


def test_the_instruction_set_says_when_it_is_held_back():
    if not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU lacks avx2")
    said = run_python(["-c", "from attnbench.kernels.cpu.target import *; print(*instruction_set())"], "generic")
    assert said.startswith("sse2 Numba is held to sse2 by NUMBA_CPU_NAME")


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
def test_the_kernels_compile_for_arm(dtype):
    """Arm has 32 registers of 16 bytes. Nothing in that variant may be particular to x86."""
    import numba

    from attnbench.kernels.cpu.backward import keys, rows, tile
    from attnbench.kernels.cpu.rows import rows_job
    from attnbench.kernels.cpu.tile import tile_job
    from attnbench.kernels.cpu.variant import job_signature

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(cpu="neoverse-n1")
    except RuntimeError:
        pytest.skip("this llvmlite has no Arm code generator")
    variant = Variant(dtype, Target(16, 32, target().converts_fp16, False, False))
    jobs = [(rows_job, 2), (tile_job, 16)]
    if dtype == "fp32":
        variant = replace(variant, bias=4, edge_bias=True, alibi=True, softcap=True, sinks=True, lse=True)
        jobs += [(rows.rows_job, 2), (tile.tile_job, 16), (keys.keys_job, 1)]
    for job, lanes in jobs:
        signature = job_signature(replace(variant, lanes=lanes))
        module = llvm.parse_assembly(numba.cfunc(signature, error_model="numpy")(job).inspect_llvm())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        assert "fmla" in machine.emit_assembly(module)
