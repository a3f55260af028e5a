#pragma once

#include <ddplaunch/detail/shards.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace ddplaunch {

// Reads one shard from its start, and gives the same samples every time. For a damaged shard it
// throws a std::exception, to which the loader adds the shard's name and the sample's number.
template <class Sample>
class ShardReader {
 public:
  virtual ~ShardReader() = default;

  // Nothing at the end of the shard.
  virtual std::optional<Sample> next() = 0;

  // Passes over up to `count` samples, and returns how many there were. The loader calls it only
  // before the first next(). Override it if the format can seek.
  virtual std::int64_t skip(std::int64_t count) {
    std::int64_t skipped = 0;
    while (skipped < count && next()) ++skipped;
    return skipped;
  }
};

struct StreamOptions {
  // With LoaderOptions::shuffle: the samples that wait to be shuffled, over all ranks.
  std::int64_t shuffle_buffer = 4096;
  // How many readers fill a global batch, each with a fixed share of it. 0 chooses up to 16. No
  // shard is read twice if the world size divides this, and this divides the batch size.
  int partitions = 0;
  // Leaves out the rest of a damaged or missing shard, and each sample for which a function of
  // map() throws. Loader::skipped() counts both.
  bool skip_damaged = false;
};

namespace detail {

template <class Sample>
class TypedShardReader final : public AnyShardReader {
 public:
  explicit TypedShardReader(std::unique_ptr<ShardReader<Sample>> reader)
      : reader_(std::move(reader)) {}

  AnySample next() override {
    std::optional<Sample> sample = reader_->next();
    return sample ? std::make_shared<Sample>(std::move(*sample)) : nullptr;
  }
  std::int64_t skip(std::int64_t count) override { return reader_->skip(count); }

 private:
  std::unique_ptr<ShardReader<Sample>> reader_;
};

template <class Sample>
class DecodingShardReader final : public ShardReader<Sample> {
 public:
  DecodingShardReader(const Shards& shards, const std::filesystem::path& path)
      : reader_(shards.open(path)), decode_(shards.decode) {}

  std::optional<Sample> next() override {
    AnySample sample = reader_->next();
    if (!sample) return std::nullopt;
    return *static_cast<const Sample*>(decode_(std::move(sample)).get());
  }
  std::int64_t skip(std::int64_t count) override { return reader_->skip(count); }

 private:
  std::unique_ptr<AnyShardReader> reader_;
  std::function<AnySample(AnySample)> decode_;
};

template <class Sample, class Batch>
struct CollatedStream {
  Shards shards;
  std::function<Batch(std::vector<Sample>)> collate;
};

}  // namespace detail

// Shards that are read in order, for Context::loader. Several threads may call its functions at
// once. `Sample` must be cheap to copy, as tensors are.
template <class Sample>
class ShardStream {
 public:
  using Open = std::function<std::unique_ptr<ShardReader<Sample>>(const std::filesystem::path&)>;
  using Length = std::function<std::int64_t(const std::filesystem::path&)>;

  // A shard's path need not be a file's. Give `length` if a shard's samples are quick to count.
  ShardStream(const std::vector<std::filesystem::path>& shards, Open open,
              const Length& length = {})
      : shards_{.paths = {shards.begin(), shards.end()},
                .open =
                    [open = std::move(open)](const std::filesystem::path& path) {
                      return std::make_unique<detail::TypedShardReader<Sample>>(open(path));
                    },
                .length = length} {}

  // Applies `function` to each sample, after the shuffle and only on the sample's rank. LibTorch's
  // random functions draw from a generator of the sample's own.
  template <class Function, class Result = std::invoke_result_t<const Function&, const Sample&>>
  ShardStream<std::decay_t<Result>> map(Function function) const {
    detail::Shards mapped = shards_;
    mapped.decode = [earlier = shards_.decode,
                     function = std::move(function)](detail::AnySample sample) {
      sample = earlier(std::move(sample));
      return std::make_shared<std::decay_t<Result>>(
          function(*static_cast<const Sample*>(sample.get())));
    };
    return ShardStream<std::decay_t<Result>>(std::move(mapped));
  }

  // Makes batches with `function`, which takes a std::vector<Sample>, and not by stacking.
  template <class Function>
  auto collate(Function function) const {
    using Batch = std::invoke_result_t<Function, std::vector<Sample>>;
    return detail::CollatedStream<Sample, Batch>{shards_, std::move(function)};
  }

  // A reader of one shard. A reader of your own can wrap it, to filter or to pack samples.
  std::unique_ptr<ShardReader<Sample>> open(const std::filesystem::path& shard) const {
    return std::make_unique<detail::DecodingShardReader<Sample>>(shards_, shard);
  }

 private:
  template <class Other>
  friend class ShardStream;

  explicit ShardStream(detail::Shards shards) : shards_(std::move(shards)) {}

  detail::Shards shards_;
};

}  // namespace ddplaunch
