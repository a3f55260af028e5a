#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace ddplaunch {

// Scripts depend on these values.
enum ExitCode : std::uint8_t {
  kExitSuccess = 0,
  kExitFailure = 1,
  kExitUsage = 2,
  kExitRunAgain = 75,  // Stopped on request, with its state saved.
  kExitHang = 124,
  kExitLauncherFailed = 125,
  kExitCannotRun = 126,
  kExitNotFound = 127,
  kExitSignalBase = 128,
};

// A failure to show to the user. Its text gives the facts, the cause and the fix.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  Error(ExitCode exit_code, fmt::format_string<Args...> text, Args&&... args)
      : std::runtime_error(fmt::format(text, std::forward<Args>(args)...)), exit_code_(exit_code) {}

  template <class... Args>
  explicit Error(fmt::format_string<Args...> text, Args&&... args)
      : Error(kExitFailure, text, std::forward<Args>(args)...) {}

  ExitCode exit_code() const { return exit_code_; }

 private:
  ExitCode exit_code_;
};

// A failure that another rank probably caused. The launcher blames that other rank first.
class PeerError : public Error {
 public:
  using Error::Error;
};

// A failure that this rank has found, and that the rank `culprit` has caused.
class RankError : public Error {
 public:
  RankError(int culprit, const Error& error) : Error(error), culprit_(culprit) {}

  int culprit() const { return culprit_; }

 private:
  int culprit_;
};

inline std::string errno_text() { return std::generic_category().message(errno); }

}  // namespace ddplaunch
