#include "proto/messages.h"

#include <boost/describe/class.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
#include <boost/mp11/algorithm.hpp>
#include <sstream>

#include "proto/described.h"
#include "proto/json.h"

namespace ddplaunch::proto {

BOOST_DESCRIBE_STRUCT(CheckPassed, (), (name, seconds))
BOOST_DESCRIBE_STRUCT(Equipment, (),
                      (host, device, model, uuid, backend, libtorch, cuda_runtime, cuda_driver,
                       nccl))
BOOST_DESCRIBE_STRUCT(AllReduceTime, (), (bytes, seconds))
BOOST_DESCRIBE_STRUCT(PeakMemory, (), (device_bytes, host_bytes))

namespace {

// A Failure has two texts, and escaping makes up to 6 bytes of 1.
constexpr std::size_t kMaxMessageBytes = kMaxLineBytes / 25 * 2 - 100;

// In the order of Message's alternatives.
constexpr std::array<std::string_view, std::variant_size_v<Message>> kTypes{
    "failure", "check_passed", "equipment", "all_reduce_time", "peak_memory"};

}  // namespace

std::string encode(Message message) {
  if (auto* failure = std::get_if<Failure>(&message)) {
    failure->message = failure->message.substr(0, kMaxMessageBytes);
    failure->stack = failure->stack.substr(0, kMaxMessageBytes);
  }
  json::value line = std::visit([](const auto& typed) { return json::value_from(typed); }, message);
  line.as_object()["version"] = kVersion;
  line.as_object()["type"] = kTypes.at(message.index());
  return json::serialize(line) + '\n';
}

std::optional<Message> decode(std::string_view line) {
  try {
    const json::value fields = parse_json(line);
    const auto* type = std::ranges::find(kTypes, std::string_view(fields.at("type").as_string()));
    if (fields.at("version") != kVersion || type == kTypes.end()) return std::nullopt;
    return boost::mp11::mp_with_index<kTypes.size()>(type - kTypes.begin(), [&](auto index) {
      return Message(json::value_to<std::variant_alternative_t<index, Message>>(fields));
    });
  } catch (const boost::system::system_error&) {
    return std::nullopt;
  }
}

std::vector<Message> decode_lines(const std::string& lines) {
  std::vector<Message> messages;
  std::istringstream rest(lines);
  for (std::string line; std::getline(rest, line);) {
    if (auto message = decode(line)) messages.push_back(std::move(*message));
  }
  return messages;
}

}  // namespace ddplaunch::proto
