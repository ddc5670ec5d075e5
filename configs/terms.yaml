# yaml-language-server: $schema=schema.json
# What each score term costs. Needs the torch extra.
mask: causal:n=4096
d: 128
heads: 2
kernel: [auto, torch-sdpa]
budget: 1
grids: [{}, {alibi: true}, {softcap: 50}, {sinks: true}, {return_lse: true}, {bias: normal}, {edge_bias: normal}]
