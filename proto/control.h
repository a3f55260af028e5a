#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What the command line asks of a running job: one line on its socket, and then the answer.
namespace ddplaunch::proto {

// kStacks and the two for logs are answered with plain text, kSave with a SaveResult, and the rest
// with a JobStatus.
enum class Request : std::uint8_t { kStatus, kLogs, kFollowLogs, kStacks, kStop, kWait, kSave };

inline constexpr std::size_t kMaxRequestBytes = 1024;

std::string encode_request(Request request);
std::optional<Request> decode_request(std::string_view line);
// The answer to a line that is no request.
std::string encode_refusal(std::string_view reason);

struct SaveResult {
  std::optional<std::int64_t> step{};  // Of the checkpoint, which is on disk.
  std::string obstacle{};              // If there is none.
};

std::string encode_save_result(const SaveResult& result);
std::optional<SaveResult> decode_save_result(std::string_view line);

struct RankStatus {
  int rank = 0;
  int pid = 0;
  std::string device{};
  std::string state{};                      // running, waiting, stopped or exited.
  std::optional<std::int64_t> step{};       // This and the next only for a trainer.
  std::optional<std::string> collective{};  // The last that it began.
  std::optional<std::string> host{};        // Only in a job of several nodes.

  bool operator==(const RankStatus&) const = default;
};

// Also the content of a detached job's status.json, so fields may be added only as optional ones.
struct JobStatus {
  std::string id{};
  std::string state{};  // waiting, running, stopping, ended or lost.
  std::vector<std::string> command{};
  std::string directory{};
  std::int64_t started = 0;  // In seconds since 1970.
  bool detached = false;
  int attempt = 0;
  std::vector<RankStatus> ranks{};
  std::optional<std::string> log_dir{};
  std::optional<int> exit_code{};
  std::optional<std::string> summary{};

  bool operator==(const JobStatus&) const = default;
};

std::string encode_status(const JobStatus& status);
std::optional<JobStatus> decode_status(std::string_view line);

}  // namespace ddplaunch::proto
