#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDAStream.h>  // It includes CUDA's own headers.

#include <iostream>

int main() {
  std::cout << "sum " << at::ones({3}).sum().item<int>() << ", CUDA's kernels "
            << (at::detail::getCUDAHooks().hasCUDART() ? "loaded" : "missing") << '\n';
}
