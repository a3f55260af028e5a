#include "worker/metrics/throughput.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

constexpr std::chrono::seconds kRateWindow(3);

double in_seconds(std::chrono::duration<double> duration) { return duration.count(); }

}  // namespace

void Throughput::on_backward() {
  if (!returned_) return;
  samples_ += returned_->samples;
  trained_on_ = std::exchange(returned_, std::nullopt);
}

proto::TrainingProgress Throughput::on_step(std::int64_t step, Time now) {
  const BatchPosition position = trained_on_.value_or(BatchPosition());
  const Sample sample{now, step, samples_,
                      static_cast<double>(position.epoch) + position.epoch_done};
  // After a restore, or with a second loader, the run appears to go backwards.
  if (!latest_ || step != latest_->step + 1 || sample.epochs_done < latest_->epochs_done) {
    first_ = older_ = newer_ = sample;
  }
  latest_ = sample;
  if (now - newer_.time >= kRateWindow) older_ = std::exchange(newer_, sample);

  proto::TrainingProgress progress{.step = step, .epochs = position.epochs};
  if (trained_on_) progress.epoch = position.epoch;
  if (const double seconds = in_seconds(now - older_.time); seconds > 0) {
    progress.steps_per_second = static_cast<double>(step - older_.step) / seconds;
    if (samples_ > older_.samples) {
      progress.samples_per_second = static_cast<double>(samples_ - older_.samples) / seconds;
    }
  }
  estimate_end(progress, sample);
  return progress;
}

void Throughput::estimate_end(proto::TrainingProgress& progress, const Sample& now) const {
  const auto offer = [&](double fraction, double gained, double left) {
    if (progress.fraction > fraction) return;  // The nearer end counts.
    progress.fraction = std::min(fraction, 1.0);
    progress.seconds_left.reset();
    if (gained > 0) {
      progress.seconds_left = std::max(left, 0.0) * in_seconds(now.time - first_.time) / gained;
    }
  };
  for (const auto& limit : {max_steps_, total_steps_}) {
    if (!limit) continue;
    const auto step = static_cast<double>(now.step);
    const auto end = static_cast<double>(*limit);
    offer(step / end, static_cast<double>(now.step - first_.step), end - step);
  }
  if (!trained_on_) return;
  const double gained = now.epochs_done - first_.epochs_done;
  if (trained_on_->epochs) {
    const auto end = static_cast<double>(*trained_on_->epochs);
    offer(now.epochs_done / end, gained, end - now.epochs_done);
  } else if (!progress.fraction) {
    progress.is_of_epoch = true;
    offer(trained_on_->epoch_done, gained, 1 - trained_on_->epoch_done);
  }
}

}  // namespace ddplaunch
