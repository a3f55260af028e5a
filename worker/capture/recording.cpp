#include "worker/capture/recording.h"

#include <c10/util/ScopeExit.h>

#include <utility>

namespace ddplaunch {
namespace {

thread_local Recording* current_recording = nullptr;

}  // namespace

Recording* Recording::current() { return current_recording; }

Recording::Recording(Kind kind, c10::Device device, std::size_t numbers)
    : kind_(kind), trace_(device), numbers_(numbers) {
  if (kind != Kind::kCapture) return;
  numbers_on_device_ = at::empty({std::ssize(numbers_)}, at::device(device).dtype(at::kFloat));
  numbers_.clear();
}

void Recording::run(const std::function<void()>& function) {
  current_recording = this;
  const auto at_exit = c10::make_scope_exit([] { current_recording = nullptr; });
  const ObserveOperators tracing(kind_ == Kind::kEager ? nullptr : &trace_);
  function();
}

at::Tensor Recording::number(std::function<double()> read, c10::Device device) {
  Recording* self = current();
  if (!is_capture()) {
    const auto value = static_cast<float>(read());
    if (self != nullptr) self->numbers_.push_back(value);
    return at::full({}, value, at::device(device).dtype(at::kFloat));
  }
  const std::size_t place = self->numbers_.size();
  self->numbers_.emplace_back();
  self->before_.emplace_back([self, place, read = std::move(read)] {
    self->numbers_[place] = static_cast<float>(read());
  });
  return self->numbers_on_device_[static_cast<std::int64_t>(place)];
}

void Recording::add_guard(const char* change, std::function<bool()> holds) {
  guards_.emplace_back(change, std::move(holds));
}

const char* Recording::find_change() const {
  for (const auto& [change, holds] : guards_) {
    if (!holds()) return change;
  }
  return nullptr;
}

void Recording::begin_replay() {
  for (const auto& effect : before_) effect();
}

// Each upload has pinned memory of its own, as the host may be several steps ahead.
void Recording::upload_numbers(const std::vector<float>& values) const {
  if (values.empty()) return;
  numbers_on_device_.copy_(at::tensor(values).pin_memory(), /*non_blocking=*/true);
}

void Recording::end_replay() const {
  for (const auto& effect : after_) effect();
}

Error cannot_capture(std::string_view cause, std::string_view fix) {
  return Error("the function of ctx.capture cannot be a CUDA graph, because {}. {}", cause, fix);
}

void refuse_in_captured_step(std::string_view cause, std::string_view fix) {
  if (Recording::current() != nullptr) throw cannot_capture(cause, fix);
}

}  // namespace ddplaunch
