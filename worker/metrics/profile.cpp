#include "worker/metrics/profile.h"

#include <ATen/ATen.h>

#include <boost/json/object.hpp>
#include <boost/json/value.hpp>
#include <chrono>
#include <fstream>
#include <set>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/compat/profiler.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// The first steps allocate, and lay out the buckets.
constexpr std::int64_t kStepsToWarmUp = 3;
// Rows of the timeline. LibTorch numbers its threads from 1.
constexpr std::uint64_t kRowOfSteps = 0;
constexpr std::uint64_t kFirstRowOfStreams = 1'000'000;

std::uint64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// One rank's part of a file in the Trace Event Format, with a comma before each event.
class Timeline {
 public:
  Timeline(int rank, std::uint64_t origin_ns) : rank_(rank), origin_ns_(origin_ns) {
    label("process_name", 0, fmt::format("rank {} on {}", rank, host_name()));
  }

  void add(const std::string& name, std::uint64_t row, const std::string& row_name,
           std::uint64_t start_ns, std::uint64_t duration_ns) {
    if (rows_.insert(row).second) label("thread_name", row, row_name);
    const auto start = static_cast<double>(static_cast<std::int64_t>(start_ns - origin_ns_));
    add_event(row, {{"ph", "X"},
                    {"name", name},
                    {"ts", start / 1e3},
                    {"dur", static_cast<double>(duration_ns) / 1e3}});
  }

  const std::string& text() const { return text_; }

 private:
  // Perfetto needs thread ids that are unique across processes, and treats process 0 as idle.
  void add_event(std::uint64_t row, boost::json::object event) {
    const std::size_t next = static_cast<std::size_t>(rank_ + 1) * 100'000 + numbers_.size();
    event["pid"] = rank_ + 1;
    event["tid"] = numbers_.try_emplace(row, next).first->second;
    text_ += ',' + proto::valid_json(event) + '\n';
  }

  void label(const char* kind, std::uint64_t row, const std::string& name) {
    add_event(row, {{"ph", "M"}, {"name", kind}, {"args", {{"name", name}}}});
  }

  int rank_;
  std::uint64_t origin_ns_;
  std::set<std::uint64_t> rows_;
  std::map<std::uint64_t, std::size_t> numbers_;
  std::string text_;
};

}  // namespace

Profile::Profile(const ProcessGroup& group, const Settings& settings)
    : group_(group), wanted_(settings.profile) {
  if (wanted_) {
    directory_ = std::filesystem::absolute(settings.log_dir.empty() ? "." : settings.log_dir);
  }
}

void Profile::on_step(std::int64_t step) {
  if (!wanted_) return;
  if (!wanted_->first && steps_seen_++ == kStepsToWarmUp) wanted_->first = step + 1;
  const std::int64_t first = wanted_->first.value_or(step + 2);
  const bool is_next_wanted = step + 1 >= first && step + 1 < first + wanted_->count;
  if (boundaries_.empty()) {
    if (is_next_wanted) start(step);
    return;
  }
  boundaries_.push_back({step, wall_clock_ns()});
  if (!is_next_wanted) stop_and_write();
}

void Profile::finish() {
  if (!boundaries_.empty()) stop_and_write();
  if (wanted_ && group_.rank() == 0) {
    log_warning("there is no profile, as this run did not come to the steps that --profile names.");
  }
}

void Profile::start(std::int64_t step) {
  std::set activities{ActivityType::CPU};
  if (group_.device().is_cuda()) activities.insert(ActivityType::CUDA);
  const ProfilerConfig config(ProfilerState::KINETO);
  kineto::prepareProfiler(config, activities);
  barrier(group_);  // Ranks take different times to prepare, which would show as a wait.
  kineto::enableProfiler(config, activities);
  thread_ = std::this_thread::get_id();
  boundaries_.push_back({step, wall_clock_ns()});
}

std::string Profile::take_events() const {
  if (thread_ != std::this_thread::get_id()) {
    throw Error(kExitUsage,
                "LibTorch's profiler follows one thread, but the steps that --profile names were "
                "taken by several. Name steps that one thread takes.");
  }
  for (const c10::Device device : group_.devices()) synchronize(device);
  const auto result = kineto::disableProfiler();
  std::vector<std::int64_t> origin{static_cast<std::int64_t>(boundaries_[0].time_ns)};
  all_reduce(group_, origin, Op::kMin, "--profile");
  // A little early, as the profiler has started before the first step.
  Timeline timeline(group_.rank(), static_cast<std::uint64_t>(origin[0]) - 1'000'000);
  for (std::size_t index = 1; index < boundaries_.size(); ++index) {
    const std::uint64_t start_ns = boundaries_[index - 1].time_ns;
    timeline.add(fmt::format("step {}", boundaries_[index].step), kRowOfSteps, "steps", start_ns,
                 boundaries_[index].time_ns - start_ns);
  }
  for (const auto& event : result->events()) {
    const bool on_host = event.deviceType() == c10::kCPU;
    const auto number = on_host ? event.startThreadId() : event.deviceResourceId();
    timeline.add(event.name(), number + (on_host ? 1 : kFirstRowOfStreams),
                 fmt::format("{} {}", on_host ? "thread" : "GPU stream", number), event.startNs(),
                 event.durationNs());
  }
  return timeline.text();
}

void Profile::stop_and_write() {
  const std::string own = take_events();
  const std::int64_t first = boundaries_.size() > 1 ? boundaries_[1].step : boundaries_[0].step + 1;
  const auto path = (directory_ / fmt::format("profile-{}-{}.json", first,
                                              std::max(first, boundaries_.back().step)))
                        .lexically_normal();
  wanted_.reset();
  boundaries_.clear();
  std::ofstream file;
  if (group_.rank() == 0) {
    std::error_code shown_by_the_write;
    create_directories(directory_, shown_by_the_write);
    file.open(path);
    file << R"({"traceEvents":[)" << std::string_view(own).substr(1);
  }
  // One at a time, so that no rank holds them all.
  for (int rank = 1; rank < group_.size(); ++rank) {
    file << broadcast(group_, own, rank, "--profile");
  }
  if (group_.rank() != 0) return;
  if (file << "]}\n" << std::flush) {
    log_info(fmt::format("the profile is in {}. Open it in Perfetto.", path.string()));
  } else {
    log_warning(fmt::format("cannot write {}: {}.", path.string(), errno_text()));
  }
}

}  // namespace ddplaunch
