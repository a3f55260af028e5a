#include <bit>

#include "worker/checkpoint/state.h"
#include "worker/data/sliced_stream.h"

namespace ddplaunch {
namespace {

class LoaderState final : public State {
 public:
  explicit LoaderState(ResumableStream& loader) : loader_(loader) {}

  void collect(const std::string& name, Entries& entries) const override {
    const auto add = [&](const char* field, std::int64_t value) {
      entries.push_back({name + field, tensor_of_number(value)});
    };
    const StreamPosition position = loader_.position();
    add("/epoch", position.epoch);
    add("/passes_done", position.passes_done);
    add("/samples_done", position.samples_done);
    add("/samples", static_cast<std::int64_t>(loader_.batching().samples));
    if (const auto seed = loader_.batching().shuffle_seed) {
      add("/shuffle_seed", std::bit_cast<std::int64_t>(*seed));
    }
  }

  void plan(const std::string& name, Restoration& restoration) const override {
    const auto read = [&](const char* field) {
      return restoration.number<std::int64_t>(name + field).value_or(0);
    };
    const StreamPosition position{.epoch = read("/epoch"),
                                  .passes_done = read("/passes_done"),
                                  .samples_done = read("/samples_done")};
    const auto samples = static_cast<std::size_t>(read("/samples"));
    std::optional<std::uint64_t> seed;
    if (restoration.has(name + "/shuffle_seed")) {
      seed = std::bit_cast<std::uint64_t>(read("/shuffle_seed"));
    }

    // Between epochs the data may change. Within one, samples would be repeated and skipped.
    const Batching& now = loader_.batching();
    const bool is_alike =
        samples == now.samples && seed.has_value() == now.shuffle_seed.has_value();
    if (position.samples_done > 0 && !is_alike) {
      restoration.object(fmt::format(
          "'{}' is amid an epoch of {} {}samples in the checkpoint, and has {} {}samples here",
          name, samples, seed ? "shuffled " : "", now.samples,
          now.shuffle_seed ? "shuffled " : ""));
    }
    // The stored seed wins, since the trainer's may come from the clock.
    restoration.then([this, position, seed = seed && now.shuffle_seed ? seed : now.shuffle_seed] {
      loader_.resume_at(position, seed);
    });
  }

 private:
  ResumableStream& loader_;
};

}  // namespace

StatePtr state_of(ResumableStream& loader) { return std::make_unique<LoaderState>(loader); }

}  // namespace ddplaunch
