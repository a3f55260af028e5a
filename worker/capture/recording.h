#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "common/error.h"
#include "worker/capture/trace.h"

namespace ddplaunch {

// One run of the function of a captured step. A replay runs no code on the host. So ddplaunch's own
// calls say here what the host must do for each replay, and what must stay as it is.
class Recording {
 public:
  enum class Kind : std::uint8_t {
    kEager,
    kTraced,   // Eager, and slower.
    kCapture,  // Traced. It must have no effect on the host, as its work does not run.
  };

  // The trace leaves out the operators in this scope.
  class Untraced {
   public:
    Untraced() {
      if (current() != nullptr) hidden_.emplace(nullptr);
    }

   private:
    std::optional<ObserveOperators> hidden_;
  };

  // Null outside of a captured step's function.
  static Recording* current();

  // These run `effect` now, unless this is a capture. Then each replay runs it, before or after the
  // graph's work is queued.
  template <class Effect>
  static void before_each_step(Effect effect) {
    is_capture() ? current()->before_.push_back(std::move(effect)) : effect();
  }
  template <class Effect>
  static void after_each_step(Effect effect) {
    is_capture() ? current()->after_.push_back(std::move(effect)) : effect();
  }
  // A float on the device. Each replay reads it again, in order with the effects before the step.
  static at::Tensor number(std::function<double()> read, c10::Device device);

  // A capture needs the count of numbers that an earlier run has had.
  Recording(Kind kind, c10::Device device, std::size_t numbers = 0);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  void run(const std::function<void()>& function);
  Trace& trace() { return trace_; }

  // The recording is out of date once `holds` returns false. `change` says what has happened then.
  void add_guard(const char* change, std::function<bool()> holds);
  // Null while the recording is up to date.
  const char* find_change() const;

  const std::vector<float>& numbers() const { return numbers_; }
  // Runs the effects before the step, and so reads the numbers.
  void begin_replay();
  void upload_numbers(const std::vector<float>& values) const;
  void end_replay() const;

  // The state that the step changes. A replay is checked by the joint norm of each list.
  std::map<std::string, std::vector<at::Tensor>> state;
  std::vector<std::function<double()>> learning_rates;
  std::unordered_set<const void*> replicas;  // Those that a backward has reached.

 private:
  static bool is_capture() { return current() != nullptr && current()->kind_ == Kind::kCapture; }

  Kind kind_;
  Trace trace_;
  std::vector<std::function<void()>> before_;
  std::vector<std::function<void()>> after_;
  std::vector<std::pair<const char*, std::function<bool()>>> guards_;
  std::vector<float> numbers_;
  at::Tensor numbers_on_device_;
};

Error cannot_capture(std::string_view cause, std::string_view fix);
// Throws that inside a captured step's function, also on CPUs.
void refuse_in_captured_step(std::string_view cause, std::string_view fix);

}  // namespace ddplaunch
