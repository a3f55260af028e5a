#pragma once

#include "tests/integration/on_every_rank/shared_dir.h"

// Each step's global batch, flattened.
using Steps = std::vector<std::vector<double>>;

// Collective.
template <class Loader>
std::vector<double> global_batch(const Loader& loader, const torch::Tensor& own) {
  EXPECT_EQ(own.device(), ctx().device());
  const auto real = own.narrow(0, 0, loader.slice_size()).flatten().cpu().to(torch::kDouble);
  const auto all = torch::cat(ctx().all_gather(real));
  return {all.template const_data_ptr<double>(),
          all.template const_data_ptr<double>() + all.numel()};
}

// Collective. The `data` of the batches that remain in `epochs`.
template <class Loader>
Steps steps_of(Loader&& loader, std::int64_t epochs = 1) {
  Steps steps;
  for ([[maybe_unused]] const auto epoch : loader.epochs(epochs)) {
    for (auto& batch : loader) steps.push_back(global_batch(loader, batch.data));
  }
  return steps;
}

inline std::vector<double> sorted_values(const Steps& steps) {
  std::vector<double> all;
  for (const auto& step : steps) all.insert(all.end(), step.begin(), step.end());
  std::ranges::sort(all);
  return all;
}

// Collective. Takes `count` batches and saves.
template <class Loader>
void save_after(Loader&& loader, std::size_t count, const SharedDir& dir) {
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("loader", loader);
  for (std::size_t taken = 0;;) {
    for ([[maybe_unused]] auto& batch : loader) {
      loader.slice_size();
      if (++taken < count) continue;
      checkpoints.save();
      checkpoints.wait();
      return;
    }
  }
}

template <class Loader>
Steps steps_after_restore(Loader&& loader, const std::filesystem::path& directory,
                          std::int64_t epochs = 1) {
  auto checkpoints = ctx().checkpoints(directory, {.read_only = true});
  EXPECT_TRUE(checkpoints.track("loader", loader).restore());
  return steps_of(loader, epochs);
}

// Collective. `make` takes a number of workers. Returns two epochs, which neither that number nor a
// resume may change.
template <class Make>
Steps expect_repeatable(const Make& make) {
  const Steps whole = steps_of(make(0), 2);
  EXPECT_EQ(steps_of(make(3), 2), whole);
  const auto first_epoch = std::ssize(steps_of(make(1)));
  for (const std::int64_t taken : {std::int64_t{1}, first_epoch, first_epoch + 2}) {
    const SharedDir dir;
    save_after(make(2), taken, dir);
    EXPECT_EQ(steps_after_restore(make(1), dir.path(), 2),
              Steps(whole.begin() + taken, whole.end()));
  }
  return whole;
}
