# For rattler-build; scripts/package runs it. The versions are those of environments/cpu.yml.
package:
  name: ddplaunch
  version: 0.6.0

source:
  path: ../..

build:
  string: cpu_${{ hash }}_0
  script:
    - cmake -B build -G Ninja -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_PREFIX_PATH="$PREFIX"
      -DCMAKE_INSTALL_LIBDIR=lib -DDDPLAUNCH_BUILD_EXAMPLES=OFF
    - cmake --build build --parallel ${{ env.get("DDPLAUNCH_BUILD_JOBS", default="2") }}
    - cmake --install build

requirements:
  build:
    - gxx_linux-64 15.3.*
    - sysroot_linux-64 2.28.*
    - cmake 4.4.*
    - ninja
  host:
    - libtorch ==2.14.1 cpu_mkl*
    - libprotobuf
    - libboost-devel 1.91.*
    - spdlog 1.17.*
    - fmt 12.1.*
    - cli11 2.7.*
    - libhwloc 2.15.*
    - xxhash 0.8.*
  run:
    # LibTorch promises no binary compatibility at all.
    - libtorch ==2.14.1 cpu_mkl*

tests:
  - script:
      - ddplaunch --version
      - ddplaunch check --device cpu

about:
  summary: torchrun and DistributedDataParallel for LibTorch
  license: MIT
  license_file: LICENSE
