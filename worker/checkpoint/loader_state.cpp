// The keys of a loader in a checkpoint.

#include "worker/checkpoint/state.h"
#include "worker/data/indexed_source.h"
#include "worker/data/loader.h"
#include "worker/data/stream_source.h"

namespace ddplaunch {
namespace {

// Release 0.3 has stored no such number, and has shuffled with a table at any size.
constexpr std::int64_t kShuffleVersion = 2;

struct LoaderKeyWriter {
  template <std::integral Integer>
  void number(const char* field, Integer value) const {
    entries.push_back({name + field, tensor_of_number(static_cast<std::int64_t>(value))});
  }
  void numbers(const char* field, const std::vector<std::int64_t>& values) const {
    entries.push_back({name + field, at::tensor(values, at::kLong)});
  }
  void position(const LoaderPosition& position) const {
    number("/epoch", position.epoch);
    number("/passes_done", position.passes_done);
    number("/samples_done", position.in_epoch.samples_done);
    if (const auto digest = position.in_epoch.order_digest) number("/order_digest", *digest);
  }

  const std::string& name;
  Entries& entries;
};

struct LoaderKeyReader {
  template <std::integral Integer = std::int64_t>
  Integer number(const char* field) const {
    return static_cast<Integer>(load_plan.number<std::int64_t>(name + field).value_or(0));
  }
  std::optional<std::uint64_t> number_if_any(const char* field) const {
    return load_plan.number_if_any<std::int64_t>(name + field);
  }
  std::vector<std::int64_t> numbers(const char* field) const {
    const StoredTensor* stored = load_plan.row(name + field, at::kLong);
    if (stored == nullptr) return {};
    const at::Tensor values = stored->read();
    const auto* first = values.const_data_ptr<std::int64_t>();
    return {first, first + values.numel()};
  }
  LoaderPosition position(const char* size_field) const {
    return {
        number("/epoch"),
        number("/passes_done"),
        {number("/samples_done"), number<std::size_t>(size_field), number_if_any("/order_digest")}};
  }

  const std::string& name;
  LoadPlan& load_plan;
};

class IndexedLoaderState final : public State {
 public:
  IndexedLoaderState(LoaderPipeline& loader, IndexedSource& source)
      : loader_(loader), source_(source) {}

  void collect(const std::string& name, Entries& entries) const override {
    const LoaderKeyWriter write{name, entries};
    const LoaderPosition position = loader_.position();
    const Batching& batching = source_.batching();
    write.position(position);
    write.number("/samples", position.in_epoch.samples);
    if (position.in_epoch.samples != source_.first_samples()) {
      write.number("/first_samples", source_.first_samples());
    }
    if (source_.uses_seed()) {
      write.number(batching.shuffle ? "/shuffle_seed" : "/seed", batching.seed);
    }
    if (batching.shuffle && !batching.always_uses_table) {
      write.number("/shuffle_version", kShuffleVersion);
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    const LoaderKeyReader read{name, load_plan};
    const LoaderPosition position = read.position("/samples");
    const std::size_t samples = position.in_epoch.samples;
    const auto shuffle_seed = read.number_if_any("/shuffle_seed");
    const auto other_seed = read.number_if_any("/seed");
    const auto version = read.number_if_any("/shuffle_version");

    // The data may change between epochs. Within an epoch, a change would repeat and skip samples.
    // A dataset that changes during the run is checked later, when the pass starts.
    const Batching& now = source_.batching();
    const bool changes =
        read.number_if_any("/first_samples") || now.samples != source_.first_samples();
    const bool is_alike =
        (changes || samples == now.samples) && shuffle_seed.has_value() == now.shuffle;
    if (position.in_epoch.samples_done > 0 && !is_alike) {
      load_plan.add_problem(fmt::format(
          "'{}' is amid an epoch of {} {}samples in the checkpoint, and has {} {}samples here",
          name, samples, shuffle_seed ? "shuffled " : "", now.samples,
          now.shuffle ? "shuffled " : ""));
    }
    if (version > kShuffleVersion) {
      load_plan.add_problem(fmt::format("'{}' was shuffled by a later release", name));
    }
    // The stored seed is used, because the trainer's seed may come from the clock.
    load_plan.then([this, position, seed = shuffle_seed.value_or(other_seed.value_or(now.seed)),
                    uses_table = shuffle_seed && !version && is_alike] {
      loader_.resume_at(position);
      source_.restore(seed, uses_table);
    });
  }

 private:
  LoaderPipeline& loader_;
  IndexedSource& source_;
};

class StreamLoaderState final : public State {
 public:
  StreamLoaderState(LoaderPipeline& loader, StreamSource& source)
      : loader_(loader), source_(source) {}

  void collect(const std::string& name, Entries& entries) const override {
    const LoaderKeyWriter write{name, entries};
    const LoaderPosition position = loader_.position();
    const StreamPosition& stream = *position.in_epoch.stream;
    const StreamSource::Saved& saved = source_.saved();
    std::vector<std::int64_t> cursors;
    append_cursors(stream.cursors, cursors);
    write.position(position);
    write.number("/shards", position.in_epoch.samples);
    write.number("/seed", saved.seed);
    write.number("/batch_size", stream.layout.batch_size);
    write.number("/window", stream.layout.window);
    write.number("/steps_done", stream.steps_done);
    write.number("/skipped_samples", stream.skipped_samples);
    write.numbers("/cursors", cursors);
    write.numbers("/lengths", saved.lengths);
    write.numbers("/skipped_shards", {saved.skipped_shards.begin(), saved.skipped_shards.end()});
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    const LoaderKeyReader read{name, load_plan};
    const std::size_t earlier_problems = load_plan.problems().size();
    LoaderPosition position = read.position("/shards");
    const auto cursors = cursors_in(read.numbers("/cursors"));
    position.in_epoch.stream = std::make_shared<StreamPosition>(
        StreamPosition{.layout = {.batch_size = read.number<std::size_t>("/batch_size"),
                                  .partitions = static_cast<int>(cursors.size()),
                                  .window = read.number<std::size_t>("/window")},
                       .steps_done = read.number("/steps_done"),
                       .cursors = cursors,
                       .skipped_samples = read.number("/skipped_samples")});
    const auto skipped = read.numbers("/skipped_shards");
    const StreamSource::Saved saved{.seed = read.number<std::uint64_t>("/seed"),
                                    .lengths = read.numbers("/lengths"),
                                    .skipped_shards = {skipped.begin(), skipped.end()}};
    if (load_plan.problems().size() > earlier_problems) return;
    if (const auto reason = source_.why_unresumable(position.in_epoch, saved); !reason.empty()) {
      load_plan.add_problem(fmt::format("'{}' is inside an epoch, and {}", name, reason));
    }
    load_plan.then([this, position, saved] {
      loader_.resume_at(position);
      source_.restore(position.in_epoch, saved);
    });
  }

 private:
  LoaderPipeline& loader_;
  StreamSource& source_;
};

}  // namespace

StatePtr state_of(LoaderPipeline& loader) {
  if (auto* stream = dynamic_cast<StreamSource*>(&loader.source())) {
    return std::make_unique<StreamLoaderState>(loader, *stream);
  }
  return std::make_unique<IndexedLoaderState>(loader,
                                              dynamic_cast<IndexedSource&>(loader.source()));
}

}  // namespace ddplaunch
