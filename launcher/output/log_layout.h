#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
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

// Where one stream of one rank goes.
struct Route {
  bool to_console = true;
  std::string prefix{};
  std::optional<std::filesystem::path> file{};
  std::vector<std::string> filters{};  // Lines with any of these also go to `filtered_file`.
  std::filesystem::path filtered_file{};
};

// torchrun's files: LOG_DIR/RUN_ID_RANDOM/attempt_N/RANK/{stdout.log,stderr.log,error.json}.
class LogLayout {
 public:
  // Creates the run's folder, or throws a usage Error. If logs are not kept, error files and events
  // go into `scratch`, unless that path is empty.
  LogLayout(LogOptions options, const std::string& run_id, std::string role,
            std::filesystem::path scratch);

  // The run's folder, if it outlives the job.
  const std::optional<std::filesystem::path>& kept_directory() const { return kept_; }

  // Both paths are empty if there is no folder for them.
  std::filesystem::path events_file() const;
  std::filesystem::path create_error_file_path(int attempt, int rank) const;

  // File names and flags use the local rank.
  Route route(int attempt, int local_rank, int rank, Channel channel) const;

 private:
  std::filesystem::path attempt_directory(int attempt) const;
  std::string prefix(int local_rank, int rank) const;

  LogOptions options_;
  std::string role_;
  std::optional<std::filesystem::path> kept_;
  std::filesystem::path scratch_;
};

}  // namespace ddplaunch
