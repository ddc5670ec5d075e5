"""Users' kernels of each form that opt in to the terms and the backward pass, against the formula."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel
from attnbench.problem.problem import FEATURES
from tests.kernels.cuda.host_model import host_gpu
from tests.kernels.reference import check, problems

HERE = Path(__file__).parent
LIBRARY = r"""
#include <math.h>
#include "attnbench.h"
#include "every_feature.h"
const char *attnbench_features(void) { return "bias edge_bias alibi softcap sinks lse backward"; }
static int each_row(const attnbench_problem *p, const attnbench_head *h, const attnbench_extras *x, int64_t count,
                    void (*row)(Head, int)) {
    static const attnbench_extras none;
    for (int64_t i = 0; i < count; i++) {
        Head head = {(const long long *)p->indptr, p->indices, h[i].q, h[i].k, h[i].v, h[i].out,
                     p->m, p->n, p->d, p->dv, p->scale, x ? x + i : &none};
        for (int r = 0; r < p->m; r++) row(head, r);
    }
    return 0;
}
#define FIRST const attnbench_problem *p, void *state, const attnbench_head *h
int attnbench_run(FIRST, int64_t count) { return *p->features || each_row(p, h, 0, count, forward_row); }
int attnbench_forward(FIRST, const attnbench_extras *x, int64_t n) { return each_row(p, h, x, n, forward_row); }
int attnbench_backward(FIRST, const attnbench_extras *x, int64_t n) { return each_row(p, h, x, n, backward_row); }
"""
CUDA_FILE = r"""
// attnbench: features = bias, edge_bias, alibi, softcap, sinks, lse, backward
// attnbench: grid = heads
// attnbench: block = m
// attnbench: backward_block = 1
#define ROW_FUNCTION __device__ inline
#include "every_feature.h"
#define PARAMETERS const long long* indptr, const int* indices, const float* q, const float* k, const float* v, \
    float* out, int heads, int group, int m, int n, int d, int dv, double scale, double, const attnbench_extras* x
#define HEAD(h) Head{indptr, indices, q + h * m * d, k + h / group * n * d, v + h / group * n * dv, out + h * m * dv, \
    m, n, d, dv, float(scale), x + h}
#if ATTNBENCH_BACKWARD
extern "C" __global__ void attention_backward(PARAMETERS) {
  for (int row = 0; row < m; row++) backward_row(HEAD(blockIdx.x), row);
}
#else
extern "C" __global__ void attention(PARAMETERS) { forward_row(HEAD(blockIdx.x), threadIdx.x); }
#endif
"""


def forward(q, k, v, mask, scale, **features):
    return attnbench.attention(q, k, v, mask, scale=scale, kernel="numpy-dense", **features)


def backward(grad, q, k, v, out, lse, mask, scale, **features):
    return attnbench.attention_backward(grad, q, k, v, out, lse, mask, scale=scale, kernel="numpy-dense", **features)


forward.features, forward.backward = FEATURES, backward


def check_any_problem(kernel, examples, **forms):
    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(problem=problems(kernel.features, **forms))
    def check_one(problem):
        assert why_unsupported(kernel, problem) is None
        check(kernel, problem)

    check_one()


def test_a_function_gets_the_arguments_of_attention():
    check_any_problem(find_kernel(forward, "cpu"), 60)


def test_the_example():
    kernel = find_kernel(str(HERE.parents[2] / "examples/terms_and_backward.py"), "cpu")
    check_any_problem(kernel, 30, dtypes=kernel.dtypes)


def test_a_c_library(build_library):
    check_any_problem(find_kernel(build_library(LIBRARY, f"-I{HERE}"), "cpu"), 60, dtypes=["fp32"])


@pytest.fixture
def cuda_file(tmp_path):
    shutil.copy(HERE / "every_feature.h", tmp_path)
    (tmp_path / "mine.cu").write_text(CUDA_FILE)
    return find_kernel(f"{tmp_path}/mine.cu", "gpu")


@pytest.mark.parametrize("is_backward", [False, True])
def test_a_cuda_file_on_the_host_model(cuda_file, is_backward):
    every_term = problems(("bias", "edge_bias", "alibi", "softcap", "sinks"), ["fp32"], [(5, 12)], chance=1)

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(problem=every_term)
    def check_one(problem):
        check(cuda_file, replace(problem, backward=is_backward, lse=not is_backward))

    with host_gpu():
        check_one()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(data=st.data(), feature=st.sampled_from(["bias", "edge_bias", "alibi", "softcap", "sinks", "lse", "backward"]))
def test_a_parameter_alone_declares_no_feature(data, feature):
    kernel = find_kernel(lambda q, k, v, mask, scale, bias=0, softcap=0, **others: q, "cpu")
    assert kernel.tunables == ("bias", "softcap")
    assert why_unsupported(kernel, data.draw(problems([feature], chance=1))) == f"it does not take {feature}"
