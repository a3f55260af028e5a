# PyTorch and torchrun, for the tests and the benchmark to compare with. Same kernels as cpu.yml.
channels: [conda-forge, nodefaults]
dependencies:
  - pytorch=2.14.1=cpu_mkl*
  - python=3.13
  - numpy=2
  - safetensors=0.7
