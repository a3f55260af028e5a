#include "proto/messages.h"

#include <boost/describe/class.hpp>
#include <boost/json/value_from.hpp>
#include <ctime>
#include <sstream>

#include "common/files.h"
#include "proto/json.h"
#include "proto/lines.h"

namespace ddplaunch::proto {

BOOST_DESCRIBE_STRUCT(CheckPassed, (), (name, seconds))
BOOST_DESCRIBE_STRUCT(DeviceInfo, (),
                      (host, device, model, uuid, backend, libtorch, cuda_runtime, cuda_driver,
                       nccl))
BOOST_DESCRIBE_STRUCT(AllReduceTime, (), (bytes, seconds))
BOOST_DESCRIBE_STRUCT(PeakMemory, (), (device_bytes, host_bytes))

namespace {

// A Failure has two texts, and JSON escaping can turn 1 byte into 6.
constexpr std::size_t kMaxMessageBytes = kMaxLineBytes / 25 * 2 - 100;

// Wire names, in the order of Message's alternatives. They must not change.
constexpr std::array<std::string_view, std::variant_size_v<Message>> kTypes{
    "failure", "check_passed", "equipment", "all_reduce_time", "peak_memory"};

}  // namespace

std::string encode(Message message) {
  if (auto* failure = std::get_if<Failure>(&message)) {
    failure->message = failure->message.substr(0, kMaxMessageBytes);
    failure->stack = failure->stack.substr(0, kMaxMessageBytes);
  }
  json::value line = std::visit([](const auto& typed) { return json::value_from(typed); }, message);
  line.as_object()["type"] = kTypes.at(message.index());
  return line_of(line.as_object());
}

std::optional<Message> decode(std::string_view line) {
  return read_typed_line<Message>(line, kTypes, read_alternative<Message>);
}

std::vector<Message> decode_lines(const std::string& lines) {
  std::vector<Message> messages;
  std::istringstream rest(lines);
  for (std::string line; std::getline(rest, line);) {
    if (auto message = decode(line)) messages.push_back(std::move(*message));
  }
  return messages;
}

void write_error_file(const std::filesystem::path& path, const Failure& failure) {
  // torchrun prints only the stack, because a Python traceback ends with the message.
  const json::object extra{{"py_callstack", failure.stack + failure.message},
                           {"timestamp", std::to_string(std::time(nullptr))}};
  const json::object inner{{"message", failure.message}, {"extraInfo", extra}};
  write_by_rename(path, valid_json(json::object{{"message", inner}}));
}

std::optional<Failure> read_error_file(const std::filesystem::path& path) {
  constexpr std::size_t kMaxErrorFileBytes = std::size_t{1} << 20U;
  try {
    const json::value inner = parse_json(read_start_of(path, kMaxErrorFileBytes)).at("message");
    if (inner.is_string()) return Failure{.message = std::string(inner.as_string())};
    return Failure{.message = std::string(inner.at("message").as_string()),
                   .stack = std::string(inner.at("extraInfo").at("py_callstack").as_string())};
  } catch (const boost::system::system_error&) {
    return std::nullopt;
  }
}

}  // namespace ddplaunch::proto
