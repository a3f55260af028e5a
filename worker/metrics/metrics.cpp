#include "worker/metrics/metrics.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <utility>

#include "worker/comm/collectives.h"
#include "worker/device/transfers.h"

namespace ddplaunch {
namespace {

// While the launcher displays its live line, a printed line now and then shows the trend.
constexpr std::chrono::seconds kLineIntervalWhileDisplayed(30);
constexpr std::size_t kMaxDisplayed = 32;
constexpr std::size_t kMaxLeftOut = 16;  // A step may have several losses, as a GAN's has.

void require_one_value(std::string_view name, const at::Tensor& tensor) {
  if (tensor.defined() && tensor.numel() == 1) return;
  throw Error("ctx.log got {} values for '{}'. Reduce them to one, with mean().", tensor.numel(),
              name);
}

}  // namespace

Metrics::Metrics(const ProcessGroup& group, const StatusReporter& status, const RankInfo& info,
                 const Settings& settings)
    : group_(group),
      status_(status),
      every_steps_(settings.log_every_steps),
      due_step_(every_steps_.value_or(1)) {
  if (info.rank != 0 || settings.log_dir.empty()) return;
  files_.emplace(std::filesystem::absolute(settings.log_dir), info,
                 find_variable(process_environment(), kRunIdVariable).value_or("none"));
}

Metrics::Series* Metrics::count(std::string_view name, std::optional<double> weight) {
  if (weight && (!std::isfinite(*weight) || *weight < 0)) {
    throw Error("ctx.log's weight for '{}' is {}. Give a number from 0 up.", name, *weight);
  }
  if (weight == 0) return nullptr;
  const auto found = series_.find(name);
  Series& logged = found != series_.end() ? found->second : series_[std::string(name)];
  logged.weight += weight.value_or(1);
  logged.is_weighted = logged.is_weighted || weight;
  return &logged;
}

void Metrics::log(std::string_view name, double value, std::optional<double> weight) {
  if (Series* logged = count(name, weight)) logged->host_sum += value * weight.value_or(1);
}

void Metrics::log(std::string_view name, const at::Tensor& value, std::optional<double> weight) {
  require_one_value(name, value);
  const auto is_logged = [&](const at::Tensor& loss) { return value.is_alias_of(loss); };
  if (!weight && std::ranges::any_of(left_out_, is_logged)) return;
  if (value.is_cpu()) {
    log(name, value.item<double>(), weight);
    return;
  }
  Series* logged = count(name, weight);
  if (logged == nullptr) return;
  at::Tensor& sum = logged->device_sum;
  if (!sum.defined()) sum = at::zeros({}, value.options().dtype(at::kDouble));
  sum = sum.add(value.detach().reshape({}), weight.value_or(1));
}

void Metrics::log(std::string_view name, const at::Tensor& value, const at::Tensor& weight) {
  require_one_value(name, value);
  require_one_value(name, weight);
  if (weight.is_cpu()) {
    log(name, value, weight.item<double>());
    return;
  }
  Series& logged = series_[std::string(name)];
  logged.is_weighted = true;
  const at::Tensor factor = weight.detach().reshape({}).to(at::kDouble, false, /*copy=*/true);
  const at::Tensor term = (factor * value.detach().reshape({})).masked_fill_(factor == 0, 0);
  logged.device_sum = logged.device_sum.defined() ? logged.device_sum + term : term;
  logged.device_weight = logged.device_weight.defined() ? logged.device_weight + factor : factor;
}

void Metrics::on_backward(const at::Tensor& loss, bool has_samples) {
  if (!loss.defined()) return;
  std::erase_if(left_out_, [&](const at::Tensor& earlier) { return loss.is_alias_of(earlier); });
  if (has_samples) return;
  if (left_out_.size() == kMaxLeftOut) left_out_.pop_front();
  left_out_.push_back(loss.detach());
}

void Metrics::on_step(std::int64_t step) {
  if (step < due_step_) return;
  report(step, merge_means(all_gather_object(group_, take_means())));
  if (every_steps_) {
    due_step_ = step + *every_steps_;
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  std::vector<std::int64_t> due{next_report_step(step, step - std::exchange(last_step_, step),
                                                 now - std::exchange(last_time_, now))};
  // The ranks' clocks differ, but the ranks must agree.
  all_reduce(group_, due, Op::kMin, "ctx.step");
  due_step_ = due[0];
}

void Metrics::resume_at(std::int64_t step) {
  const int every = every_steps_.value_or(1);
  due_step_ = (step / every + 1) * every;
  if (files_) files_->resume_at(step);
  last_step_ = step;
  last_time_ = std::chrono::steady_clock::now();
}

WeightedMeans Metrics::take_means() {
  WeightedMeans means;
  for (const auto& [name, logged] : std::exchange(series_, {})) {
    const auto read = [](const at::Tensor& sum) { return sum.defined() ? read_number(sum) : 0; };
    const double weight = logged.weight + read(logged.device_weight);
    if (weight == 0) continue;
    means[name] = {(logged.host_sum + read(logged.device_sum)) / weight,
                   logged.is_weighted ? weight : 1};
  }
  return means;
}

void Metrics::report(std::int64_t step, const Means& means) {
  if (means.empty()) return;
  // A metric that is logged once in an epoch stays displayed in between.
  if (latest_.size() > kMaxDisplayed) latest_.clear();
  for (const auto& [name, mean] : means) latest_[name] = mean;
  status_.publish_metrics(fmt::format("{}\n", fmt::join(describe_means(latest_), "\n")));
  if (group_.rank() != 0) return;
  if (files_) files_->add(step, means);
  unprinted_ = format_report(step, means);
  const bool is_displayed = status_.is_displayed() && isatty(STDOUT_FILENO) != 0;
  if (every_steps_ || !is_displayed ||
      std::chrono::steady_clock::now() - last_print_ >= kLineIntervalWhileDisplayed) {
    print();
  }
}

void Metrics::print() {
  if (const auto line = std::exchange(unprinted_, std::nullopt)) std::puts(line->c_str());
  last_print_ = std::chrono::steady_clock::now();
}

void Metrics::finish(std::int64_t step, const std::vector<WeightedMeans>& means_of_ranks) {
  report(step, merge_means(means_of_ranks));
  print();
}

}  // namespace ddplaunch
