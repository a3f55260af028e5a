// Making, resizing and copying tensors on the simulated devices.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/support/sim/simulator.h"

namespace sim {
namespace {

using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor make_empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype,
                      optional<at::Layout> /*layout*/, optional<c10::Device> device,
                      optional<bool> /*pinned*/, optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor make_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
                        optional<c10::Device> device, optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const std::size_t needed = at::detail::computeStorageNbytes(
      sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) grow(tensor.storage(), needed);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  if (from.is_cpu() || to.is_cpu()) {
    const bool is_pageable = !is_pinned((from.is_cpu() ? from : to).const_data_ptr());
    if (is_pageable) count(&DeviceCounts::pageable_copies);
    if (!non_blocking || (is_pageable && to.is_cpu())) count(&DeviceCounts::host_waits);
  }
  if (from.is_cpu()) {
    const bool pinned = is_pinned(from.const_data_ptr());
    note(to.device().index(), [&](Ledger& ledger) {
      ++ledger.uploads;
      ledger.uploaded_bytes += static_cast<std::int64_t>(to.nbytes());
      ledger.pinned_uploads += pinned ? 1 : 0;
    });
  } else if (to.is_cpu()) {
    note(from.device().index(), [](Ledger& ledger) { ++ledger.downloads; });
  } else if (from.device() != to.device()) {
    note(to.device().index(), [](Ledger& ledger) { ++ledger.copies_from_other_devices; });
  }
  if (Capture* capture = running_capture()) {
    TORCH_CHECK(!from.is_cpu() && !to.is_cpu(), "a replay would use host memory of long ago");
    capture->work.emplace_back([source = by_address(from), target = by_address(to)] {
      require_allocated(source);
      require_allocated(target);
      on_host(target).copy_(on_host(source));
    });
  }
  on_host(to).copy_(on_host(from));
  return to;
}

bool can_swap_data(const at::Tensor& /*tensor*/, const at::Tensor& /*other*/) { return true; }

}  // namespace

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                   tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor by_address(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;  // A kernel takes such a number by value.
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       {tensor.storage().mutable_data(), tensor.device()}, allocator(),
                       /*resizable=*/true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

// Enough of autocast for linear layers.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m){
    KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp) KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
        KERNEL_PRIVATEUSEONE(layer_norm, fp32)}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);  // For Module::to.
}

// LibTorch would resolve these bits by a copy, and so come back here for ever.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace sim
