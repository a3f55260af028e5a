#include "worker/metrics/metric_files.h"

#include <fcntl.h>

#include <array>
#include <bit>
#include <boost/crc.hpp>
#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <chrono>
#include <cmath>
#include <fstream>
#include <utility>

#include "common/error.h"
#include "common/log.h"

namespace ddplaunch {
namespace {

namespace json = boost::json;

// Readers would refuse the whole file if one name were not UTF-8.
std::string as_utf8(const std::string& name) {
  boost::system::error_code not_utf8;
  json::parse(json::serialize(json::string_view(name)), not_utf8);
  return not_utf8 ? fmt::format("{:?}", name) : name;
}

// JSON has no numbers for NaN and infinity. Most languages can parse these strings.
json::value as_json(double mean) {
  if (std::isnan(mean)) return "NaN";
  if (std::isinf(mean)) return mean > 0 ? "Infinity" : "-Infinity";
  return mean;
}

bool ends_in_mid_line(const std::filesystem::path& path) {
  char last = '\n';
  std::ifstream(path).seekg(-1, std::ios::end).get(last);
  return last != '\n';
}

// The numbers of the fields in TensorBoard's event.proto and summary.proto.
enum EventField : std::uint8_t {
  kTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};
enum ValueField : std::uint8_t { kValueTag = 1, kSimpleValue = 2 };
constexpr unsigned kValueOfSummary = 1;
constexpr unsigned kStatusOfSessionLog = 1;
constexpr std::uint64_t kSessionStart = 1;

template <class Number>
std::string bytes_of(Number number) {
  static_assert(std::endian::native == std::endian::little);
  const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(number);
  return {bytes.begin(), bytes.end()};
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

// A field starts with its number, and with three bits that say how its value is encoded.
std::string field(unsigned number, std::uint64_t value) {
  return varint(number << 3U) + varint(value);
}
std::string field(unsigned number, double value) {
  return varint(number << 3U | 1U) + bytes_of(value);
}
std::string field(unsigned number, const std::string& value) {
  return varint(number << 3U | 2U) + varint(value.size()) + value;
}
std::string field(unsigned number, float value) {
  return varint(number << 3U | 5U) + bytes_of(value);
}

std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc32c;
  crc32c.process_bytes(bytes.data(), bytes.size());
  const std::uint32_t masked = std::rotr(std::uint32_t{crc32c.checksum()}, 15) + 0xA282EAD8U;
  return bytes + bytes_of(masked);
}

std::string record(double time, std::int64_t step, const std::string& content) {
  const std::string event =
      field(kTime, time) + field(kStep, static_cast<std::uint64_t>(step)) + content;
  return with_checksum(bytes_of(std::uint64_t{event.size()})) + with_checksum(event);
}

// The header also makes TensorBoard drop what earlier files hold from `first_step` on.
std::string tensorboard_header(double time, std::int64_t first_step) {
  return record(time, 0, field(kFileVersion, "brain.Event:2")) +
         record(time, first_step, field(kSessionLog, field(kStatusOfSessionLog, kSessionStart)));
}

std::string tensorboard_scalars(double time, std::int64_t step, const Means& means) {
  std::string summary;
  for (const auto& [name, mean] : means) {
    summary += field(kValueOfSummary,
                     field(kValueTag, name) + field(kSimpleValue, static_cast<float>(mean)));
  }
  return record(time, step, field(kSummary, summary));
}

}  // namespace

int MetricFiles::Log::flush() {
  if (!file) {
    std::error_code shown_by_open;
    create_directories(path.parent_path(), shown_by_open);
    file = FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  }
  const int error = file ? records.write_to(file.get()) : errno;
  if (error != 0) file = {};  // A stale handle works again when the file is opened again.
  return error;
}

MetricFiles::~MetricFiles() {
  if (has_warned_) flush();
}

void MetricFiles::resume_at(std::int64_t step) {
  first_step_ = step + 1;
  events_ = {};
}

void MetricFiles::begin(double time) {
  if (lines_.path.empty()) {
    lines_.path = directory_ / "metrics.jsonl";
    if (ends_in_mid_line(lines_.path)) lines_.records.add("\n");
  }
  // TensorBoard reads files in the order of their names, and a restart takes under a second.
  events_.path = directory_ / fmt::format("events.out.tfevents.{:.6f}.{}", time, host_name());
  events_.records.add(tensorboard_header(time, first_step_));
}

int MetricFiles::flush() {
  const int error = lines_.flush();
  return events_.path.empty() ? error : std::max(error, events_.flush());
}

void MetricFiles::add(std::int64_t step, const Means& means) {
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  if (events_.path.empty()) begin(time.count());
  Means named;
  json::object values;
  for (const auto& [name, mean] : means) named[as_utf8(name)] = mean;
  for (const auto& [name, mean] : named) values[name] = as_json(mean);
  const json::object line{{"version", 1},
                          {"time_ms", duration_cast<std::chrono::milliseconds>(time).count()},
                          {"run", as_utf8(run_id_)},
                          {"attempt", attempt_},
                          {"step", step},
                          {"metrics", std::move(values)}};
  lines_.records.add(json::serialize(line) + '\n');
  events_.records.add(tensorboard_scalars(time.count(), step, named));
  const int error = flush();
  if (error == 0 || std::exchange(has_warned_, true)) return;
  log_warning(fmt::format(
      "cannot write metrics in {}: {}. The job goes on, and writes them when that works again.",
      directory_.string(), std::generic_category().message(error)));
}

}  // namespace ddplaunch
