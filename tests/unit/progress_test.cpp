#include <gmock/gmock.h>

#include "launcher/report/job_text.h"
#include "worker/metrics/throughput.h"

namespace ddplaunch {
namespace {

using namespace std::chrono_literals;

// Steps of a second each, in epochs of ten batches of 32.
std::string after_steps(Throughput& throughput, int first, int last,
                        std::optional<std::int64_t> epochs) {
  proto::TrainingProgress progress;
  for (int step = first; step <= last; ++step) {
    throughput.on_batch({.epoch = 99, .samples = 1000});  // A validation's.
    throughput.on_batch({(step - 1) / 10, epochs, ((step - 1) % 10 + 1) / 10.0, 32});
    throughput.on_backward();
    throughput.on_backward();
    progress = throughput.on_step(step, Throughput::Time() + step * 1s);
  }
  return plain_progress(progress);
}

TEST(Throughput, GoesByTheNearestEndThatItKnows) {
  Throughput by_epochs(1000);
  EXPECT_EQ(after_steps(by_epochs, 1, 1, 20), "epoch 1/20  0%  step 1");
  EXPECT_EQ(after_steps(by_epochs, 2, 50, 20),
            "epoch 5/20  25%  step 50  32 samples/s  2m30s left");
  Throughput by_limit(100);
  EXPECT_EQ(after_steps(by_limit, 1, 50, 20), "epoch 5/20  50%  step 50  32 samples/s  50s left");
  Throughput endless({});
  EXPECT_EQ(after_steps(endless, 1, 15, {}),
            "epoch 2  50%  step 15  32 samples/s  5s left in the epoch");
}

TEST(Throughput, CountsOnlyThisRunsStepsAfterARestore) {
  Throughput throughput({});
  after_steps(throughput, 1, 3, 20);
  EXPECT_EQ(after_steps(throughput, 141, 150, 20),
            "epoch 15/20  75%  step 150  32 samples/s  50s left");
}

TEST(Throughput, CountsStepsWhereThereIsNoLoader) {
  Throughput throughput({});
  throughput.on_step(1, Throughput::Time());
  EXPECT_EQ(plain_progress(throughput.on_step(2, Throughput::Time() + 4s)), "step 2  0.25 steps/s");
  throughput.set_total_steps(3000);
  EXPECT_EQ(plain_progress(throughput.on_step(3, Throughput::Time() + 8s)),
            "0%  step 3  0.25 steps/s  3h20m left");
}

TEST(LiveProgress, FitsEveryWidthAndKeepsWhatMattersMost) {
  const proto::TrainingProgress progress{1200, 2, 10, 0.25, 190, false, 5120, 40};
  const auto at = [&](int columns) {
    return live_progress(progress, "accuracy 0.5\nloss 1.25\n", {.columns = columns});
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
