#pragma once

#include <boost/describe/class.hpp>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"

namespace ddplaunch::proto {

// The 64-bit XXH3 hash of bytes that arrive in chunks.
class Checksum {
 public:
  Checksum();

  Checksum& add(std::string_view bytes);
  // 16 hexadecimal digits, as `xxhsum -H3` prints them.
  std::string text() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// The file that makes a directory a checkpoint. docs/checkpoint-format.md is its contract.

inline constexpr const char* kManifestName = "manifest.json";
// File name prefixes in a checkpoint: for files that every rank reads, and for one rank's files.
inline constexpr std::string_view kSharedFiles = "shared-";
inline constexpr std::string_view kRankFiles = "rank-";

// From this version of the format, a tensor may be stored as shards.
inline constexpr std::int64_t kVersionWithShards = 2;
// From this version, frozen parameters may be left out.
inline constexpr std::int64_t kVersionWithFrozen = 3;
// The latest version, in which a tensor may be stored as the partitions of tensor parallelism.
inline constexpr std::int64_t kVersionWithPartitions = 4;

struct StoredFile {
  std::string name;
  std::uint64_t bytes = 0;
  std::string xxh3;

  bool operator==(const StoredFile&) const = default;
};
BOOST_DESCRIBE_STRUCT(StoredFile, (), (name, bytes, xxh3))

// A restore uses only `files`. The other fields are for people, and have no checksum.
struct Manifest {
  std::int64_t step = 0;
  int world_size = 1;
  std::int64_t time = 0;  // In seconds since 1970.
  std::optional<double> best{};
  std::vector<StoredFile> files{};
  std::int64_t version = 1;  // The lowest version of the format that can hold this checkpoint.
  std::optional<std::int64_t> non_finite{};  // How many of the tensors' values are NaN or infinite.
  std::optional<std::int64_t> frozen{};      // How many tensors are left out, with only a digest.

  bool operator==(const Manifest&) const = default;
};

// Thrown for a checkpoint that a later release has written. Such a checkpoint is not damaged.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

std::string file_name_for(std::string_view kind, int rank);

std::string encode_manifest(const Manifest& manifest);
// The functions below throw an Error that says what is wrong.
Manifest decode_manifest(std::string_view text);
Manifest read_manifest(const std::filesystem::path& checkpoint);
void verify_size(const std::filesystem::path& checkpoint, const StoredFile& file);
void verify_file(const std::filesystem::path& checkpoint, const StoredFile& file,
                 const std::function<void()>& on_progress);

}  // namespace ddplaunch::proto
