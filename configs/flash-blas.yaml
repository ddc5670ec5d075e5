# yaml-language-server: $schema=schema.json
# Fused kernels against scores in memory, on one thread and on all.
mask: dense:n=512
batch: 8
heads: 32
d: 128
backend: cpu
kernel: [numpy-dense, numpy-flash, auto]
baseline: numpy-dense
threads: [1, all]
