/* A kernel in C with OpenMP: one row at a time, with an online softmax.
 *
 *     cc -O3 -march=native -fopenmp -shared -fPIC -I "$(python -m attnbench.kernels.external)" \
 *         examples/csr_openmp.c -o libcsr.so -lm
 *     attnbench run --mask random:n=4096,density=0.01 --kernel libcsr.so --kernel auto
 */
#include <math.h>

#include "attnbench.h"

enum { MAX_DV = 512 };

const char *attnbench_unsupported(const attnbench_problem *p) {
    return p->dv > MAX_DV ? "dv must be at most 512" : 0;
}

static void attend_row(const attnbench_problem *p, const attnbench_head *head, int64_t row) {
    const float *q = (const float *)head->q + row * p->d;
    double top = -INFINITY, total = 0, sums[MAX_DV]; /* one float sum would drift on a long row */
    for (int64_t c = 0; c < p->dv; c++) sums[c] = 0;

    for (int64_t entry = p->indptr[row]; entry < p->indptr[row + 1]; entry++) {
        const float *k = (const float *)head->k + p->indices[entry] * p->d;
        const float *v = (const float *)head->v + p->indices[entry] * p->dv;
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t c = 0; c < p->d; c++) dot += q[c] * k[c];
        double score = dot * p->scale;
        if (score > top) {
            double decay = exp(top - score);
            for (int64_t c = 0; c < p->dv; c++) sums[c] *= decay;
            total *= decay;
            top = score;
        }
        double weight = expf(score - top);
        for (int64_t c = 0; c < p->dv; c++) sums[c] += weight * v[c];
        total += weight;
    }
    float *out = (float *)head->out + row * p->dv;
    for (int64_t c = 0; c < p->dv; c++) out[c] = total > 0 ? sums[c] / total : 0;
}

int attnbench_run(const attnbench_problem *p, void *state, const attnbench_head *heads, int64_t count) {
    (void)state;
#pragma omp parallel for collapse(2) schedule(dynamic, 16)
    for (int64_t head = 0; head < count; head++)
        for (int64_t row = 0; row < p->m; row++) attend_row(p, &heads[head], row);
    return 0;
}
