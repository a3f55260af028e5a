// Making, resizing and copying tensors on the simulated devices.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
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
