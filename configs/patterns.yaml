# yaml-language-server: $schema=schema.json
# Four patterns at the same sparsities.
mask:
  pattern: [bigbird, random, window, global]
  n: [512, 1024, 2048]
  sparsity: [0.5, 0.7, 0.8, 0.9, 0.95, 0.98]
d: 64
heads: 8
