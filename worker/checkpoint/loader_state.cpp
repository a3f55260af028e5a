#include <bit>

#include "worker/checkpoint/state.h"
#include "worker/data/loader.h"

namespace ddplaunch {
namespace {

class LoaderState final : public State {
 public:
  explicit LoaderState(LoaderPipeline& loader) : loader_(loader) {}

  void collect(const std::string& name, Entries& entries) const override {
    const auto add = [&](const char* field, std::int64_t value) {
      entries.push_back({name + field, tensor_of_number(value)});
    };
    const LoaderPosition position = loader_.position();
    add("/epoch", position.epoch);
    add("/passes_done", position.passes_done);
    add("/samples_done", position.samples_done);
    add("/samples", static_cast<std::int64_t>(position.samples));
    if (position.samples != loader_.first_samples()) {
      add("/first_samples", static_cast<std::int64_t>(loader_.first_samples()));
    }
    if (const auto seed = loader_.batching().shuffle_seed) {
      add("/shuffle_seed", std::bit_cast<std::int64_t>(*seed));
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    const auto read = [&](const char* field) {
      return load_plan.number<std::int64_t>(name + field).value_or(0);
    };
    const auto samples = static_cast<std::size_t>(read("/samples"));
    const LoaderPosition position{.epoch = read("/epoch"),
                                  .passes_done = read("/passes_done"),
                                  .samples_done = read("/samples_done"),
                                  .samples = samples};
    std::optional<std::uint64_t> seed;
    if (load_plan.has(name + "/shuffle_seed")) {
      seed = std::bit_cast<std::uint64_t>(read("/shuffle_seed"));
    }

    // The data may change between epochs. Within an epoch, a change would repeat and skip samples.
    // A dataset that changes during the run is checked later, when the pass starts.
    const Batching& now = loader_.batching();
    const bool changes = load_plan.number_if_any<std::int64_t>(name + "/first_samples") ||
                         now.samples != loader_.first_samples();
    const bool is_alike =
        (changes || samples == now.samples) && seed.has_value() == now.shuffle_seed.has_value();
    if (position.samples_done > 0 && !is_alike) {
      load_plan.add_problem(fmt::format(
          "'{}' is amid an epoch of {} {}samples in the checkpoint, and has {} {}samples here",
          name, samples, seed ? "shuffled " : "", now.samples,
          now.shuffle_seed ? "shuffled " : ""));
    }
    // The stored seed is used, because the trainer's seed may come from the clock.
    load_plan.then([this, position, seed = seed && now.shuffle_seed ? seed : now.shuffle_seed] {
      loader_.resume_at(position, seed);
    });
  }

 private:
  LoaderPipeline& loader_;
};

}  // namespace

StatePtr state_of(LoaderPipeline& loader) { return std::make_unique<LoaderState>(loader); }

}  // namespace ddplaunch
