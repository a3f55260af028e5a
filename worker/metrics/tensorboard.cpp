#include "worker/metrics/tensorboard.h"

#include <array>
#include <bit>
#include <boost/crc.hpp>

namespace ddplaunch::tensorboard {
namespace {

// The numbers of the fields in TensorBoard's event.proto and summary.proto.
enum EventField : std::uint8_t {
  kTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};
enum ValueField : std::uint8_t { kTag = 1, kSimpleValue = 2 };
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

// Each starts with its number, and the three bits that say how its value is written.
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

}  // namespace

std::string file_head(double time, std::int64_t first_step) {
  return record(time, 0, field(kFileVersion, "brain.Event:2")) +
         record(time, first_step, field(kSessionLog, field(kStatusOfSessionLog, kSessionStart)));
}

std::string scalars(double time, std::int64_t step, const Means& means) {
  std::string summary;
  for (const auto& [name, mean] : means) {
    summary +=
        field(kValueOfSummary, field(kTag, name) + field(kSimpleValue, static_cast<float>(mean)));
  }
  return record(time, step, field(kSummary, summary));
}

}  // namespace ddplaunch::tensorboard
