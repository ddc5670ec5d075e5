"""What NVIDIA's compiler makes of each family of GPU kernels: `python benchmarks/machine_code.py [80 86 90 ...]`.

It needs no GPU, but the `dev` extra and `pip install nvidia-cuda-nvdisasm`. A turn is one pass of a kernel's main loop.
Its waits are the trips to global memory that follow one another, and so cannot overlap.
"""

import argparse
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.row_launch import RowLauncher
from attnbench.kernels.cuda.runtime import Specs
from attnbench.kernels.cuda.tile_blocks import heights
from attnbench.kernels.cuda.tile_launch import TileLauncher
from attnbench.kernels.cuda.variant import NO_FLAGS, Flag, Variant
from attnbench.problem.dtypes import FP16, FP32, INT8


class Multiprocessor(NamedTuple):
    shared_bytes: int
    threads: int


MULTIPROCESSORS = {
    80: Multiprocessor(164 << 10, 2048),
    86: Multiprocessor(100 << 10, 1536),
    89: Multiprocessor(100 << 10, 1536),
    90: Multiprocessor(228 << 10, 2048),
    100: Multiprocessor(228 << 10, 2048),
    120: Multiprocessor(100 << 10, 1536),
}
RESERVED_BYTES = 1024  # of shared memory, for each block
TERMS = Flag.BIAS | Flag.ALIBI | Flag.SOFTCAP | Flag.SINKS


class Compiled(NamedTuple):
    ptx: str
    binary: bytes
    log: str  # with ptxas's report

    @property
    def registers(self) -> int:
        return int(re.findall(r"Used (\d+) registers", self.log)[0])

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


class Instruction(NamedTuple):
    address: int
    text: str
    signals: int  # the scoreboard that says when its result has come; 7 for none
    waits_for: int  # a bit for each scoreboard


def compile_program(program: Program, architecture: int) -> Compiled:
    from cuda.bindings import nvrtc

    _, unit = nvrtc.nvrtcCreateProgram(program.source.encode(), program.name.encode(), 0, [], [])

    def fetch(what: str) -> bytes:
        text = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(unit)[1])  # Python shares its one-byte `bytes`
        getattr(nvrtc, f"nvrtcGet{what}")(unit, text)
        return bytes(text)

    options = [option.encode() for option in (*program.options(architecture), "--ptxas-options=-v")]
    (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), options)
    log = fetch("ProgramLog").decode().rstrip("\0")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(log)
    compiled = Compiled(fetch("PTX").decode(), fetch("CUBIN"), log)
    nvrtc.nvrtcDestroyProgram(unit)
    return compiled


def programs_of(variant: Variant, architecture: int) -> list[Program]:
    shared_limit = MULTIPROCESSORS[architecture].shared_bytes - RESERVED_BYTES
    specs = Specs(f"sm_{architecture}", divmod(architecture, 10), 1, shared_limit, 0, "")
    return (RowLauncher if variant.kernel == "rows" else TileLauncher).programs(variant, specs)


def resident_blocks(program: Program, registers: int, architecture: int) -> int:
    """A warp's registers come in steps of 256, out of 16,384 in each quarter of a multiprocessor."""
    limits, warps = MULTIPROCESSORS[architecture], 4 * (16384 // (-(-registers // 8) * 256))
    by_shared = limits.shared_bytes // (program.shared + RESERVED_BYTES)
    return min(32 * warps // program.threads, by_shared, limits.threads // program.threads)


def disassemble(binary: bytes) -> list[Instruction]:
    from_wheel = next(Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin/nvdisasm"), None)
    if not (nvdisasm := shutil.which("nvdisasm") or from_wheel):
        raise SystemExit("this needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary)
        listing = subprocess.check_output(
            [nvdisasm, "--print-code", "--print-instruction-encoding", file.name], text=True
        )
    for label, address in re.findall(r"^(\.L_\w+):\n(?=(?:\S.*\n)*\s+/\*(\w+)\*/)", listing, re.MULTILINE):
        listing = listing.replace(f"`({label})", f"0x{address}")
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);\s+/\* \w+ \*/\s+/\* (\w+) \*/", listing)
    return [
        Instruction(int(at, 16), text, int(high, 16) >> 46 & 7, int(high, 16) >> 52 & 63) for at, text, high in found
    ]


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """The innermost loop that holds all the tensor cores' work, or else the first that gathers keys and weighs them."""
    branches = [(int(to[1], 16), x.address) for x in code if (to := re.search(r"\bBRA\b.* (0x\w+)", x.text))]
    end = max(x.address for x in code if "EXIT" in x.text)  # what lies beyond are rare paths that jump back
    loops = [[x for x in code if first <= x.address <= last] for first, last in branches if first < last < end]

    def count(loop: list[Instruction], name: str) -> int:
        return sum(name in x.text for x in loop)

    return max(loops, key=lambda loop: (count(loop, "MMA"), count(loop, "MUFU"), -len(loop)))


def count_waits(loop: list[Instruction]) -> int:
    """A wait counts if its load began after the last wait that counted."""
    waits, began_after = 0, dict[int, int]()
    for instruction in loop:
        awaited = [began_after.pop(x) for x in list(began_after) if instruction.waits_for >> x & 1]
        if waits in awaited:
            waits += 1
        if re.search(r"\bLDG\b", instruction.text):
            began_after[instruction.signals] = waits
    return waits


def families(architecture: int) -> Iterator[Variant]:
    types = {"rows": (FP32, FP16, INT8), "tile": (FP32, FP16, INT8), "hopper": (FP16,) if architecture == 90 else ()}
    for kernel, dtypes in types.items():
        features = (
            [TERMS | Flag.LSE] if kernel == "hopper" else [TERMS | Flag.LSE, Flag.BACKWARD, Flag.BACKWARD | TERMS]
        )
        for dtype, flags in [(x, NO_FLAGS) for x in dtypes] + [(FP16, x) for x in features if dtypes]:
            for d in (64, 128):
                for height in (64,) if kernel == "rows" else heights(kernel, dtype, d, d, flags):
                    yield Variant(kernel, dtype, d, d, flags, height=height)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", type=int, default=[90], help=f"among {list(MULTIPROCESSORS)}")
    parser.add_argument("--kernel", choices=["rows", "tile", "hopper"])
    arguments = parser.parse_args()
    if unknown := set(arguments.architectures) - set(MULTIPROCESSORS):
        parser.error(f"the multiprocessors of sm_{unknown.pop()} are not known here")
    for architecture in arguments.architectures:
        columns = "variant", "pass", "keys a turn", "registers", "spilled", "blocks", "waits", "instructions"
        table = Table(*columns, title=f"sm_{architecture}", box=None)
        for variant in families(architecture):
            for program in programs_of(variant, architecture):
                if not program.name.startswith(variant.kernel) or arguments.kernel not in (None, variant.kernel):
                    continue
                constants, compiled = dict(program.constants), compile_program(program, architecture)
                loop = main_loop(disassemble(compiled.binary))
                which = "by keys" if constants["BY_KEYS"] else "by queries"
                keys = constants.get("STEP") or constants["UNROLL"]
                blocks = resident_blocks(program, compiled.registers, architecture)
                counts = keys, compiled.registers, compiled.spilled_bytes, blocks, count_waits(loop), len(loop)
                table.add_row(str(variant), which, *map(str, counts))
        Console(width=160).print(table)


if __name__ == "__main__":
    main()
