// A CUDA kernel: one warp for each row, with an online softmax.
//
//     attnbench run --mask random:n=8192,density=0.01 --kernel examples/csr_warp.cu --kernel-arg warps=8
//
// attnbench: dtypes = fp32
// attnbench: tunable warps = 4
// attnbench: block = 32, warps
// attnbench: grid = ceil(m / warps), heads
// attnbench: require = dv <= 512 and heads <= 65535

constexpr int PER_LANE = (ATTNBENCH_DV + 31) / 32;

extern "C" __global__ void attention(const long long* indptr, const int* indices, const float* q, const float* k,
                                     const float* v, float* out, int heads, int group, int m, int n, int d, int dv,
                                     double scale, double out_scale) {
  const int lane = threadIdx.x;
  const long long row = blockIdx.x * ATTNBENCH_WARPS + threadIdx.y, head = blockIdx.y;
  if (row >= m) return;
  q += (head * m + row) * d;
  out += (head * m + row) * dv;
  k += head / group * n * d;
  v += head / group * n * dv;

  float top = -3e38f, total = 0, sums[PER_LANE] = {};
  for (long long entry = indptr[row]; entry < indptr[row + 1]; entry++) {
    const long long key = indices[entry];
    float score = 0;
    for (int c = lane; c < d; c += 32) score += q[c] * k[key * d + c];
    for (int step = 16; step; step /= 2) score += __shfl_xor_sync(~0u, score, step);
    score *= float(scale);

    const float new_top = fmaxf(top, score), decay = expf(top - new_top), weight = expf(score - new_top);
    for (int i = 0; i < PER_LANE; i++)
      if (lane + 32 * i < dv) sums[i] = sums[i] * decay + weight * v[key * dv + lane + 32 * i];
    total = total * decay + weight;
    top = new_top;
  }
  for (int i = 0; i < PER_LANE; i++)
    if (lane + 32 * i < dv) out[lane + 32 * i] = total > 0 ? sums[i] / total : 0;
}
