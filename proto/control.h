#pragma once

#include <boost/describe/class.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Requests from the command line to a running job: one line on the job's socket, then the reply.
namespace ddplaunch::proto {

// The reply is plain text for kStacks, kLogs and kFollowLogs, a SaveResult for kSave, and a
// JobStatus for the other requests.
enum class Request : std::uint8_t { kStatus, kLogs, kFollowLogs, kStacks, kStop, kWait, kSave };

inline constexpr std::size_t kMaxRequestBytes = 1024;

std::string encode_request(Request request);
std::optional<Request> decode_request(std::string_view line);
// The reply to a line that is not a valid request.
std::string encode_refusal(std::string_view reason);

struct SaveResult {
  std::optional<std::int64_t> step{};  // The step of the checkpoint, which is on disk.
  std::string obstacle{};              // Otherwise, why not. The name is a JSON key.
};

std::string encode_save_result(const SaveResult& result);
std::optional<SaveResult> decode_save_result(std::string_view line);

struct RankStatus {
  int rank = 0;
  int pid = 0;
  std::string device{};
  std::string state{};                      // running, waiting, stopped or exited.
  std::optional<std::int64_t> step{};       // Only for a trainer, like `collective`.
  std::optional<std::string> collective{};  // The last collective that the rank began.
  std::optional<std::string> host{};        // Only in a job of several nodes.

  bool operator==(const RankStatus&) const = default;
};
BOOST_DESCRIBE_STRUCT(RankStatus, (), (rank, pid, device, state, step, collective, host))

// Also the content of a detached job's status.json, so any new field must be optional.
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
