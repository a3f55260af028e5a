#include "proto/error_file.h"

#include <boost/json/serialize.hpp>
#include <ctime>

#include "common/files.h"
#include "proto/json.h"

namespace ddplaunch::proto {

void write_error_file(const std::filesystem::path& path, const Failure& failure) {
  // torchrun prints only the stack, because a Python traceback ends with the message.
  const json::object extra{{"py_callstack", failure.stack + failure.message},
                           {"timestamp", std::to_string(std::time(nullptr))}};
  const json::object inner{{"message", failure.message}, {"extraInfo", extra}};
  write_by_rename(path, json::serialize(json::object{{"message", inner}}));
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
