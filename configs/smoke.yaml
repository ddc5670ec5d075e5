# yaml-language-server: $schema=schema.json
# Every built-in kernel in every type, on small problems. Without a GPU, its kernels are skipped rows.
kernel: [auto, numba-tile, numba-rows, numpy-flash, numpy-dense, cuda-tile, cuda-rows, cuda-hopper, cupy-dense]
dtype: [fp64, fp32, fp16, bf16, int8]
budget: 0.05
grids:
  - {mask: "bigbird:n=512,block=32", heads: 2}
  - {mask: "random:n=300,density=0.05", causal: true, padding: 0.2, batch: 2, heads: 4, kv_heads: 2, layout: bshd}
