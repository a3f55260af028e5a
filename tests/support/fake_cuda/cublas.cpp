// cuBLAS's calls. A product counts as one kernel.

#include <cublasLt.h>
#include <cublas_v2.h>

#include "tests/support/fake_cuda/driver.h"

namespace {

thread_local cudaStream_t products_stream = nullptr;

cublasStatus_t multiply(cudaStream_t stream) {
  fake_cuda::launch("a matrix product", stream);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Handle>
cublasStatus_t make_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(&products_stream);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// The name of a function that ignores its arguments is only an alias, as the headers declare them.
#define DOES_NOTHING(name)             \
  int ignored_##name() __asm__(#name); \
  int ignored_##name() { return 0; }
#define MULTIPLIES(name)               \
  int product_##name() __asm__(#name); \
  int product_##name() { return multiply(products_stream); }

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-*)
extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) { return make_handle(handle); }
cublasStatus_t cublasSetStream_v2(cublasHandle_t, cudaStream_t stream) {
  products_stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasSetWorkspace_v2)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasLtMatmul)

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t*, int* found) {
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}
}
// NOLINTEND(readability-*)
#pragma GCC visibility pop
