#include "worker/metrics/metric_files.h"

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <chrono>
#include <cmath>
#include <utility>

#include "common/error.h"
#include "common/log.h"
#include "worker/metrics/tensorboard.h"

namespace ddplaunch {
namespace {

namespace json = boost::json;

// One name that is not UTF-8 would have readers refuse the whole file.
std::string as_utf8(const std::string& name) {
  boost::system::error_code not_utf8;
  json::parse(json::serialize(json::string_view(name)), not_utf8);
  return not_utf8 ? fmt::format("{:?}", name) : name;
}

// JSON has no number for these, and most languages read them from this text.
json::value as_json(double mean) {
  if (std::isnan(mean)) return "NaN";
  if (std::isinf(mean)) return mean > 0 ? "Infinity" : "-Infinity";
  return mean;
}

bool ends_in_mid_line(const std::filesystem::path& path) {
  char last = '\n';
  std::ifstream(path).seekg(-1, std::ios::end).get(last);
  return last != '\n';
}

}  // namespace

void MetricFiles::resume_at(std::int64_t step) {
  first_step_ = step + 1;
  if (events_.is_open()) events_.close();
}

void MetricFiles::open(double time) {
  std::error_code shown_by_the_write;
  create_directories(directory_, shown_by_the_write);
  if (!lines_.is_open()) {
    const auto path = directory_ / "metrics.jsonl";
    lines_.open(path, std::ios::app);
    if (ends_in_mid_line(path)) lines_ << '\n';
  }
  // TensorBoard reads files in the order of their names, and a restart takes under a second.
  events_.open(directory_ / fmt::format("events.out.tfevents.{:.6f}.{}", time, host_name()));
  events_ << tensorboard::file_head(time, first_step_);
}

void MetricFiles::add(std::int64_t step, const Means& means) {
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  if (!events_.is_open()) open(time.count());
  Means named;
  json::object values;
  for (const auto& [name, mean] : means) named[as_utf8(name)] = mean;
  for (const auto& [name, mean] : named) values[name] = as_json(mean);
  const json::object line{{"version", 1},
                          {"time_ms", duration_cast<std::chrono::milliseconds>(time).count()},
                          {"run", as_utf8(run_id_)},
                          {"attempt", attempt_},
                          {"step", step},
                          {"metrics", std::move(values)}};
  lines_ << json::serialize(line) + '\n' << std::flush;
  events_ << tensorboard::scalars(time.count(), step, named) << std::flush;
  if ((lines_ && events_) || std::exchange(has_warned_, true)) return;
  log_warning(fmt::format("cannot write metrics in {}: {}. The job goes on without them.",
                          directory_.string(), errno_text()));
}

}  // namespace ddplaunch
