#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>

namespace ddplaunch {

// A few numbers to be added up over the ranks along with a backward's vote, which then need no
// collective of their own.
struct Rider {
  using Ballot = std::array<std::int64_t, 4>;

  std::function<Ballot()> cast;  // Set on all ranks or on none.
  std::optional<Ballot> tally;   // From the latest vote.
};

}  // namespace ddplaunch
