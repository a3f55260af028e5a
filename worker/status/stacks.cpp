#include "worker/status/stacks.h"

#include <execinfo.h>
#include <fmt/format.h>
#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <boost/stacktrace/stacktrace.hpp>
#include <csignal>
#include <filesystem>
#include <span>
#include <thread>
#include <vector>

#include "proto/status_table.h"
#include "worker/compat/profiler.h"

namespace ddplaunch {
namespace {

using unwind::Frame;

constexpr std::size_t kMaxNameChars = 140;
constexpr std::size_t kMaxFrameLines = 24;

std::string file_name(const std::string& path) { return std::filesystem::path(path).filename(); }

std::string describe_frame(const Frame& frame, const std::string& library) {
  std::string name = frame.funcname;
  if (name.size() > kMaxNameChars) name = fmt::format("{:.{}}...", name, kMaxNameChars);
  // With no debug information, these fields hold the library and the offset into it.
  const std::string file = file_name(frame.filename);
  return file == library ? fmt::format("{} in {}+{:#x}\n", name, file, frame.lineno)
                         : fmt::format("{} at {}:{}\n", name, file, frame.lineno);
}

// Each address points into the instruction that it stands for.
std::string describe_stack(const std::vector<void*>& addresses) {
  const std::vector<Frame> frames = symbolize(addresses, unwind::Mode::fast);
  std::vector<std::string> libraries;
  for (void* address : addresses) {
    const auto library = unwind::libraryFor(address);
    libraries.push_back(library ? file_name(library->first) : "");
  }
  const auto is_libtorch = [&](std::size_t index) {
    return index < libraries.size() &&
           (libraries[index].starts_with("libtorch") || libraries[index].starts_with("libc10"));
  };

  std::string text;
  std::size_t lines = 0;
  for (std::size_t index = 0; index < frames.size() && lines < kMaxFrameLines; ++index) {
    const std::string& function = frames[index].funcname;
    if (function.find("call_trainer") != std::string::npos ||
        function.find("run_trainer") != std::string::npos) {
      break;
    }
    // One operator has about twenty frames of dispatch, which would crowd out the trainer's frames.
    const bool is_inside_libtorch = index >= 3 && is_libtorch(index - 3) &&
                                    is_libtorch(index - 2) && is_libtorch(index - 1) &&
                                    is_libtorch(index) && is_libtorch(index + 1);
    if (is_inside_libtorch) {
      if (!text.ends_with("...\n")) text += "...\n";
      continue;
    }
    text += describe_frame(frames[index], libraries[index]);
    ++lines;
    if (function == "ddplaunch_main") break;
  }
  return text;
}

void* before(const void* return_address) {
  return const_cast<char*>(static_cast<const char*>(return_address)) - 1;
}

// A signal handler may not allocate, so it only records addresses. Another thread names them.
struct Capture {
  sem_t taken{};
  std::atomic<bool> busy = false;
  bool crashed = false;
  int depth = 0;
  std::array<void*, 256> addresses{};
  pid_t pid = 0;
};
Capture capture;

// The crashed thread may hold a lock that our thread needs, so this wait has a limit.
bool wait_until_free() {
  constexpr timespec kPause{.tv_sec = 0, .tv_nsec = 2'000'000};
  for (int tries = 0; tries < 2500 && capture.busy; ++tries) nanosleep(&kPause, nullptr);
  return !capture.busy;
}

void take_stack(int signal) {
  const int saved_errno = errno;
  const bool crashed = signal != proto::kStackSignal;
  // A child that the trainer has forked has the handler, but not the thread.
  if (getpid() == capture.pid && (!crashed || wait_until_free()) && !capture.busy.exchange(true)) {
    capture.crashed = crashed;
    capture.depth = backtrace(capture.addresses.data(), capture.addresses.size());
    sem_post(&capture.taken);
    if (crashed) wait_until_free();
  }
  if (crashed) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
  errno = saved_errno;
}

void name_captured_stacks(const std::function<void(const std::string&, bool)>& post) {
  constexpr int kHandlerFrames = 2;  // The handler's own frame, and the kernel's return frame.
  while (true) {
    if (sem_wait(&capture.taken) != 0) continue;
    std::vector<void*> addresses;
    for (int frame = kHandlerFrames; frame < capture.depth; ++frame) {
      void* address = capture.addresses.at(static_cast<std::size_t>(frame));
      addresses.push_back(frame == kHandlerFrames ? address : before(address));
    }
    post(describe_stack(addresses), capture.crashed);
    capture.busy = false;
  }
}

}  // namespace

std::string stack_of_current_exception() {
  std::vector<void*> addresses;
  for (const auto& frame : boost::stacktrace::stacktrace::from_current_exception()) {
    addresses.push_back(before(frame.address()));
  }
  return addresses.empty() ? std::string() : describe_stack(addresses);
}

void watch_stacks(std::function<void(const std::string& stack, bool crashed)> post) {
  sem_init(&capture.taken, 0, 0);
  capture.pid = getpid();
  backtrace(capture.addresses.data(), 1);  // Its first call loads a library.
  // At the first exception Boost calls dlsym, which would clear dlerror(). So we throw one now.
  static_cast<void>(std::make_exception_ptr(0));

  // The thread starts with all signals blocked, so that it never takes one of the trainer's.
  sigset_t all{};
  sigset_t as_before{};
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &as_before);
  std::thread(name_captured_stacks, std::move(post)).detach();
  pthread_sigmask(SIG_SETMASK, &as_before, nullptr);

  static std::array<char, std::size_t{1} << 17U> room_after_an_overflow;
  const stack_t alternate{.ss_sp = room_after_an_overflow.data(),
                          .ss_flags = 0,
                          .ss_size = room_after_an_overflow.size()};
  sigaltstack(&alternate, nullptr);
  struct sigaction action{};
  action.sa_handler = take_stack;
  action.sa_flags = SA_ONSTACK | SA_RESTART;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, proto::kStackSignal}) {
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace ddplaunch
