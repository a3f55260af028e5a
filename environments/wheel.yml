# As cuda.yml, but with the LibTorch and NCCL of PyTorch's own wheel.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
  - gxx_linux-64=14.4
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - libboost-devel=1.91
  - spdlog=1.17
  - fmt=12.1
  - cli11=2.7
  - libhwloc=2.15
  - xxhash=0.8
  - zlib=1.3
  - gtest=1.17
  - gmock=1.17
  - pip: [torch==2.11.0, numpy, safetensors, transformers==5.27.1, timm==1.0.32, torchvision==0.26.0]
