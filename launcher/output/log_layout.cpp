#include "launcher/output/log_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cstdlib>
#include <limits>

#include "common/environment.h"
#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

int parse_rank(std::string_view text, std::string_view source) {
  return parse_integer(text, fmt::format("a rank in {}", source), 0,
                       std::numeric_limits<int>::max());
}

namespace fs = std::filesystem;

fs::path create_run_directory(const fs::path& parent, std::string run_id) {
  std::ranges::replace(run_id, '/', '_');
  std::error_code error;
  fs::create_directories(parent, error);
  std::string path = fs::absolute(parent / (run_id + "_XXXXXX")).lexically_normal();
  if (!error && mkdtemp(path.data()) != nullptr) return path;
  throw Error(kExitUsage, "cannot make a folder for logs in {}: {}. Give --log-dir another.",
              parent.string(), error ? error.message() : errno_text());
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

LogLayout::LogLayout(LogOptions options, const std::string& run_id, std::string role,
                     fs::path scratch)
    : options_(std::move(options)), role_(std::move(role)), scratch_(std::move(scratch)) {
  const std::string directory = options_.directory.value_or("");
  if (directory == "/dev/null") {  // As in torchrun, the console then gets everything.
    options_.redirects = options_.tee = {};
  } else if (!directory.empty()) {
    kept_ = create_run_directory(directory, run_id);
  } else if (!options_.redirects.empty() || !options_.tee.empty()) {
    kept_ = create_run_directory(fs::temp_directory_path(), "ddplaunch_" + run_id);
  }
}

fs::path LogLayout::events_file() const {
  const fs::path directory = kept_.value_or(scratch_);
  return directory.empty() ? directory : directory / "events.jsonl";
}

fs::path LogLayout::attempt_directory(int attempt) const {
  return kept_.value_or(scratch_) / fmt::format("attempt_{}", attempt);
}

fs::path LogLayout::create_error_file_path(int attempt, int rank) const {
  if (!kept_) {  // A folder for each rank would slow the start of a large job.
    return scratch_.empty() ? scratch_ : scratch_ / fmt::format("error_{}_{}.json", attempt, rank);
  }
  const fs::path directory = attempt_directory(attempt) / std::to_string(rank);
  std::error_code shown_when_a_log_is_opened;
  fs::create_directories(directory, shown_when_a_log_is_opened);
  return directory / "error.json";
}

std::string LogLayout::prefix(int local_rank, int rank) const {
  std::string text =
      options_.prefix_template.empty() ? "[${role_name}${local_rank}]:" : options_.prefix_template;
  const Variables macros{{"rank", std::to_string(rank)},
                         {"local_rank", std::to_string(local_rank)},
                         {"role_name", role_},
                         {"hostname", host_name()}};
  for (const auto& [name, value] : macros) {
    boost::replace_all(text, "${" + name + "}", value);
    boost::replace_all(text, "$" + name, value);
  }
  return text;
}

Route LogLayout::route(int attempt, int local_rank, int rank, Channel channel) const {
  const bool is_shown = options_.shown_ranks.empty() || options_.shown_ranks.contains(local_rank);
  const bool tee = options_.tee.has(local_rank, channel);
  const bool redirect = options_.redirects.has(local_rank, channel);
  const std::string name = channel == kStdout ? "stdout.log" : "stderr.log";

  Route route{.to_console = is_shown && (tee || !redirect)};
  if (tee || redirect) route.file = attempt_directory(attempt) / std::to_string(local_rank) / name;
  if (tee && is_shown) {
    route.prefix = prefix(local_rank, rank);
    route.filters = options_.filters.at(channel);
    route.filtered_file = attempt_directory(attempt) / ("filtered_" + name);
  }
  return route;
}

}  // namespace ddplaunch
