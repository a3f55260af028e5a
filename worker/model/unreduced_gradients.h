#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <unordered_map>

#include "worker/compat/tensors.h"
#include "worker/device/transfers.h"

namespace ddplaunch {

// Why a tensor's gradient is local to this rank.
enum class LocalBecause : std::uint8_t { kAccumulating, kPlainBackward, kNotReplicated };

// Catches a step on gradients that were never reduced. A tensor may hold such a gradient, but it
// must not change meanwhile.
class UnreducedGradients {
 public:
  // `tensor` is about to get a local gradient. `name` is how errors refer to it.
  void add(const at::Tensor& tensor, const std::string& name, LocalBecause reason);
  // Call it after adding tensors that accumulate. It samples them all with a few kernels.
  void take_samples();
  void remove(const at::Tensor& tensor);

  // Throws if `tensor` holds a local gradient. Our own code calls it before it uses a gradient.
  void require_reduced(const at::Tensor& tensor);
  // Throws if `tensor` holds a gradient from loss.backward(), which no reduction accounts for.
  void require_no_plain_gradient(const at::Tensor& tensor);
  // Throws if any tensor has changed since add(). This is how stock optimizers are caught. The
  // first does not wait for the device, and so may throw only in a later call. The second waits.
  void check_unchanged();
  void require_unchanged();

 private:
  struct Entry {
    WeakTensor tensor;
    std::string name;
    LocalBecause reason;
    std::int64_t version;
    at::Tensor sample;  // torch::optim::SGD changes a tensor without incrementing its version.
  };

  // Which bytes of some entries' samples have changed.
  struct Comparison {
    std::vector<Entry> entries;
    Download differences;
  };

  void start_comparison();
  void finish_comparisons(std::size_t may_stay);
  static bool has_changed(const Entry& entry, const at::Tensor& tensor);
  [[noreturn]] static void fail(const Entry& entry, const char* what_happened);

  std::mutex mutex_;  // add() runs on autograd's threads.
  std::unordered_map<TensorId, Entry> entries_;
  std::deque<Comparison> comparisons_;
};

// Whether the gradient is undefined or all zeros, as either kind of zero_grad() leaves it.
bool is_cleared(const at::Tensor& gradient);

}  // namespace ddplaunch
