#pragma once

#include <ddplaunch/stream.h>

#include <atomic>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

// Shards without files. Sample n of shard s is the number 1000 * s + n.
struct NumberedShards {
  struct Counts {
    std::atomic<std::int64_t> opened = 0;
    std::atomic<std::int64_t> read = 0;  // Skipped samples too.
  };

  class Reader final : public ddplaunch::ShardReader<std::int64_t> {
   public:
    Reader(const NumberedShards& shards, std::int64_t shard)
        : counts_(shards.counts), next_(1000 * shard), end_(next_ + shards.lengths.at(shard)) {
      ++counts_->opened;
      if (shards.damaged_at.contains(shard)) damaged_ = next_ + shards.damaged_at.at(shard);
    }

    std::optional<std::int64_t> next() override {
      if (next_ == damaged_) throw std::runtime_error("a scratch");
      if (next_ == end_) return std::nullopt;
      ++counts_->read;
      return next_++;
    }

   private:
    std::shared_ptr<Counts> counts_;
    std::int64_t next_;
    std::int64_t end_;
    std::int64_t damaged_ = -1;
  };

  ddplaunch::ShardStream<std::int64_t> stream(bool knows_lengths) const {
    std::vector<std::filesystem::path> names;
    while (names.size() < lengths.size()) {
      names.emplace_back("shard." + std::to_string(names.size()));
    }
    const auto number = [](const std::filesystem::path& name) {
      return std::stoll(name.extension().string().substr(1));
    };
    const auto open = [copy = *this, number](const std::filesystem::path& name) {
      return std::make_unique<Reader>(copy, number(name));
    };
    if (!knows_lengths) return {names, open};
    return {names, open, [all = lengths, number](const std::filesystem::path& name) {
              return all[number(name)];
            }};
  }

  // All that can be read, sorted.
  std::vector<std::int64_t> samples() const {
    std::vector<std::int64_t> all;
    for (std::int64_t shard = 0; shard < std::ssize(lengths); ++shard) {
      const std::int64_t end = damaged_at.contains(shard) ? damaged_at.at(shard) : lengths[shard];
      for (std::int64_t number = 0; number < end; ++number) all.push_back(1000 * shard + number);
    }
    return all;
  }

  std::vector<std::int64_t> lengths;
  std::map<std::int64_t, std::int64_t> damaged_at{};  // By shard.
  std::shared_ptr<Counts> counts = std::make_shared<Counts>();
};
