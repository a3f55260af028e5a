#include "worker/status/launcher_link.h"

#include <c10/util/Exception.h>
#include <ddplaunch/failure.h>
#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <limits>

#include "common/environment.h"
#include "common/error.h"
#include "common/log.h"
#include "common/units.h"
#include "proto/messages.h"
#include "worker/status/stacks.h"

namespace ddplaunch {

void flush_and_exit(int code) {
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(code);
}

FileDescriptor take_inherited(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return {};
  const int fd = parse_integer(text, variable, 0, std::numeric_limits<int>::max());
  unsetenv(variable);
  return fcntl(fd, F_SETFD, FD_CLOEXEC) == 0 ? FileDescriptor(fd) : FileDescriptor();
}

void LauncherLink::exit_with_exception(const std::exception_ptr& exception) const {
  int code = kExitFailure;
  proto::Failure failure;
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    // Our own errors say what to do, and a stack would only hide that.
    code = error.exit_code();
    failure.message = error.what();
    failure.caused_by_peer = dynamic_cast<const PeerError*>(&error) != nullptr;
    if (const auto* found = dynamic_cast<const RankError*>(&error)) {
      failure.culprit = found->culprit();
    }
  } catch (const PermanentFailure& error) {
    failure = {.message = error.what(), .permanent = true};
  } catch (const c10::Error& error) {
    failure = {.message = error.what_without_backtrace(), .stack = stack_of_current_exception()};
  } catch (const std::exception& error) {
    failure = {.message = error.what(), .stack = stack_of_current_exception()};
  } catch (...) {
    failure = {.message = "the trainer threw something that is not a std::exception.",
               .stack = stack_of_current_exception()};
  }
  if (advice_for && !failure.stack.empty()) {
    const std::string advice = advice_for(failure.message);
    if (!advice.empty()) failure.message += '\n' + advice;
  }
  report(failure);
  flush_and_exit(code);
}

void LauncherLink::exit_with_return_value(int value) const {
  // Only the low byte reaches the parent. Two of its values would tell a script that all is well.
  const int low_byte = static_cast<unsigned char>(value);
  if (reports_) report({.message = fmt::format("the trainer returned {}.", value)});
  flush_and_exit(low_byte == kExitSuccess || low_byte == kExitRunAgain ? kExitFailure : low_byte);
}

bool LauncherLink::send(const proto::Message& message) const {
  const std::string line = proto::encode(message);
  return reports_ && write(reports_.get(), line.data(), line.size()) == std::ssize(line);
}

void LauncherLink::report(const proto::Failure& failure) const {
  if (const auto file = find_variable(process_environment(), kErrorFileVariable)) {
    proto::write_error_file(*file, failure);
  }
  if (send(failure)) return;
  const std::string text = failure.message + (failure.stack.empty() ? "" : "\n" + failure.stack);
  log_error(rank_ ? fmt::format("rank {} failed: {}", *rank_, text) : text);
}

}  // namespace ddplaunch
