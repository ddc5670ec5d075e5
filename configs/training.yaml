# yaml-language-server: $schema=schema.json
# Both passes, `auto` against PyTorch's best backward pass for each mask. Needs the torch extra.
mode: [forward, backward]
d: 64
budget: 0.5
grids:
  - {mask: "dense:n=4096", d: 128, heads: 2, kernel: [auto, torch-sdpa]}
  - {mask: "causal:n=1024", heads: 12, kernel: [auto, torch-sdpa]}
  - {mask: "window:n=8192,radius=128", heads: 4, kernel: [auto, torch-sparse]}
  - {mask: "neighborhood:side=96,radius=6", heads: 4, kernel: [auto, torch-sparse]}
  - {mask: "random:n=8192,density=0.01", heads: 4, kernel: [auto, torch-sparse]}
  - {mask: "powerlaw:n=65536,degree=32", kernel: [auto, torch-sparse]}
