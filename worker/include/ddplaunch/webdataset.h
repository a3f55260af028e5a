#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/stream.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The optional component that the CMake target ddplaunch::webdataset links.
namespace ddplaunch {

// Consecutive files of a tar file whose names are equal up to the first dot. Copies share them.
class DDPLAUNCH_API WebDatasetSample {
 public:
  using Files = std::map<std::string, std::string, std::less<>>;

  WebDatasetSample(std::string key, Files files)
      : key_(std::move(key)), files_(std::make_shared<const Files>(std::move(files))) {}

  // As in "train/0042" for train/0042.jpg.
  const std::string& key() const { return key_; }
  // Each file's bytes, by the rest of its name in lower case, as in "jpg" or "mask.png".
  const Files& files() const { return *files_; }
  // Throws if the sample has no such file.
  const std::string& at(std::string_view extension) const;

 private:
  std::string key_;
  std::shared_ptr<const Files> files_;
};

// Tar files, which may be compressed. `lengths` is empty, or has each one's number of samples.
DDPLAUNCH_API ShardStream<WebDatasetSample> webdataset_stream(
    const std::vector<std::filesystem::path>& shards,
    const std::vector<std::int64_t>& lengths = {});

}  // namespace ddplaunch
