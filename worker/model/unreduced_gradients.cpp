#include "worker/model/unreduced_gradients.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "common/error.h"
#include "worker/comm/tensor_groups.h"
#include "worker/device/graph.h"
#include "worker/model/shard_guard.h"

namespace ddplaunch {
namespace {

constexpr std::int64_t kSampleValues = 1024;
constexpr std::size_t kMaxComparisonsOnTheirWay = 16;

at::Tensor view_of_sample(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return at::empty({0}, tensor.options().layout(at::kStrided));
  const at::Tensor dense =
      tensor.is_non_overlapping_and_dense() ? tensor.detach() : tensor.detach().contiguous();
  // An odd step, as layers' widths are mostly even and one column would be a poor sample.
  const std::int64_t step = (dense.numel() / kSampleValues) | 1;
  return dense.as_strided({(dense.numel() + step - 1) / step}, {step});
}

// Some values from all over each tensor. They are bytes, so that NaN equals itself.
Tensors samples_of(const Tensors& tensors) {
  Tensors samples;
  for (const at::Tensor& tensor : tensors) samples.push_back(view_of_sample(tensor));
  for (const Indices& indices : group_by(samples, dtype_and_device)) {
    const at::Tensor all = at::cat(select(samples, indices));
    const at::Tensor bytes = all.as_strided({all.numel()}, {1}).view(at::kByte);
    std::int64_t start = 0;
    for (const std::size_t index : indices) {
      samples[index] = bytes.narrow(0, start, static_cast<std::int64_t>(samples[index].nbytes()));
      start += samples[index].numel();
    }
  }
  return samples;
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
                                          .sample = reason == LocalBecause::kAccumulating
                                                        ? at::Tensor()
                                                        : samples_of({tensor})[0]});
    return;
  }
  // A loop that calls only loss.backward() gives us no other chance to check.
  if (reason == LocalBecause::kPlainBackward && has_changed(found->second, tensor)) {
    fail(found->second, "was stepped on");
  }
  found->second.reason = reason;
}

void UnreducedGradients::take_samples() {
  if (is_capturing()) return;  // The eager steps before it have been checked.
  const std::scoped_lock lock(mutex_);
  std::vector<Entry*> unsampled;
  Tensors tensors;
  for (auto& [id, entry] : entries_) {
    if (entry.sample.defined() || entry.tensor.expired()) continue;
    unsampled.push_back(&entry);
    tensors.emplace_back(entry.tensor.lock());
  }
  const Tensors samples = samples_of(tensors);
  for (std::size_t index = 0; index < samples.size(); ++index) {
    unsampled[index]->sample = samples[index];
  }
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

void UnreducedGradients::check_unchanged() {
  if (is_capturing()) return;
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [](const auto& item) { return item.second.tensor.expired(); });
  start_comparison();
  finish_comparisons(kMaxComparisonsOnTheirWay);
  std::erase_if(entries_, [](const auto& item) {
    const at::Tensor gradient = at::Tensor(item.second.tensor.lock()).grad();
    return item.second.reason == LocalBecause::kAccumulating ? !gradient.defined()
                                                             : is_cleared(gradient);
  });
}

void UnreducedGradients::require_unchanged() {
  check_unchanged();
  const std::scoped_lock lock(mutex_);
  finish_comparisons(0);
}

void UnreducedGradients::start_comparison() {
  std::vector<Entry> entries;
  for (const auto& item : entries_) {
    if (item.second.sample.defined()) entries.push_back(item.second);
  }
  if (entries.empty()) return;
  std::ranges::sort(entries, {}, &Entry::name);  // So that every run reports the same one.
  const c10::Device device = entries[0].sample.device();
  Tensors before;
  Tensors now;
  for (const Entry& entry : entries) {
    const at::Tensor& tensor = now.emplace_back(entry.tensor.lock());
    if (version_of(tensor) != entry.version) fail(entry, "was stepped on");
    before.push_back(entry.sample.to(device));
  }
  now = samples_of(now);
  for (std::size_t index = 0; index < now.size(); ++index) {
    if (now[index].numel() != before[index].numel()) fail(entries[index], "was stepped on");
    now[index] = now[index].to(device);
  }
  comparisons_.push_back({std::move(entries), Download(at::cat(before) != at::cat(now))});
}

void UnreducedGradients::finish_comparisons(std::size_t may_stay) {
  while (comparisons_.size() > may_stay ||
         (!comparisons_.empty() && comparisons_.front().differences.has_arrived())) {
    const Comparison oldest = std::move(comparisons_.front());
    comparisons_.pop_front();
    const auto* differs = static_cast<const char*>(oldest.differences.values().const_data_ptr());
    for (const Entry& entry : oldest.entries) {
      const std::string_view own(std::exchange(differs, differs + entry.sample.numel()),
                                 entry.sample.nbytes());
      if (own.find('\1') != std::string_view::npos) fail(entry, "was stepped on");
    }
  }
}

bool UnreducedGradients::has_changed(const Entry& entry, const at::Tensor& tensor) {
  return version_of(tensor) != entry.version ||
         (entry.sample.defined() &&
          !at::equal(entry.sample, samples_of({tensor})[0].to(entry.sample.device())));
}

void UnreducedGradients::fail(const Entry& entry, const char* what_happened) {
  throw Error("{} {} a gradient that was never reduced, so the ranks would drift apart. {}",
              entry.name, what_happened, cause_and_fix(entry.reason));
}

}  // namespace ddplaunch
