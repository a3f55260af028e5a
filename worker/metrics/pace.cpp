#include "worker/metrics/pace.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

constexpr std::chrono::seconds kRateWindow(3);

double in_seconds(std::chrono::duration<double> duration) { return duration.count(); }

}  // namespace

void Pace::note_backward() {
  if (!handed_out_) return;
  samples_ += handed_out_->samples;
  trained_on_ = std::exchange(handed_out_, std::nullopt);
}

proto::TrainingProgress Pace::on_step(std::int64_t step, Time now) {
  const BatchPlace place = trained_on_.value_or(BatchPlace());
  const Mark mark{now, step, samples_, static_cast<double>(place.epoch) + place.epoch_done};
  // A restore, or a second loader, takes the run back.
  if (!latest_ || step != latest_->step + 1 || mark.epochs_done < latest_->epochs_done) {
    first_ = older_ = newer_ = mark;
  }
  latest_ = mark;
  if (now - newer_.time >= kRateWindow) older_ = std::exchange(newer_, mark);

  proto::TrainingProgress course{.step = step, .epochs = place.epochs};
  if (trained_on_) course.epoch = place.epoch;
  if (const double seconds = in_seconds(now - older_.time); seconds > 0) {
    course.steps_per_second = static_cast<double>(step - older_.step) / seconds;
    if (samples_ > older_.samples) {
      course.samples_per_second = static_cast<double>(samples_ - older_.samples) / seconds;
    }
  }
  estimate_end(course, mark);
  return course;
}

void Pace::estimate_end(proto::TrainingProgress& course, const Mark& now) const {
  const auto offer = [&](double fraction, double gained, double left) {
    if (course.fraction > fraction) return;  // The nearer end counts.
    course.fraction = std::min(fraction, 1.0);
    course.seconds_left.reset();
    if (gained > 0) {
      course.seconds_left = std::max(left, 0.0) * in_seconds(now.time - first_.time) / gained;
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
  } else if (!course.fraction) {
    course.is_of_epoch = true;
    offer(trained_on_->epoch_done, gained, 1 - trained_on_->epoch_done);
  }
}

}  // namespace ddplaunch
