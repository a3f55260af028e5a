#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/strides.h>

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace ddplaunch {

// Operations on tensors that LibTorch offers only through private interfaces.

// Identifies a tensor, and not its memory. LibTorch's optimizers use the same key for their state.
using TensorId = void*;
inline TensorId id_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

// Does not keep a tensor alive, but keeps its id from being given to another tensor.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
inline WeakTensor weak(const at::Tensor& tensor) { return WeakTensor(tensor.getIntrusivePtr()); }

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using StorageId = const void*;
inline StorageId storage_id_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}
inline bool uses_storage(const at::Tensor& tensor, const WeakStorage& storage) {
  return tensor.storage().unsafeGetStorageImpl() == storage._unsafe_get_target();
}

// Whether another tensor is using the same memory. The base of a view alone does not count.
inline bool shares_memory(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return false;
  if (!tensor.is_view()) return tensor.storage().use_count() > 1;
  return tensor.storage().use_count() > 2 || tensor._base().use_count() > 1;
}

// A view of each value in memory once, with ordinary strides wherever the size is 1. LibTorch
// refuses to write to an expanded tensor, and takes unusual strides there for an overlap.
inline at::Tensor writable_view(const at::Tensor& tensor) {
  at::Tensor view = tensor.detach();
  for (std::int64_t dim = 0; dim < view.dim(); ++dim) {
    if (view.stride(dim) == 0 && view.size(dim) > 1) view = view.narrow(dim, 0, 1);
  }
  return view.is_contiguous() ? view.as_strided(view.sizes(), c10::contiguous_strides(view.sizes()))
                              : view;
}

// Copies `values`, of the tensor's full shape, into a tensor that may be expanded.
inline void overwrite(const at::Tensor& tensor, at::Tensor values) {
  const at::Tensor view = writable_view(tensor);
  for (std::int64_t dim = 0; dim < view.dim(); ++dim) {
    values = values.narrow(dim, 0, view.size(dim));
  }
  view.copy_(values);
}

// Autograd refuses to use a saved tensor whose version has changed. Views share one version.
inline std::int64_t version_of(const at::Tensor& tensor) { return tensor._version(); }
inline void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }
inline void set_version(const at::Tensor& tensor, std::int64_t version) {
  c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(version);
}
inline void share_version(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->set_version_counter(other.unsafeGetTensorImpl()->version_counter());
}
inline void stop_sharing_version(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
}

// Gives `tensor` the memory, shape and dispatch keys of `data`. Its id, version and .grad() stay.
inline void swap_in_data(const at::Tensor& tensor, const at::Tensor& data) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
}

// FSDP frees and allocates a weight's memory in place, so that views of the weight follow it.
inline at::Tensor tensor_without_memory(at::IntArrayRef shape, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty({0}, options);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}
inline void allocate_memory(const at::Tensor& tensor) {
  const at::Tensor memory = at::empty({tensor.numel()}, tensor.options());
  tensor.storage().set_data_ptr_noswap(memory.storage().set_data_ptr({}));
  tensor.storage().set_nbytes(tensor.nbytes());
}
inline void free_memory(const at::Tensor& tensor) {
  tensor.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, tensor.device()));
  tensor.storage().set_nbytes(0);
}

// Whether anything but this handle holds the TorchScript module, or one of its submodules.
template <class Module>
bool has_other_handles(const Module& module) {
  if (module._ivalue().use_count() > 2) return true;  // _ivalue() returns one more.
  std::vector<const c10::ivalue::Object*> unvisited{module._ivalue().get()};
  while (!unvisited.empty()) {
    const c10::ivalue::Object* object = unvisited.back();
    unvisited.pop_back();
    for (const c10::IValue& slot : object->slots()) {
      if (!slot.isObject()) continue;
      if (slot.use_count() > 1) return true;
      unvisited.push_back(&slot.toObjectRef());
    }
  }
  return false;
}

inline at::Tensor alias_with_keys(const at::Tensor& tensor, c10::DispatchKeySet keys) {
  auto alias =
      c10::make_intrusive<c10::TensorImpl>(c10::Storage(tensor.storage()), keys, tensor.dtype());
  alias->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return at::Tensor(std::move(alias));
}
// Another tensor over the same memory, whose operators go to the kernels of `key` first.
inline at::Tensor alias_with_key(const at::Tensor& tensor, c10::DispatchKey key,
                                 c10::intrusive_ptr<c10::BackendMeta> attachment) {
  at::Tensor alias = alias_with_keys(tensor, tensor.key_set().add(key));
  alias.unsafeGetTensorImpl()->set_backend_meta(std::move(attachment));
  return alias;
}
inline const c10::BackendMeta* attachment_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->get_backend_meta();
}
using SkipDispatchKeys = c10::impl::ExcludeDispatchKeyGuard;

// The first works before coalesce(). The second checks no index, which would wait for the device.
inline at::Tensor sparse_values(const at::Tensor& sparse) { return sparse._values(); }
inline at::Tensor unchecked_sparse(const at::Tensor& indices, const at::Tensor& values,
                                   at::IntArrayRef shape) {
  return at::_sparse_coo_tensor_unsafe(indices, values, shape,
                                       values.options().layout(at::kSparse));
}

// Kernels that take many tensors in one call.
template <bool kIsAdamW>
void fused_adam(const auto&... all) {
  kIsAdamW ? at::_fused_adamw_(all...) : at::_fused_adam_(all...);
}
inline constexpr auto kForeachCopy = [](const auto&... all) { at::_foreach_copy_(all...); };
inline constexpr auto kFusedSgd = [](const auto&... all) { at::_fused_sgd_(all...); };
inline constexpr auto kForeachNorm = [](const auto&... all) { return at::_foreach_norm(all...); };
inline constexpr auto kForeachMul = [](const auto&... all) { at::_foreach_mul_(all...); };

inline bool has_fused_optimizers(c10::Device device) {
  static const auto adamw =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_adamw_", "");
  return adamw.hasKernelForDispatchKey(c10::TensorOptions(device).computeDispatchKey());
}

// Those kernels take an undefined tensor for a real one.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// Halves the scale after an overflow, and doubles it after `growth_steps` steps without one.
inline void update_loss_scale(at::Tensor scale, at::Tensor steps, const at::Tensor& has_overflowed,
                              std::int64_t growth_steps) {
  at::_amp_update_scale_(scale, steps, has_overflowed, 2, 0.5, growth_steps);
}

// Streams and generators of any kind of device, where at::accelerator has no call for them.

inline c10::Stream new_side_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

// The allocator will not reuse the tensor's memory before `stream` has finished with it.
inline void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// Returns the generator's state, and sets it to `state`. An undefined one sets the same state
// again.
inline at::Tensor exchange_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  at::Tensor earlier = generator.get_state();
  generator.set_state(state.defined() ? state : earlier);
  return earlier;
}

inline at::Generator new_host_generator(std::uint64_t seed) {
  return at::detail::createCPUGenerator(seed);
}

}  // namespace ddplaunch
