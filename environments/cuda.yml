# Builds and runs ddplaunch with CUDA and NCCL. Running on a GPU needs a driver for CUDA 13.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.10.0=cuda130*
  - libprotobuf # LibTorch's CMake package asks for it, and LibTorch fixes its version.
  - nccl=2.29
  - cuda-version=13.2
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
  - libarchive=3.8=lgpl*
  - libparquet=24
  - gtest=1.17
  - gmock=1.17
