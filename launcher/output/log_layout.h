#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "launcher/output/log_options.h"

namespace ddplaunch {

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
