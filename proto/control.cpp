#include "proto/control.h"

#include <array>
#include <boost/describe/class.hpp>
#include <boost/json/value_from.hpp>

#include "proto/lines.h"

namespace ddplaunch::proto {

BOOST_DESCRIBE_STRUCT(SaveResult, (), (step, obstacle))
BOOST_DESCRIBE_STRUCT(JobStatus, (),
                      (id, state, command, directory, started, detached, attempt, ranks, log_dir,
                       exit_code, summary))

namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 7> kRequests{"status", "logs", "follow_logs", "stacks",
                                                    "stop",   "wait", "save"};

template <class Answer>
std::optional<Answer> decode_answer(std::string_view line) {
  return read_line<Answer>(line, [](const auto& fields) { return json::value_to<Answer>(fields); });
}

}  // namespace

std::string encode_request(Request request) {
  return line_of({{"type", kRequests.at(static_cast<std::size_t>(request))}});
}

std::optional<Request> decode_request(std::string_view line) {
  if (line.size() > kMaxRequestBytes) return std::nullopt;
  return read_typed_line<Request>(line, kRequests, [](std::size_t type, const auto& /*fields*/) {
    return static_cast<Request>(type);
  });
}

std::string encode_refusal(std::string_view reason) {
  return line_of({{"type", "refusal"}, {"message", reason}});
}

std::string encode_status(const JobStatus& status) {
  return valid_utf8(line_of(json::value_from(status).as_object()));
}

std::optional<JobStatus> decode_status(std::string_view line) {
  return decode_answer<JobStatus>(line);
}

std::string encode_save_result(const SaveResult& result) {
  return line_of(json::value_from(result).as_object());
}

std::optional<SaveResult> decode_save_result(std::string_view line) {
  return decode_answer<SaveResult>(line);
}

}  // namespace ddplaunch::proto
