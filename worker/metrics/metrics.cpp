#include "worker/metrics/metrics.h"

#include <ATen/ATen.h>

#include <cstdio>
#include <utility>

#include "worker/comm/collectives.h"
#include "worker/metrics/report.h"

namespace ddplaunch {

Metrics::Metrics(const Group& group, std::optional<int> every_steps)
    : group_(group), every_steps_(every_steps), due_step_(every_steps.value_or(1)) {}

Metrics::Series& Metrics::series(std::string_view name) {
  const auto found = series_.find(name);
  return found != series_.end() ? found->second : series_[std::string(name)];
}

void Metrics::log(std::string_view name, double value) {
  Series& logged = series(name);
  logged.host_sum += value;
  ++logged.count;
}

void Metrics::log(std::string_view name, const at::Tensor& value) {
  if (!value.defined() || value.numel() != 1) {
    throw Error("ctx.log got {} values for '{}'. Reduce them to one, with mean().", value.numel(),
                name);
  }
  if (left_out_.defined() && value.is_alias_of(left_out_)) return;
  if (value.is_cpu()) {
    log(name, value.item<double>());
    return;
  }
  Series& logged = series(name);
  const at::Tensor term = value.detach().reshape({}).to(at::kDouble, false, /*copy=*/true);
  logged.device_sum = logged.device_sum.defined() ? logged.device_sum + term : term;
  ++logged.count;
}

void Metrics::leave_out(const at::Tensor& loss) {
  left_out_ = loss.defined() ? loss.detach() : loss;
}

void Metrics::on_step(std::int64_t step) {
  if (step < due_step_) return;
  const std::vector<std::string> means = all_gather(group_, take_means());
  if (group_.rank() == 0) print(step, means);
  if (every_steps_) {
    due_step_ = step + *every_steps_;
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  std::vector<std::int64_t> due{next_report_step(step, step - std::exchange(last_step_, step),
                                                 now - std::exchange(last_time_, now))};
  all_reduce(group_, due, Op::kMin,
             "ctx.step");  // Each rank has its own clock, and they must agree.
  due_step_ = due[0];
}

void Metrics::resume_at(std::int64_t step) {
  const int every = every_steps_.value_or(1);
  due_step_ = (step / every + 1) * every;
  last_step_ = step;
  last_time_ = std::chrono::steady_clock::now();
}

std::string Metrics::take_means() {
  Means means;
  for (const auto& [name, logged] : std::exchange(series_, {})) {
    const double on_device = logged.device_sum.defined() ? logged.device_sum.item<double>() : 0;
    means[name] = (logged.host_sum + on_device) / static_cast<double>(logged.count);
  }
  return encode_means(means);
}

void Metrics::print(std::int64_t step, const std::vector<std::string>& means_of_ranks) {
  if (const auto line = format_report(step, means_of_ranks)) std::puts(line->c_str());
}

}  // namespace ddplaunch
