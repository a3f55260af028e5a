#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "worker/runtime/tuning.h"

namespace ddplaunch {
namespace {

TEST(HostAllocator, AlignsAsLibTorchsKernelsExpectAndSaysWhenItIsOutOfMemory) {
  const at::Tensor earlier = at::ones({3});
  reuse_host_tensors_memory();
  std::vector<at::Tensor> tensors;
  for (int bytes = 1; bytes < 200; ++bytes) tensors.push_back(at::full({bytes}, bytes, at::kByte));
  for (const at::Tensor& tensor : tensors) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 64, 0);
    EXPECT_TRUE(tensor.eq(tensor.numel()).all().item<bool>());
  }
  EXPECT_EQ(earlier.resize_({1000})[2].item<float>(), 1);
  EXPECT_THROW(at::empty({std::int64_t{1} << 62U}, at::kByte), c10::OutOfMemoryError);
}

}  // namespace
}  // namespace ddplaunch
