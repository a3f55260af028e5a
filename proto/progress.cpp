#include "proto/progress.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "common/error.h"

namespace ddplaunch::proto {
namespace {

Error board_error() {
  return Error(kExitLauncherFailed,
               "cannot share memory between the launcher and its ranks: {}. Check the limits that "
               "ulimit -a shows.",
               errno_text());
}

template <std::size_t kSize>
void store_text(std::array<char, kSize>& field, std::string_view text) {
  field.at(text.copy(field.data(), kSize - 1)) = '\0';
}

// The writer may have died in mid-word, so the end is not taken on trust.
template <std::size_t kSize>
std::string load_text(const std::array<char, kSize>& field) {
  return {field.data(), strnlen(field.data(), kSize)};
}

}  // namespace

struct alignas(64) ProgressBoard::Seat {
  // A value with one writer, which never waits for its readers.
  template <class Value>
  struct Posted {
    template <class Write>
    void post(std::uint64_t its_number, Write write) {
      number = 0;
      write(value);
      number = its_number;
    }

    std::optional<Value> read(std::uint64_t wanted) const {
      if (wanted == 0 || number != wanted) return std::nullopt;
      const Value copy = value;
      std::atomic_thread_fence(std::memory_order_acquire);
      return number == wanted ? std::optional(copy) : std::nullopt;
    }

    std::atomic<std::uint64_t> number;  // 0 while the value is being written.
    Value value;
  };

  using Call = Posted<std::array<char, 120>>;

  std::atomic<std::uint64_t> calls;
  std::atomic<std::uint64_t> beats;
  std::atomic<std::uint64_t> unreached_call;
  std::atomic<std::int64_t> step;
  std::atomic<bool> waiting;
  std::atomic<bool> has_stack;
  std::atomic<bool> can_save;
  std::atomic<bool> on_show;
  std::atomic<Order> order;
  std::atomic<std::uint64_t> saves_requested;
  std::atomic<std::uint64_t> saves_served;
  std::atomic<std::int64_t> saved_step;
  alignas(64) std::array<Call, 64> recent_calls;  // A rank may queue many on its GPU.
  std::array<char, 4096> stack;
  Posted<Course> course;
  Posted<std::array<char, 512>> metrics;
};

ProgressBoard ProgressBoard::create(int seats) {
  FileDescriptor memory(memfd_create("progress", MFD_CLOEXEC));
  const auto bytes = static_cast<off_t>(seats) * off_t{sizeof(Seat)};
  if (!memory || ftruncate(memory.get(), bytes) != 0) throw board_error();
  return {std::move(memory), seats};
}

ProgressBoard ProgressBoard::open(FileDescriptor memory, int seats) {
  return {std::move(memory), seats};
}

ProgressBoard::ProgressBoard(FileDescriptor memory, int seats)
    : memory_(std::make_shared<FileDescriptor>(std::move(memory))) {
  const std::size_t bytes = static_cast<std::size_t>(seats) * sizeof(Seat);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_->get(), 0);
  if (start == MAP_FAILED) throw board_error();
  mapping_ = {start, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

ProgressBoard::Seat& ProgressBoard::at(int seat) const {
  return static_cast<Seat*>(mapping_.get())[seat];
}

std::uint64_t ProgressBoard::begin_call(int seat, std::string_view call) const {
  Seat& own = at(seat);
  const std::uint64_t number = own.calls + 1;
  own.recent_calls.at(number % own.recent_calls.size()).post(number, [&](auto& text) {
    store_text(text, call);
  });
  own.calls = number;
  return number;
}

void ProgressBoard::set_unreached_call(int seat, std::uint64_t number) const {
  at(seat).unreached_call = number;
}

void ProgressBoard::set_waiting(int seat, bool waiting) const { at(seat).waiting = waiting; }
void ProgressBoard::set_step(int seat, std::int64_t step) const { at(seat).step = step; }
void ProgressBoard::beat(int seat) const { ++at(seat).beats; }

void ProgressBoard::post_stack(int seat, std::string_view stack) const {
  store_text(at(seat).stack, stack);
  at(seat).has_stack = true;
}

void ProgressBoard::post_course(int seat, const Course& course) const {
  at(seat).course.post(at(seat).course.number + 1, [&](Course& posted) { posted = course; });
}

void ProgressBoard::post_metrics(int seat, std::string_view lines) const {
  at(seat).metrics.post(at(seat).metrics.number + 1, [&](auto& text) {
    store_text(text, lines.substr(0, lines.rfind('\n', text.size() - 2) + 1));
  });
}

void ProgressBoard::set_on_show(int seat, bool on_show) const { at(seat).on_show = on_show; }
bool ProgressBoard::is_on_show(int seat) const { return at(seat).on_show; }
void ProgressBoard::give_order(int seat, Order order) const { at(seat).order = order; }
Order ProgressBoard::order(int seat) const { return at(seat).order; }
std::uint64_t ProgressBoard::request_save(int seat) const { return ++at(seat).saves_requested; }
std::uint64_t ProgressBoard::saves_requested(int seat) const { return at(seat).saves_requested; }

// The count is written last and read first, so that the step is never older than it.
void ProgressBoard::set_saves(int seat, const Saves& saves) const {
  at(seat).can_save = saves.possible;
  at(seat).saved_step = saves.step;
  at(seat).saves_served = saves.served;
}

Saves ProgressBoard::saves(int seat) const {
  return {
      .possible = at(seat).can_save, .served = at(seat).saves_served, .step = at(seat).saved_step};
}

Progress ProgressBoard::read(int seat) const {
  const std::uint64_t calls = at(seat).calls;
  return {.calls = calls,
          .last_call = call_at(seat, calls).value_or(""),
          .waiting = at(seat).waiting,
          .step = at(seat).step,
          .beats = at(seat).beats,
          .unreached_call = at(seat).unreached_call};
}

std::optional<std::string> ProgressBoard::call_at(int seat, std::uint64_t number) const {
  const auto text = at(seat).recent_calls.at(number % at(seat).recent_calls.size()).read(number);
  return text ? std::optional(load_text(*text)) : std::nullopt;
}

std::optional<Course> ProgressBoard::course(int seat) const {
  return at(seat).course.read(at(seat).course.number);
}

std::optional<std::string> ProgressBoard::metrics(int seat) const {
  const auto text = at(seat).metrics.read(at(seat).metrics.number);
  return text ? std::optional(load_text(*text)) : std::nullopt;
}

std::optional<std::string> ProgressBoard::take_stack(int seat) const {
  if (!at(seat).has_stack.exchange(false)) return std::nullopt;
  return load_text(at(seat).stack);
}

}  // namespace ddplaunch::proto
