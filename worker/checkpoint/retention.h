#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ddplaunch {

// Which checkpoints to remove, as indices. `non_finite` has each one's count of NaN and infinite
// values, newest first. The newest `keep` stay. So does the newest of those with the lowest count,
// which is the last finite one. A model's masks may make that count more than 0.
inline std::vector<std::size_t> checkpoints_to_remove(const std::vector<std::int64_t>& non_finite,
                                                      std::size_t keep) {
  const auto last_finite =
      static_cast<std::size_t>(std::ranges::min_element(non_finite) - non_finite.begin());
  std::vector<std::size_t> removed;
  for (std::size_t index = keep; index < non_finite.size(); ++index) {
    if (index != last_finite) removed.push_back(index);
  }
  return removed;
}

}  // namespace ddplaunch
