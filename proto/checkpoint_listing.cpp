#include "proto/checkpoint_listing.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <set>

#include "common/files.h"

namespace ddplaunch::proto {

std::optional<CheckpointName> CheckpointName::parse(std::string_view text) {
  const auto number_after = [&](char mark) {
    std::int64_t found = 0;
    const std::string_view digits = text.substr(text.find(mark) + 1);
    std::from_chars(digits.data(), digits.data() + digits.size(), found);
    return std::max<std::int64_t>(found, 0);
  };
  const CheckpointName name{.series = text.starts_with("best") ? Series::kBest : Series::kSteps,
                            .number = number_after('-'),
                            .repeat = number_after('.')};
  // Only an exact match counts. A user's copy named step-00000500.keep is thus never removed.
  return name.text() == text ? std::optional(name) : std::nullopt;
}

std::string CheckpointName::text() const {
  if (series == Series::kBest) return fmt::format("best-{}", number);
  return fmt::format("step-{:08}", number) + (repeat > 0 ? fmt::format(".{}", repeat) : "");
}

std::vector<CheckpointName> list_checkpoints(const std::filesystem::path& directory,
                                             Series series) {
  std::set<std::string> entries;
  retry({}, [&] {
    try {
      for (const auto& entry : std::filesystem::directory_iterator(directory)) {
        entries.insert(entry.path().filename());
      }
    } catch (const std::filesystem::filesystem_error& error) {
      throw FileError("list", directory, error.code().value());
    }
  });
  std::vector<CheckpointName> names;
  for (const std::string& entry : entries) {
    const auto name = CheckpointName::parse(entry);
    if (name && name->series == series &&
        !entries.contains(std::string(kIncompletePrefix) + entry)) {
      names.push_back(*name);
    }
  }
  std::ranges::sort(names, std::greater());
  return names;
}

CheckpointName next_name(const std::vector<CheckpointName>& existing, Series series,
                         std::int64_t step) {
  CheckpointName next{.series = series, .number = series == Series::kBest ? 1 : step};
  for (const CheckpointName& name : existing) {
    if (series == Series::kBest) {
      next.number = std::max(next.number, name.number + 1);
    } else if (name.number == step) {
      next.repeat = std::max(next.repeat, name.repeat + 1);
    }
  }
  return next;
}

}  // namespace ddplaunch::proto
