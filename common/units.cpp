#include "common/units.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <charconv>
#include <csignal>
#include <optional>
#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr auto kSignalNames = std::to_array<std::pair<int, std::string_view>>(
    {{SIGHUP, "HUP"},     {SIGINT, "INT"},   {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},
     {SIGTRAP, "TRAP"},   {SIGABRT, "ABRT"}, {SIGBUS, "BUS"},   {SIGFPE, "FPE"},
     {SIGKILL, "KILL"},   {SIGUSR1, "USR1"}, {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
     {SIGPIPE, "PIPE"},   {SIGALRM, "ALRM"}, {SIGTERM, "TERM"}, {SIGCHLD, "CHLD"},
     {SIGCONT, "CONT"},   {SIGSTOP, "STOP"}, {SIGTSTP, "TSTP"}, {SIGTTIN, "TTIN"},
     {SIGTTOU, "TTOU"},   {SIGURG, "URG"},   {SIGXCPU, "XCPU"}, {SIGXFSZ, "XFSZ"},
     {SIGWINCH, "WINCH"}, {SIGPWR, "PWR"},   {SIGSYS, "SYS"}});

// Removes a number with no sign and no exponent from the front of `text`.
std::optional<double> take_number(std::string_view& text) {
  const auto digits = text.substr(0, text.find_first_not_of("0123456789."));
  double value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end()) return std::nullopt;
  text.remove_prefix(digits.size());
  return value;
}

// Two fields are refused: 01:30 is 90 seconds to Slurm and 90 minutes to most people.
std::optional<Seconds> parse_clock(std::string_view text) {
  double seconds = 0;
  for (int field = 0; field < 3; ++field) {
    if (field > 0) {
      if (!text.starts_with(':')) return std::nullopt;
      text.remove_prefix(1);
    }
    const auto value = take_number(text);
    if (!value || (field > 0 && *value >= 60)) return std::nullopt;
    seconds = seconds * 60 + *value;
  }
  return text.empty() ? std::optional(Seconds(seconds)) : std::nullopt;
}

std::optional<Seconds> parse_with_units(std::string_view text) {
  static constexpr std::array<std::pair<std::string_view, double>, 7> kSecondsIn{
      {{"ms", 1e-3}, {"s", 1}, {"sec", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}}};
  const auto skip_spaces = [&] {
    while (text.starts_with(' ')) text.remove_prefix(1);
  };
  std::optional<Seconds> total;
  while (!text.empty()) {
    const auto value = take_number(text);
    if (!value) return std::nullopt;
    if (text.empty() && !total) return Seconds(*value);
    skip_spaces();
    const auto unit = text.substr(0, text.find_first_of("0123456789. "));
    const auto* known =
        std::ranges::find_if(kSecondsIn, [&](const auto& entry) { return entry.first == unit; });
    if (known == kSecondsIn.end()) return std::nullopt;
    total = total.value_or(Seconds(0)) + Seconds(*value * known->second);
    text.remove_prefix(unit.size());
    skip_spaces();
  }
  return total;
}

}  // namespace

std::string normalized(std::string_view text) {
  return boost::to_lower_copy(boost::trim_copy(std::string(text)));
}

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> entries;
  boost::split(entries, text, [](unsigned char c) { return c == ',' || std::isspace(c) != 0; });
  std::erase(entries, "");
  return entries;
}

bool parse_switch(std::string_view text, std::string_view source) {
  const std::string clean = normalized(text);
  if (clean == "1" || clean == "true" || clean == "yes" || clean == "on") return true;
  if (clean == "0" || clean == "false" || clean == "no" || clean == "off") return false;
  throw Error(kExitUsage, "{} is '{}', but it must be 1 or 0.", source, text);
}

std::size_t parse_choice(std::string_view text, std::string_view source,
                         const std::vector<std::string_view>& names) {
  const auto found = std::ranges::find(names, normalized(text));
  if (found == names.end()) {
    throw Error(kExitUsage, "{} is '{}', but it must be one of: {}.", source, text,
                fmt::join(names, ", "));
  }
  return static_cast<std::size_t>(found - names.begin());
}

int parse_integer(std::string_view text, std::string_view source, int min, int max) {
  const std::string clean = normalized(text);
  const char* const last = clean.data() + clean.size();
  int value = 0;
  const auto [end, error] = std::from_chars(clean.data(), last, value);
  if (error != std::errc() || end != last || value < min || value > max) {
    throw Error(kExitUsage, "{} is '{}', but it must be a whole number from {} to {}.", source,
                text, min, max);
  }
  return value;
}

std::chrono::milliseconds parse_duration(std::string_view text, std::string_view source) {
  const std::string clean = normalized(text);
  const auto duration =
      clean.find(':') == std::string::npos ? parse_with_units(clean) : parse_clock(clean);
  if (!duration || *duration < std::chrono::milliseconds(1) || *duration > std::chrono::days(365)) {
    throw Error(kExitUsage,
                "{} is '{}', but it must be a duration from 1ms to 365d, such as 90s, 5m, 1h30m or "
                "03:55:00.",
                source, text);
  }
  return std::chrono::round<std::chrono::milliseconds>(*duration);
}

std::chrono::milliseconds parse_duration_or_zero(std::string_view text, std::string_view source) {
  const std::string clean = normalized(text);
  if (clean == "off" || clean == "never" || parse_with_units(clean) == Seconds(0)) return {};
  return parse_duration(text, source);
}

int parse_signal(std::string_view text, std::string_view source) {
  const std::string clean = boost::to_upper_copy(normalized(text));
  const std::string name = clean.starts_with("SIG") ? clean.substr(3) : clean;
  for (const auto& [number, known] : kSignalNames) {
    if (name == known || clean == std::to_string(number)) return number;
  }
  throw Error(kExitUsage, "{} has '{}', which is not a signal. Write SIGTERM, term or 15.", source,
              text);
}

std::string signal_name(int signal) {
  for (const auto& [number, name] : kSignalNames) {
    if (number == signal) return fmt::format("SIG{}", name);
  }
  return fmt::format("signal {}", signal);
}

std::string format_duration(std::chrono::milliseconds duration) {
  if (duration < std::chrono::seconds(1)) return fmt::format("{}ms", duration.count());
  const std::chrono::hh_mm_ss parts(duration);
  const double seconds = Seconds(parts.seconds() + parts.subseconds()).count();
  std::string text;
  if (parts.hours().count() > 0) text += fmt::format("{}h", parts.hours().count());
  if (parts.minutes().count() > 0) text += fmt::format("{}m", parts.minutes().count());
  return seconds > 0 ? text + fmt::format("{:g}s", seconds) : text;
}

std::string format_bytes(std::int64_t bytes) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit > 0 && size < 100 ? 1 : 0, kUnits.at(unit));
}

}  // namespace ddplaunch
