#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/file_descriptor.h"
#include "proto/messages.h"

namespace ddplaunch {

// Takes the descriptor that the launcher has passed in this variable, if any. The trainer's child
// processes inherit neither the descriptor nor the variable.
FileDescriptor take_inherited(const char* variable);

[[noreturn]] void flush_and_exit(int code);

// The pipe to the launcher that started this worker, if one did.
class LauncherLink {
 public:
  // With no pipe to a launcher, failures go to stderr.
  explicit LauncherLink(FileDescriptor reports) : reports_(std::move(reports)) {}

  void set_rank(int rank) { rank_ = rank; }

  bool has_launcher() const { return static_cast<bool>(reports_); }
  // False if there is no launcher.
  bool send(const proto::Message& message) const;

  // These end a rank that has failed. They shut nothing down, as that could wait for other ranks.
  [[noreturn]] void exit_with_exception(const std::exception_ptr& exception) const;
  [[noreturn]] void exit_with_return_value(int value) const;

  // If set, it may add to the message of an exception that is not ddplaunch's own.
  std::function<std::string(std::string_view message)> advice_for;

 private:
  void report(const proto::Failure& failure) const;

  FileDescriptor reports_;
  std::optional<int> rank_;
};

}  // namespace ddplaunch
