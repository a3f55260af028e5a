#include "proto/control.h"

#include <algorithm>
#include <array>
#include <boost/describe/class.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>

#include "proto/described.h"
#include "proto/json.h"

namespace ddplaunch::proto {

BOOST_DESCRIBE_STRUCT(SaveResult, (), (step, obstacle))
BOOST_DESCRIBE_STRUCT(JobStatus, (),
                      (id, state, command, directory, started, detached, attempt, ranks, log_dir,
                       exit_code, summary))

namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 7> kRequests{"status", "logs", "follow_logs", "stacks",
                                                    "stop",   "wait", "save"};

std::string line_of(json::object fields) {
  fields["version"] = kVersion;
  return json::serialize(fields) + '\n';
}

template <class Answer>
std::optional<Answer> decode_answer(std::string_view line) {
  try {
    const json::value fields = parse_json(line);
    if (fields.at("version") != kVersion) return std::nullopt;
    return json::value_to<Answer>(fields);
  } catch (const boost::system::system_error&) {
    return std::nullopt;
  }
}

}  // namespace

std::string encode_request(Request request) {
  return line_of({{"type", kRequests.at(static_cast<std::size_t>(request))}});
}

std::optional<Request> decode_request(std::string_view line) {
  if (line.size() > kMaxRequestBytes) return std::nullopt;
  try {
    const json::value fields = parse_json(line);
    const auto* type =
        std::ranges::find(kRequests, std::string_view(fields.at("type").as_string()));
    if (fields.at("version") != kVersion || type == kRequests.end()) return std::nullopt;
    return static_cast<Request>(type - kRequests.begin());
  } catch (const boost::system::system_error&) {
    return std::nullopt;
  }
}

std::string encode_refusal(std::string_view reason) {
  return line_of({{"type", "refusal"}, {"message", reason}});
}

std::string encode_status(const JobStatus& status) {
  return line_of(json::value_from(status).as_object());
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
