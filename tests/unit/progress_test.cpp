#include <gmock/gmock.h>

#include "launcher/report/progress_text.h"
#include "worker/metrics/pace.h"

namespace ddplaunch {
namespace {

using namespace std::chrono_literals;

// Steps of a second each, in epochs of ten batches of 32.
std::string after_steps(Pace& pace, int first, int last, std::optional<std::int64_t> epochs) {
  proto::TrainingProgress course;
  for (int step = first; step <= last; ++step) {
    pace.note_batch({.epoch = 99, .samples = 1000});  // A validation's.
    pace.note_batch({(step - 1) / 10, epochs, ((step - 1) % 10 + 1) / 10.0, 32});
    pace.note_backward();
    pace.note_backward();
    course = pace.on_step(step, Pace::Time() + step * 1s);
  }
  return plain_progress(course);
}

TEST(Pace, GoesByTheNearestEndThatItKnows) {
  Pace by_epochs(1000);
  EXPECT_EQ(after_steps(by_epochs, 1, 1, 20), "epoch 1/20  0%  step 1");
  EXPECT_EQ(after_steps(by_epochs, 2, 50, 20),
            "epoch 5/20  25%  step 50  32 samples/s  2m30s left");
  Pace by_limit(100);
  EXPECT_EQ(after_steps(by_limit, 1, 50, 20), "epoch 5/20  50%  step 50  32 samples/s  50s left");
  Pace endless({});
  EXPECT_EQ(after_steps(endless, 1, 15, {}),
            "epoch 2  50%  step 15  32 samples/s  5s left in the epoch");
}

TEST(Pace, CountsOnlyThisRunsStepsAfterARestore) {
  Pace pace({});
  after_steps(pace, 1, 3, 20);
  EXPECT_EQ(after_steps(pace, 141, 150, 20), "epoch 15/20  75%  step 150  32 samples/s  50s left");
}

TEST(Pace, CountsStepsWhereThereIsNoLoader) {
  Pace pace({});
  pace.on_step(1, Pace::Time());
  EXPECT_EQ(plain_progress(pace.on_step(2, Pace::Time() + 4s)), "step 2  0.25 steps/s");
  pace.set_total_steps(3000);
  EXPECT_EQ(plain_progress(pace.on_step(3, Pace::Time() + 8s)),
            "0%  step 3  0.25 steps/s  3h20m left");
}

TEST(LiveProgress, FitsEveryWidthAndKeepsWhatMattersMost) {
  const proto::TrainingProgress course{1200, 2, 10, 0.25, 190, false, 5120, 40};
  const auto at = [&](int columns) {
    return live_progress(course, "accuracy 0.5\nloss 1.25\n", {.columns = columns});
  };
  for (int columns = 1; columns < 200; ++columns) EXPECT_LT(std::ssize(at(columns)), columns);
  EXPECT_EQ(at(30), "epoch 3/10  25%  3m10s left");
  EXPECT_EQ(at(100),
            "epoch 3/10  [==        ]  25%  step 1200  5120 samples/s  3m10s left  accuracy 0.5  "
            "loss 1.25");
  EXPECT_EQ(live_progress({.step = 1}, "損失 1\n", {.columns = 15}), "step 1  損失 1");
  EXPECT_EQ(live_progress({.step = 1}, "損失 1\n", {.columns = 14}), "step 1");
}

}  // namespace
}  // namespace ddplaunch
