# yaml-language-server: $schema=schema.json
# int8 attention with a fifth of the keys padded, from short sequences to long.
mask: {pattern: dense, n: [64, 128, 192, 256, 320, 384, 448, 512, 1024, 2048, 4096]}
padding: 0.2
d: [64, 128]
batch: 2
heads: 8
dtype: int8
