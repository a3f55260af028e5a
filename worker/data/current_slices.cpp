#include "worker/data/current_slices.h"

#include <utility>

#include "common/error.h"

namespace ddplaunch {

void Slice::require_noticed() const {
  if (!is_dummy || was_measured) return;
  throw Error(
      "this rank has a dummy batch, as the last batch has only {} sample{}, and the trainer would "
      "count its samples twice. With dummy_batches, use loader.slice_size() for the weight and for "
      "all counts.",
      global_samples, global_samples == 1 ? "" : "s");
}

void CurrentSlices::add_pass(std::weak_ptr<const Slice> slice) {
  std::erase_if(passes_, [](const auto& pass) { return pass.expired(); });
  passes_.push_back(std::move(slice));
}

bool CurrentSlices::is_dummy() const {
  bool has_dummy = false;
  bool has_real = false;
  for (const auto& pass : passes_) {
    if (const auto slice = pass.lock()) (slice->is_dummy ? has_dummy : has_real) = true;
  }
  if (!has_dummy || !has_real) return has_dummy;
  throw Error(
      "one loader has given this rank a dummy batch and another a real one, so SyncBatchNorm "
      "cannot tell whether its input counts. Use drop_last for loaders that run side by side.");
}

void CurrentSlices::require_dummies_noticed() const {
  for (const auto& pass : passes_) {
    if (const auto slice = pass.lock()) slice->require_noticed();
  }
}

std::string CurrentSlices::advice_for(std::string_view error) const {
  if (!latest || latest->is_dummy || latest->samples == latest->global_samples) return "";
  constexpr const char* kFix = "Give the loader {.dummy_batches = true}, or drop_last.";
  if (latest->samples == 0) {
    return fmt::format(
        "This rank's slice of a batch of {} has no samples, which many layers refuse. {}",
        latest->global_samples, kFix);
  }
  if (latest->samples > 1 || error.find("more than 1 value") == std::string_view::npos) return "";
  return fmt::format(
      "This rank's slice of a batch of {} has one sample, and BatchNorm sees only that slice. {} "
      "Or use ddplaunch::SyncBatchNorm.",
      latest->global_samples, kFix);
}

}  // namespace ddplaunch
