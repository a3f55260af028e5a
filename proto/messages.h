#pragma once

#include <array>
#include <boost/describe/class.hpp>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace ddplaunch::proto {

// Messages from a worker to its launcher. Member names are JSON keys: do not rename.

// The last message of a worker that fails. The launcher prints only that of the blamed rank.
struct Failure {
  std::string message;
  bool caused_by_peer = false;
  bool permanent = false;        // Starting again would not help.
  std::optional<int> culprit{};  // The rank at fault, if known to be another rank.
  std::string stack{};

  bool operator==(const Failure&) const = default;
};
BOOST_DESCRIBE_STRUCT(Failure, (), (message, caused_by_peer, permanent, culprit, stack))

// With this argument, the worker is no rank, and serves c10d's store on an inherited socket.
inline constexpr std::string_view kServeStoreArgument = "--serve-store";
// With this argument in place of a trainer's path, a worker runs kChecks in order.
inline constexpr std::string_view kCheckArgument = "--check";
inline constexpr std::array<std::string_view, 11> kChecks{
    "start", "all_reduce", "broadcast", "all_gather", "barrier", "groups",
    "speed", "training",   "mesh",      "placement",  "shutdown"};

struct CheckPassed {
  std::string name;
  double seconds = 0;

  bool operator==(const CheckPassed&) const = default;
};

// The hardware and libraries that a rank runs on. A field that does not apply is empty.
struct DeviceInfo {
  std::string host;
  std::string device;
  std::string model;
  std::string uuid;
  std::string backend;
  std::string libtorch;
  std::string cuda_runtime;
  std::string cuda_driver;
  std::string nccl;

  bool operator==(const DeviceInfo&) const = default;
};

// The median time of one all-reduce, from the call until the device is idle.
struct AllReduceTime {
  std::int64_t bytes = 0;
  double seconds = 0;

  bool operator==(const AllReduceTime&) const = default;
};

struct PeakMemory {
  std::int64_t device_bytes = 0;
  std::int64_t host_bytes = 0;

  bool operator==(const PeakMemory&) const = default;
};

using Message = std::variant<Failure, CheckPassed, DeviceInfo, AllReduceTime, PeakMemory>;

// All messages of one worker fit in a pipe's buffer, so that reporting never blocks.
inline constexpr std::size_t kMaxLineBytes = 50'000;

// One line of JSON with its newline. A Failure too long for kMaxLineBytes is cut.
std::string encode(Message message);

// Nothing if `line` is not a message of a version that we know.
std::optional<Message> decode(std::string_view line);
// Decodes each line, and skips lines that are not messages.
std::vector<Message> decode_lines(const std::string& lines);

template <class Type>
std::vector<Type> all_of_type(const std::vector<Message>& messages) {
  std::vector<Type> found;
  for (const Message& message : messages) {
    if (const auto* typed = std::get_if<Type>(&message)) found.push_back(*typed);
  }
  return found;
}

// torchrun's error.json, which Python's @record decorator writes.

void write_error_file(const std::filesystem::path& path, const Failure& failure);

// Nothing if the file is missing or incomplete.
std::optional<Failure> read_error_file(const std::filesystem::path& path);

}  // namespace ddplaunch::proto
