#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/example.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace ddplaunch {
namespace detail {
class TokenFiles;
template <class Dataset>
class DatasetReader;
}  // namespace detail

struct TokenOptions {
  // The dtype of files that have no header. If it is not set, only .bin files may lack a header,
  // and they hold torch::kUInt16.
  std::optional<at::ScalarType> raw_dtype{};
  // Leaves out a damaged or missing file, with a warning.
  bool skip_damaged = false;
};

// Memory-mapped files of tokens: NumPy's .npy, llm.c's format, or raw integers. Sample i of a file
// has `sequence_length` tokens from position i * `sequence_length` as `data`, and the tokens one
// position later as `target`. Both are int64. Copies share the files, and any thread may read.
class DDPLAUNCH_API TokenDataset final : public torch::data::datasets::Dataset<TokenDataset> {
 public:
  TokenDataset(const std::vector<std::filesystem::path>& paths, std::int64_t sequence_length,
               const TokenOptions& options = {});

  torch::data::Example<> get(std::size_t index) override;
  std::optional<std::size_t> size() const override;
  // How many files skip_damaged has left out.
  std::int64_t skipped_files() const;

 private:
  friend class detail::DatasetReader<TokenDataset>;

  torch::data::Example<> get_stacked(c10::ArrayRef<std::size_t> indices) const;
  std::uint64_t content_digest() const;

  std::shared_ptr<const detail::TokenFiles> files_;
};

// The samples of several datasets, one dataset after another. The datasets may have any types, if
// their batches are lists of `Sample`. Their sizes must not change.
template <class Sample = torch::data::Example<>>
class ConcatDataset : public torch::data::datasets::Dataset<ConcatDataset<Sample>, Sample> {
 public:
  template <class Dataset>
  ConcatDataset& add(Dataset dataset) {
    sizes_.push_back(dataset.size().value_or(0));
    starts_.push_back(starts_.back() + sizes_.back());
    parts_.emplace_back([part = std::move(dataset)](std::size_t index) mutable -> Sample {
      return std::move(part.get_batch(std::vector{index}).at(0));
    });
    return *this;
  }

  Sample get(std::size_t index) override {
    const auto part = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
    return parts_.at(part)(index - starts_[part]);
  }
  std::optional<std::size_t> size() const override { return starts_.back(); }
  // Of each dataset, for mixture_sampler.
  const std::vector<std::size_t>& sizes() const { return sizes_; }

 private:
  std::vector<std::function<Sample(std::size_t)>> parts_;
  std::vector<std::size_t> sizes_;
  std::vector<std::size_t> starts_{0};
};

// The array in the bytes of a .npy file, as a tensor that owns its values.
DDPLAUNCH_API at::Tensor decode_npy(std::string_view bytes);

}  // namespace ddplaunch
