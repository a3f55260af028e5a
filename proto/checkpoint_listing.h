#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The names of the checkpoints in a directory, and their order by age.
namespace ddplaunch::proto {

enum class Series : std::uint8_t { kSteps, kBest };

// As in step-00000500, step-00000500.1 (a second checkpoint of that step) and best-3 (the third
// checkpoint that was saved as the best so far).
struct CheckpointName {
  Series series = Series::kSteps;
  std::int64_t number = 0;
  std::int64_t repeat = 0;

  static std::optional<CheckpointName> parse(std::string_view text);
  std::string text() const;

  auto operator<=>(const CheckpointName&) const = default;
};

// Where directories cannot be renamed, a checkpoint is written and removed under its own name.
// Meanwhile a file with this prefix and that name says that it is no checkpoint.
inline constexpr std::string_view kIncompletePrefix = ".incomplete-";

// Newest first. Throws FileError if the directory cannot be read.
std::vector<CheckpointName> list_checkpoints(const std::filesystem::path& directory, Series series);

// A name that none of `existing` has.
CheckpointName next_name(const std::vector<CheckpointName>& existing, Series series,
                         std::int64_t step);

}  // namespace ddplaunch::proto
