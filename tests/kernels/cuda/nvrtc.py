"""Compiling with no GPU and no driver, with the options that CuPy gives NVRTC."""

import pytest

NO_NVRTC = "needs NVRTC: the `dev` extra installs it on Linux"


def compile_program(program, capability):
    """The PTX, the binary, and the log with ptxas's report."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason=NO_NVRTC)
    try:
        _, unit = nvrtc.nvrtcCreateProgram(program.source.encode(), program.name.encode(), 0, [], [])
    except RuntimeError:
        pytest.skip(NO_NVRTC)

    def fetch(size_of, read):
        text = b" " * size_of(unit)[1]
        read(unit, text)
        return text

    from_cupy = "--std=c++17", "-ftz=true", f"-arch=sm_{capability}", "--device-as-default-execution-space"
    options = [option.encode() for option in (*program.options, *from_cupy, "--ptxas-options=-v")]
    (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), options)
    log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
    binary = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    nvrtc.nvrtcDestroyProgram(unit)
    return ptx, binary, log
