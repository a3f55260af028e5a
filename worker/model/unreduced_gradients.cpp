#include "worker/model/unreduced_gradients.h"

#include <ATen/ATen.h>

#include <vector>

#include "common/error.h"
#include "worker/device/device.h"
#include "worker/model/shard_guard.h"

namespace ddplaunch {
namespace {

constexpr std::int64_t kSampleValues = 1024;

// Some values from all over the tensor. They are bytes, so that NaN equals itself.
at::Tensor sample_of(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return at::empty({0}, at::kByte);
  const at::Tensor dense =
      tensor.is_non_overlapping_and_dense() ? tensor.detach() : tensor.detach().contiguous();
  // An odd step, as layers' widths are mostly even and one column would be a poor sample.
  const std::int64_t step = (dense.numel() / kSampleValues) | 1;
  const at::Tensor values = dense.as_strided({(dense.numel() + step - 1) / step}, {step});
  return at::empty(values.sizes(), values.options()).copy_(values).view(at::kByte);
}

const char* cause_and_fix(LocalBecause reason) {
  switch (reason) {
    case LocalBecause::kAccumulating:
      return "The last ctx.backward that reached it had .sync = false. Let the last one before "
             "each step sync.";
    case LocalBecause::kPlainBackward:
      return "It came from loss.backward(). Call ctx.backward(loss) instead, or use "
             "torch::autograd::grad for a gradient that is not for training.";
    case LocalBecause::kNotReplicated:
      return "Register the tensor in a module, and pass that module to ctx.replicate.";
  }
  return "";
}

}  // namespace

bool is_cleared(const at::Tensor& gradient) {
  if (!gradient.defined()) return true;
  const BypassShardGuards a_shard_is_enough;
  return !(gradient.is_sparse() ? sparse_values(gradient) : gradient).any().item<bool>();
}

void UnreducedGradients::add(const at::Tensor& tensor, const std::string& name,
                             LocalBecause reason) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id_of(tensor));
  if (found == entries_.end()) {
    entries_.emplace(id_of(tensor), Entry{.tensor = weak(tensor),
                                          .name = name,
                                          .reason = reason,
                                          .version = version_of(tensor),
                                          .sample = sample_of(tensor)});
    return;
  }
  // A loop that calls only loss.backward() gives us no other chance to check.
  if (reason == LocalBecause::kPlainBackward && has_changed(found->second, tensor)) {
    fail(found->second, "was stepped on");
  }
  found->second.reason = reason;
}

void UnreducedGradients::remove(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  entries_.erase(id_of(tensor));
}

void UnreducedGradients::require_reduced(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id_of(tensor));
  if (found != entries_.end() && !is_cleared(tensor.grad())) fail(found->second, "holds");
}

void UnreducedGradients::require_no_plain_gradient(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id_of(tensor));
  if (found == entries_.end() || found->second.reason != LocalBecause::kPlainBackward) return;
  if (has_changed(found->second, tensor)) fail(found->second, "was stepped on");
  if (!is_cleared(tensor.grad())) fail(found->second, "holds");
  entries_.erase(found);
}

void UnreducedGradients::require_unchanged() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [](const auto& item) { return item.second.tensor.expired(); });
  if (entries_.empty()) return;

  // All tensors are compared at once, because each comparison waits for the device.
  const c10::Device device = entries_.begin()->second.sample.device();
  std::vector<at::Tensor> before;
  std::vector<at::Tensor> now;
  bool same_versions = true;
  for (const auto& item : entries_) {
    const at::Tensor tensor(item.second.tensor.lock());
    same_versions = same_versions && version_of(tensor) == item.second.version;
    before.push_back(item.second.sample.to(device));
    now.push_back(sample_of(tensor).to(device));
  }
  synchronize_stream(device);
  if (!same_versions || !at::equal(at::cat(before), at::cat(now))) {
    const Entry* first = nullptr;  // By name, so that every run reports the same one.
    for (const auto& item : entries_) {
      const Entry& entry = item.second;
      if ((first == nullptr || entry.name < first->name) &&
          has_changed(entry, at::Tensor(entry.tensor.lock()))) {
        first = &entry;
      }
    }
    if (first != nullptr) fail(*first, "was stepped on");
  }
  std::erase_if(entries_, [](const auto& item) {
    const at::Tensor gradient = at::Tensor(item.second.tensor.lock()).grad();
    return item.second.reason == LocalBecause::kAccumulating ? !gradient.defined()
                                                             : is_cleared(gradient);
  });
}

bool UnreducedGradients::has_changed(const Entry& entry, const at::Tensor& tensor) {
  return version_of(tensor) != entry.version ||
         !at::equal(entry.sample, sample_of(tensor).to(entry.sample.device()));
}

void UnreducedGradients::fail(const Entry& entry, const char* what_happened) {
  throw Error("{} {} a gradient that was never reduced, so the ranks would drift apart. {}",
              entry.name, what_happened, cause_and_fix(entry.reason));
}

}  // namespace ddplaunch
