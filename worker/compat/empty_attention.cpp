// A rank's slice of a short batch can be empty. Before LibTorch 2.12, attention on such a slice may
// go to cuDNN, as 16-bit attention does on an H100, and cuDNN then returns an undefined tensor.
// This kernel sends only empty inputs to the plain implementation.

#include <ATen/ATen.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>
#include <torch/version.h>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 12

namespace ddplaunch {
namespace {

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool enable_gqa) {
  if (query.numel() > 0) {
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal,
                                                    scale, enable_gqa);
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(
      query, key, value, mask, dropout, is_causal, std::nullopt, scale, enable_gqa));
}

}  // namespace

// Autograd must see the operators inside, and inference mode skips autograd's key.
TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) {
  library.impl("scaled_dot_product_attention", attention);
}
TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("scaled_dot_product_attention", attention); }

}  // namespace ddplaunch

#endif
