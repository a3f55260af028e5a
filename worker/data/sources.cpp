// The parts of reading and collating samples that are no templates.

#include <ATen/ATen.h>
#include <ddplaunch/detail/batch.h>
#include <fmt/ranges.h>

#include <atomic>

#include "common/error.h"
#include "common/log.h"
#include "worker/compat/operator_modes.h"
#include "worker/data/indexed_source.h"

namespace ddplaunch {

detail::IndexedDataset tensor_dataset(const at::Tensor& data, const at::Tensor& targets) {
  if (!data.defined() || !targets.defined() || data.dim() == 0 || targets.dim() == 0 ||
      data.size(0) != targets.size(0)) {
    throw Error(
        "the loader's data has shape {} and its targets {}. Both need one sample in each row of "
        "dimension 0.",
        data.sizes().vec(), targets.sizes().vec());
  }
  const auto fetch = [data, targets](c10::ArrayRef<std::size_t> samples,
                                     c10::ArrayRef<std::uint64_t> /*seeds*/,
                                     detail::Placer& placer) {
    const at::Tensor rows = at::tensor(std::vector<std::int64_t>(samples.begin(), samples.end()));
    const auto take = [&](const at::Tensor& all) {
      return all.index_select(0, rows.to(all.device()));
    };
    auto batch = std::make_shared<torch::data::Example<>>(take(data), take(targets));
    detail::place(*batch, placer);
    return batch;
  };
  return {.samples = [data] { return data.size(0); },
          .open = [fetch](int /*reader*/) { return detail::Fetch(fetch); }};
}

at::Tensor detail::stack_samples(const std::vector<at::Tensor>& samples) {
  for (const at::Tensor& sample : samples) {
    if (sample.sizes() == samples[0].sizes()) continue;
    throw Error(
        "the loader cannot stack samples of shapes {} and {}. Pad them in the dataset, or collate "
        "them yourself with dataset.map(...).",
        samples[0].sizes().vec(), sample.sizes().vec());
  }
  return at::stack(samples);
}

at::Tensor detail::without_the_sample(const at::Tensor& once, const at::Tensor& twice) {
  if (!once.defined()) return once;
  const bool is_alike = twice.defined() && twice.dim() == once.dim();
  if (once.dim() == 0) {
    return is_alike && twice.equal(once + once) && !once.equal(twice) ? at::zeros_like(once) : once;
  }
  const auto cut = [](const at::Tensor& tensor, std::int64_t dim) {
    return tensor.layout() == at::kStrided ? tensor.narrow(dim, 0, 0)
                                           : tensor.narrow_copy(dim, 0, 0);
  };
  at::Tensor empty = once;
  for (std::int64_t dim = 0; is_alike && dim < once.dim(); ++dim) {
    if (twice.size(dim) == 2 * once.size(dim)) empty = cut(empty, dim);
  }
  return empty.is_same(once) ? cut(once, 0) : empty;
}

void detail::with_generator(std::uint64_t seed, c10::function_ref<void()> work) {
  const OwnGenerators generators(seed);
  work();
}

void detail::warn_of_no_empty_batch(const char* reason) {
  static std::atomic<bool> has_warned = false;
  if (has_warned.exchange(true)) return;
  const std::string_view text = reason;
  log_warning(
      fmt::format("this rank's slice is empty, but the dataset cannot make an empty batch ({}). So "
                  "the parts of your own type hold sample 0, which must not be counted. Give the "
                  "loader {{.dummy_batches = true}}, or drop_last.",
                  text.substr(0, text.find('\n'))));
}

}  // namespace ddplaunch
