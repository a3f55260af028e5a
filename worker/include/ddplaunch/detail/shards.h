#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

// The part of a ShardStream that does not depend on the sample's type.
namespace ddplaunch::detail {

using AnySample = std::shared_ptr<const void>;

class AnyShardReader {
 public:
  virtual ~AnyShardReader() = default;

  virtual AnySample next() = 0;  // Null at the end.
  virtual std::int64_t skip(std::int64_t count) = 0;
};

struct Shards {
  std::vector<std::string> paths;  // A std::filesystem::path takes several times the memory.
  std::function<std::unique_ptr<AnyShardReader>(const std::filesystem::path&)> open;
  std::function<std::int64_t(const std::filesystem::path&)> length{};  // Empty if unknown.
  std::function<AnySample(AnySample)> decode = [](AnySample sample) { return sample; };
};

}  // namespace ddplaunch::detail
