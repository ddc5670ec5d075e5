import ctypes
import gc
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from attnbench import InputError
from attnbench.conformance import check_case
from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel
from attnbench.stages import record_stages

# Checks each promise of the header, and writes what it was told into the first row of each head.
WITNESS = r"""
#include <stdlib.h>
#include <string.h>
#include "attnbench.h"
#ifdef _OPENMP
#include <omp.h>
#endif
int live, threads_at_load;
__attribute__((constructor)) static void loaded(void) { threads_at_load = atoi(getenv("OMP_NUM_THREADS")); }
int32_t attnbench_dtypes(void) { return ATTNBENCH_FP64 | ATTNBENCH_INT8; }
const char *attnbench_tunables(void) { return "tile unroll"; }
const char *attnbench_unsupported(const attnbench_problem *p) { return p->d == 13 ? "13 is unlucky" : 0; }
int attnbench_prepare(const attnbench_problem *p, void **state) {
    if (!strcmp(p->args, "tile=0")) return 22;
    live++;
    *state = strdup(p->args);
    return 0;
}
void attnbench_free(void *state) { live--; free(state); }
int attnbench_run(const attnbench_problem *p, void *state, const attnbench_head *heads, int64_t count) {
    if (strcmp(state, "tile=4 unroll=2")) return 5;
    if (((uintptr_t)p->indptr | (uintptr_t)p->indices) % 64) return 6;
#ifdef _OPENMP
    if (omp_get_max_threads() != p->threads) return 7;
#endif
    for (const attnbench_head *h = heads; h < heads + count; h++) {
        if (((uintptr_t)h->q | (uintptr_t)h->k | (uintptr_t)h->v | (uintptr_t)h->out) % 64) return 8;
        const double *q = h->q, *k = h->k, *v = h->v;
        int64_t last = p->indptr[p->m] - 1;
        double told[] = {count, p->n, p->scale, last + 1, p->indices[last], q[p->d], k[p->d], v[p->dv]};
        memcpy(h->out, told, sizeof told);
    }
    return 0;
}
"""
STAGED = r"""
#include "attnbench.h"
int attnbench_run(const attnbench_problem *p, void *state, const attnbench_head *heads, int64_t count) {
    *(float *)heads->out = p->mark_stage != 0;
    attnbench_stage(p, "scores");
#pragma omp parallel
    attnbench_stage(p, "values");
    return 0;
}
"""


@pytest.fixture(params=["current header", "released header"])
def witness(request, build_library):
    """The folder `released` holds the header of version 0.1.0, which libraries in the wild were compiled against."""
    flags = ["-iquote", Path(__file__).with_name("released")] if request.param == "released header" else []
    return build_library(WITNESS, *flags)


def exported(path, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(path), name).value


def test_the_library_gets_what_the_header_promises(witness, small_case):
    padded = np.arange(7) >= np.array([[7], [4]])
    problem, tensors = small_case("fp64", d=9, scale=0.25, threads=3, key_padding=padded)
    tensors = replace(tensors, q=tensors.q.swapaxes(1, 2).copy().swapaxes(1, 2))
    before = dict(os.environ)
    prepared = find_kernel(witness, "cpu").prepare(problem, tensors, tile=4, unroll=2)
    tensors.q[...] += 1  # staged copies must be made in the call
    out = prepared.call()
    for item, head in np.ndindex(2, 4):
        second_rows = tensors.q[item, head, 1, 0], tensors.k[item, head // 2, 1, 0], tensors.v[item, head // 2, 1, 0]
        assert list(out[item, head, 0, :8]) == [4, 7, 0.25, *[(25, 6), (19, 3)][item], *second_rows]
    assert np.isnan(out[:, :, 1:]).all()
    assert (exported(witness, "threads_at_load"), exported(witness, "live")) == (3, 2)
    assert dict(os.environ) == before
    del prepared
    gc.collect()
    assert exported(witness, "live") == 0


def test_the_thread_count_follows_each_problem(witness, small_case):
    kernel = find_kernel(witness, "cpu")
    prepared = [kernel.prepare(*small_case("fp64", d=8, threads=threads), tile=4, unroll=2) for threads in (1, 5)]
    assert [one.call()[0, 0, 0, 0] for one in prepared] == [8, 8]


def test_the_library_declares_what_it_takes(witness, small_case):
    kernel = find_kernel(witness, "cpu")
    assert (kernel.tunables, kernel.dtypes) == (("tile", "unroll"), ("fp64", "int8"))
    problem = small_case("fp64", threads=5)[0]
    assert why_unsupported(kernel, problem) is None
    assert exported(witness, "threads_at_load") == 5
    assert why_unsupported(kernel, replace(problem, softcap=1.0)) == "it does not take softcap"
    assert why_unsupported(kernel, small_case("int8", d=13)[0]) == "13 is unlucky"


def test_a_library_marks_its_stages_only_while_they_are_recorded(build_library, small_case):
    call = find_kernel(build_library(STAGED), "cpu").prepare(*small_case(threads=2)).call
    with record_stages() as seconds:
        assert call()[0, 0, 0, 0] == 1
    assert list(seconds) == ["scores", "values"]
    assert call()[0, 0, 0, 0] == 0


def test_a_library_rebuilt_at_the_same_path_runs_as_its_new_code(build_library, small_case, tmp_path):
    for version in (2, 3):
        os.replace(build_library(STAGED.replace("p->mark_stage != 0", str(version))), tmp_path / "libmine.so")
        assert find_kernel(f"{tmp_path}/libmine.so", "cpu").prepare(*small_case()).call()[0, 0, 0, 0] == version


@pytest.mark.usefixtures("build_library")
def test_the_hint_for_a_c_file_is_a_command_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parents[3] / "examples/csr_openmp.c", "my kernel.c")
    with pytest.raises(InputError, match="source code") as refusal:
        find_kernel("my kernel.c", "cpu")
    subprocess.run(str(refusal.value).splitlines()[-1], shell=True, check=True)
    assert check_case("libmy kernel.so", "window", "fp32").status == "passed"


def test_a_status_is_an_error(witness, small_case):
    kernel = find_kernel(witness, "cpu")
    with pytest.raises(RuntimeError, match=r"attnbench_prepare .* status 22"):
        kernel.prepare(*small_case("fp64", d=8), tile=0)
    with pytest.raises(RuntimeError, match=r"attnbench_run .* status 5"):
        kernel.prepare(*small_case("fp64", d=8)).call()


def test_a_library_that_fails_to_load_shows_its_real_error(build_library, small_case):
    flags = ["-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else []
    problem = replace(small_case()[0], lse=True)
    for source, words in [
        ('const char *attnbench_features(void) { return "lse"; }', "has no attnbench_forward"),
        ("int helper(void); int attnbench_run(void) { return helper(); }", "symbol.*helper"),
        (STAGED + 'const char *attnbench_features(void) { return "alibis"; }', "did you mean alibi"),
    ]:
        with pytest.raises(InputError, match=words):
            why_unsupported(find_kernel(build_library(source, *flags), "cpu"), problem)
    with pytest.raises(InputError, match="has no attnbench_run"):
        why_unsupported(find_kernel(build_library("int other;"), "cpu"), small_case()[0])
