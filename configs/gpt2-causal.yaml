# yaml-language-server: $schema=schema.json
# One attention layer of GPT-2, reading the packed output of its QKV projection.
mask: dense:n=1024
causal: true
layout: packed
batch: 4
heads: 12
d: 64
