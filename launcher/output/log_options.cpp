#include "launcher/output/log_options.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "common/units.h"

namespace ddplaunch {
namespace {

int parse_rank(std::string_view text, std::string_view source) {
  return parse_integer(text, fmt::format("a rank in {}", source), 0,
                       std::numeric_limits<int>::max());
}

}  // namespace

bool StreamChoice::has(int rank, Channel channel) const {
  const auto own = by_rank.find(rank);
  return ((own == by_rank.end() ? of_all_ranks : own->second) & (1U << channel)) != 0;
}

bool StreamChoice::empty() const {
  return of_all_ranks == 0 &&
         std::ranges::all_of(by_rank, [](const auto& own) { return own.second == 0; });
}

StreamChoice parse_stream_choice(std::string_view text, std::string_view source) {
  const auto streams = [&](std::string_view digit) {
    return static_cast<unsigned>(
        parse_integer(digit, fmt::format("{} (1 is stdout, 2 stderr and 3 both)", source), 0, 3));
  };
  StreamChoice choice;
  if (text.find(':') == std::string_view::npos) {
    choice.of_all_ranks = streams(text);
    return choice;
  }
  for (const std::string& entry : split_list(text)) {
    const auto colon = std::min(entry.find(':'), entry.size() - 1);
    choice.by_rank[parse_rank(entry.substr(0, colon), source)] = streams(entry.substr(colon + 1));
  }
  return choice;
}

ProgressMode parse_progress_mode(std::string_view text, std::string_view source) {
  return static_cast<ProgressMode>(parse_choice(text, source, {"auto", "plain", "off"}));
}

std::set<int> parse_rank_list(std::string_view text, std::string_view source) {
  std::set<int> ranks;
  for (const std::string& entry : split_list(text)) ranks.insert(parse_rank(entry, source));
  return ranks;
}

std::vector<std::string> parse_filters(std::string_view text, std::string_view /*source*/) {
  std::vector<std::string> filters(1);
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] != ',') {
      filters.back() += text[at];
    } else if (text.substr(at).starts_with(",,")) {
      filters.back() += text[at++];
    } else {
      filters.emplace_back();
    }
  }
  std::erase(filters, "");
  return filters;
}

}  // namespace ddplaunch
