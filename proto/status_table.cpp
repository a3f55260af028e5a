#include "proto/status_table.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "common/error.h"

namespace ddplaunch::proto {
namespace {

Error status_table_error() {
  return Error(kExitLauncherFailed,
               "cannot share memory between the launcher and its ranks: {}. Check the limits that "
               "ulimit -a shows.",
               errno_text());
}

template <std::size_t kSize>
void store_text(std::array<char, kSize>& field, std::string_view text) {
  field.at(text.copy(field.data(), kSize - 1)) = '\0';
}

// The writer may have died during a write, so the terminating zero may be missing.
template <std::size_t kSize>
std::string load_text(const std::array<char, kSize>& field) {
  return {field.data(), strnlen(field.data(), kSize)};
}

std::uint64_t count_reached(std::uint64_t calls, std::uint64_t unreached_call) {
  return unreached_call > 0 ? unreached_call - 1 : calls;
}

}  // namespace

std::map<GroupId, std::uint64_t> Progress::calls_reached() const {
  auto reached = reached_in_other_groups;
  reached[group] = count_reached(calls, unreached_call);
  return reached;
}

struct alignas(64) StatusTable::Slot {
  // A value with one writer, which never waits for its readers.
  template <class Value>
  struct Seqlock {
    template <class Write>
    void publish(std::uint64_t new_number, Write write) {
      number = 0;
      write(value);
      number = new_number;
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

  using Call = Seqlock<std::array<char, 120>>;

  struct GroupRow {
    std::atomic<GroupId> id;
    std::atomic<std::uint64_t> calls;
    std::atomic<std::uint64_t> unreached_call;
  };

  GroupRow& row(GroupId group) { return rows.at(static_cast<std::size_t>(row_of(group))); }
  // All groups share recent_calls, so a call may replace another group's. Its tag tells them apart.
  static std::uint64_t tag(GroupId group, std::uint64_t number) {
    return number * (kMaxGroups + 1) + static_cast<std::uint64_t>(row_of(group));
  }
  Call& recent_call(std::uint64_t call_tag) {
    return recent_calls.at(call_tag % recent_calls.size());
  }

  std::atomic<GroupId> last_group;
  std::atomic<std::uint64_t> beats;
  std::atomic<std::int64_t> step;
  std::atomic<bool> waiting;
  std::atomic<bool> has_stack;
  std::atomic<bool> can_save;
  std::atomic<bool> displayed;
  std::atomic<StopOrder> order;
  std::atomic<std::uint64_t> saves_requested;
  std::atomic<std::uint64_t> saves_served;
  std::atomic<std::int64_t> saved_step;
  std::array<GroupRow, kMaxGroups> rows;
  alignas(64) std::array<Call, 64> recent_calls;  // A rank may queue many on its GPU.
  std::array<char, 4096> stack;
  Seqlock<TrainingProgress> training_progress;
  Seqlock<std::array<char, 512>> metrics;
};

StatusTable StatusTable::create(int slots) {
  FileDescriptor memory(memfd_create("progress", MFD_CLOEXEC));
  const auto bytes = static_cast<off_t>(slots) * off_t{sizeof(Slot)};
  if (!memory || ftruncate(memory.get(), bytes) != 0) throw status_table_error();
  return {std::move(memory), slots};
}

StatusTable StatusTable::open(FileDescriptor memory, int slots) {
  return {std::move(memory), slots};
}

StatusTable::StatusTable(FileDescriptor memory, int slots)
    : memory_(std::make_shared<FileDescriptor>(std::move(memory))) {
  const std::size_t bytes = static_cast<std::size_t>(slots) * sizeof(Slot);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_->get(), 0);
  if (start == MAP_FAILED) throw status_table_error();
  mapping_ = {start, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

StatusTable::Slot& StatusTable::at(int slot) const {
  return static_cast<Slot*>(mapping_.get())[slot];
}

std::uint64_t StatusTable::begin_call(int slot, GroupId group, std::string_view call) const {
  Slot& own = at(slot);
  Slot::GroupRow& row = own.row(group);
  const std::uint64_t number = row.calls + 1;
  const std::uint64_t tag = Slot::tag(group, number);
  own.recent_call(tag).publish(tag, [&](auto& text) { store_text(text, call); });
  row.calls = number;
  if (own.last_group == group && number > 1) return number;
  row.id = group;
  own.last_group = group;
  ++own.beats;  // Another group's count of calls may happen to equal the last one's.
  return number;
}

void StatusTable::set_unreached_call(int slot, GroupId group, std::uint64_t number) const {
  at(slot).row(group).unreached_call = number;
}

void StatusTable::set_waiting(int slot, bool waiting) const { at(slot).waiting = waiting; }
void StatusTable::set_step(int slot, std::int64_t step) const { at(slot).step = step; }
void StatusTable::beat(int slot) const { ++at(slot).beats; }

void StatusTable::publish_stack(int slot, std::string_view stack) const {
  store_text(at(slot).stack, stack);
  at(slot).has_stack = true;
}

void StatusTable::publish_training_progress(int slot, const TrainingProgress& progress) const {
  at(slot).training_progress.publish(at(slot).training_progress.number + 1,
                                     [&](TrainingProgress& stored) { stored = progress; });
}

void StatusTable::publish_metrics(int slot, std::string_view lines) const {
  at(slot).metrics.publish(at(slot).metrics.number + 1, [&](auto& text) {
    store_text(text, lines.substr(0, lines.rfind('\n', text.size() - 2) + 1));
  });
}

void StatusTable::set_displayed(int slot, bool displayed) const { at(slot).displayed = displayed; }
bool StatusTable::is_displayed(int slot) const { return at(slot).displayed; }
void StatusTable::set_stop_order(int slot, StopOrder order) const { at(slot).order = order; }
StopOrder StatusTable::stop_order(int slot) const { return at(slot).order; }
std::uint64_t StatusTable::request_save(int slot) const { return ++at(slot).saves_requested; }
std::uint64_t StatusTable::saves_requested(int slot) const { return at(slot).saves_requested; }

// The count is written last and read first, so the step is never older than the count.
void StatusTable::set_checkpoint_status(int slot, const CheckpointStatus& status) const {
  at(slot).can_save = status.possible;
  at(slot).saved_step = status.step;
  at(slot).saves_served = status.served;
}

CheckpointStatus StatusTable::checkpoint_status(int slot) const {
  return {
      .possible = at(slot).can_save, .served = at(slot).saves_served, .step = at(slot).saved_step};
}

Progress StatusTable::read(int slot) const {
  Slot& own = at(slot);
  const GroupId group = own.last_group;
  const std::uint64_t calls = own.row(group).calls;
  Progress progress{.calls = calls,
                    .last_call = call_at(slot, group, calls).value_or(""),
                    .waiting = own.waiting,
                    .step = own.step,
                    .beats = own.beats,
                    .unreached_call = own.row(group).unreached_call,
                    .group = group};
  for (const Slot::GroupRow& row : own.rows) {
    if (row.calls == 0 || row.id == group) continue;
    progress.reached_in_other_groups[row.id] = count_reached(row.calls, row.unreached_call);
  }
  return progress;
}

GroupId StatusTable::latest_group(int slot) const { return at(slot).last_group; }

std::optional<std::uint64_t> StatusTable::calls_in(int slot, GroupId group) const {
  const Slot::GroupRow& row = at(slot).row(group);
  return row.id == group ? std::optional(row.calls.load()) : std::nullopt;
}

std::optional<std::string> StatusTable::call_at(int slot, GroupId group,
                                                std::uint64_t number) const {
  const std::uint64_t tag = Slot::tag(group, number);
  const auto text = at(slot).recent_call(tag).read(tag);
  return text ? std::optional(load_text(*text)) : std::nullopt;
}

std::optional<TrainingProgress> StatusTable::training_progress(int slot) const {
  return at(slot).training_progress.read(at(slot).training_progress.number);
}

std::optional<std::string> StatusTable::metrics(int slot) const {
  const auto text = at(slot).metrics.read(at(slot).metrics.number);
  return text ? std::optional(load_text(*text)) : std::nullopt;
}

std::optional<std::string> StatusTable::take_stack(int slot) const {
  if (!at(slot).has_stack.exchange(false)) return std::nullopt;
  return load_text(at(slot).stack);
}

}  // namespace ddplaunch::proto
