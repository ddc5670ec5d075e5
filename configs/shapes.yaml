# yaml-language-server: $schema=schema.json
# Shapes away from the usual ones, `auto` against the dense peers. Needs the torch, onnxruntime and openvino extras.
kernel: [auto, torch-sdpa, onnxruntime, openvino]
mask: dense:n=1024
heads: 4
grids:
  - {d: [16, 31, 96, 256]}
  - {d: [1024, 4096], heads: 1}
  - {mask: "dense:m=1,n=32768", d: 128, heads: [1, 8]}
  - {mask: "dense:m=1,n=32768", d: 128, heads: 32, kv_heads: 8}
  - {mask: "dense:n=64", heads: [1, 512]}
  - {causal: true, heads: 12, kv_heads: 2}
  - {causal: true, heads: 12, batch: 4, layout: [bhsd, bshd, packed]}
  - {lengths: [1024, 700, 300, 50]}
  - {dtype: fp64}
  - {threads: 1}
  - mask: null
    head_mask: ["window:n=1024,radius=16", "window:n=1024,radius=128", "causal:n=1024", "random:n=1024,density=0.05"]
