# Builds and runs ddplaunch on CPUs.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - libprotobuf # LibTorch's CMake package asks for it, and LibTorch fixes its version.
  - gxx_linux-64=15.3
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
  - libparquet=25
  - gtest=1.17
  - gmock=1.17
