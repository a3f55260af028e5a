#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ddplaunch {

enum Channel : std::uint8_t { kStdout, kStderr };

// Some of the ranks' streams, in torchrun's terms: 1 is stdout, 2 is stderr and 3 is both.
struct StreamChoice {
  unsigned of_all_ranks = 0;
  std::map<int, unsigned> by_rank;

  bool has(int rank, Channel channel) const;
  bool empty() const;
};

enum class ProgressMode : std::uint8_t { kAuto, kPlain, kOff };

struct LogOptions {
  ProgressMode progress = ProgressMode::kAuto;
  std::optional<std::string> directory;
  StreamChoice redirects;
  StreamChoice tee;
  std::set<int> shown_ranks;  // Empty shows all.
  std::string prefix_template;
  std::array<std::vector<std::string>, 2> filters;  // For each Channel.
};

// `source` names the flag or variable, for the usage Error.
StreamChoice parse_stream_choice(std::string_view text, std::string_view source);
ProgressMode parse_progress_mode(std::string_view text, std::string_view source);
std::set<int> parse_rank_list(std::string_view text, std::string_view source);
// Splits at commas. Two commas in a row stand for a comma inside a filter.
std::vector<std::string> parse_filters(std::string_view text, std::string_view source);

}  // namespace ddplaunch
