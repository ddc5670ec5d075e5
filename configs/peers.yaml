# yaml-language-server: $schema=schema.json
# Fifteen workloads, `auto` against every peer.
# Needs the torch, onnxruntime and openvino extras, and a C++ compiler for FlexAttention.
# These head counts suit a CPU; for a GPU add --backend gpu --dtype fp16, and raise --batch to fill it.
kernel: [auto, torch-sdpa, torch-cudnn, torch-flex, torch-sparse, onnxruntime, openvino]
d: 64
budget: 1
grids:
  - {mask: "dense:n=512", d: 128, heads: 256}
  - {mask: "dense:n=4096", d: 128, heads: 2}
  - {mask: "causal:n=1024", heads: 48}
  - {mask: "causal:n=4096", d: 128, heads: 2}
  - {mask: "dense:n=2048", padding: 0.2, heads: 8}
  - {mask: "window:n=8192,radius=128", heads: 8}
  - {mask: "longformer:n=4096,radius=256,every=256", heads: 8}
  - {mask: "bigbird:n=4096,block=64", heads: 8}
  - {mask: "dilated:n=4096,radius=512,dilation=4", heads: 8}
  - {mask: "neighborhood:side=96,radius=6", heads: 8}
  - {mask: "documents:n=8192,count=16,seed=0&causal", d: 128, heads: 4}
  - {mask: "random:n=512,density=0.1", heads: 64}
  - {mask: "random:n=8192,density=0.01", heads: 4}
  # No method that visits every pair or every block can take these two.
  - {mask: ["stencil:side=64", "powerlaw:n=262144,degree=32"], kernel: [auto, torch-sparse]}
