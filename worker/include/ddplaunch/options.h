#pragma once

#include <ddplaunch/detail/loss_weight.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// Name the fields that you set, in order: ctx.backward(loss, {.weight = n, .sync = false}).
// New fields are only ever added at the end.
namespace ddplaunch {

class Context;

// A module that Context::replicate keeps equal on all ranks. The context owns it.
class Replica;

enum class Op : std::uint8_t { kSum, kMean, kMin, kMax };

enum class Buffers : std::uint8_t {
  kRank0,  // Every rank takes rank 0's after each backward that reduces.
  kLocal,  // They start as rank 0's, and then each rank keeps its own.
};

enum class Split : std::uint8_t {
  kNone,
  // ZeRO-2: each rank keeps a shard of the gradients and of the optimizer's state. The optimizer
  // must be one of ddplaunch's, and its step is collective.
  kState,
};

// What happens when training produces NaN or infinity.
enum class NonFinite : std::uint8_t {
  kStop,    // The job fails at the first step after which a weight is not finite.
  kSkip,    // As kStop, but a step whose gradients are not finite is skipped.
  kIgnore,  // Nothing is checked.
};

enum class Best : std::uint8_t { kMin, kMax };

// How the learning rate falls after its warm-up.
enum class Decay : std::uint8_t { kCosine, kLinear };

// The sizes of a mesh's axes, whose product is the world size. A 0 is chosen to fit. If both of the
// first two are 0, each node holds one replica.
struct MeshOptions {
  // How many copies there are of each shard.
  int replicate = 0;
  // How many ranks divide the state of Split::kState and the weights of Sharded blocks.
  int shard = 0;
  // How many ranks work on the same samples, each with a part of the parallel layers.
  int tensor = 1;
};

struct ReplicaOptions {
  // False leaves the module where you placed it, which may be on several devices.
  bool move = true;
  // Allows a loss that does not use all parameters. Each rank may use different ones.
  bool find_unused = false;
  // How buffers, such as BatchNorm's running statistics, are synchronized.
  Buffers buffers = Buffers::kRank0;
  // Larger buckets mean fewer collectives but less overlap with backward. Shared memory takes
  // at most 1 MiB.
  std::size_t bucket_bytes = std::size_t{25} << 20U;
  // step() periodically compares a checksum of the weights, and fails if the ranks differ.
  bool check_drift = true;
  Split split = Split::kNone;
  // Halves the bytes of float gradients on the wire, and rounds them to 8 bits of precision.
  bool exchange_bfloat16 = false;
  NonFinite non_finite = NonFinite::kStop;
  // Promises that every loss uses every trainable parameter, in the same way on all ranks. Backward
  // then needs no walk of the graph, and on GPUs it does not wait for the other ranks' hosts.
  bool static_graph = false;
  // Under autocast, Sharded blocks all-gather their matrices in its dtype. The shards stay float32.
  bool gather_16_bit = false;
};

// How the features of a ColumnParallelLinear's output, or a RowParallelLinear's input, are divided.
struct ParallelLinearOptions {
  // Each rank gets whole units of this many features, such as attention heads.
  std::int64_t multiple_of = 1;
  // The features are this many equal parts in a row, such as queries, keys and values. Each rank
  // gets its share of every part.
  std::int64_t fused = 1;
};

// The blocks are those that ddplaunch.export was given.
struct CompiledOptions {
  // Set it to &ctx for FSDP: each block then acts as a Sharded.
  Context* shard_blocks = nullptr;
  // Activation checkpointing: each block runs again in backward, as inside recompute().
  bool recompute_blocks = false;
};

struct BackwardOptions {
  // What the loss's sum was divided by: a number of samples or tokens, or the sum of their class
  // weights. 0 adds zeros, even if the loss is NaN. It may be a tensor with one value.
  detail::LossWeight weight = 1;
  // False accumulates on this rank, like DDP's no_sync(). The next call that syncs reduces the sum.
  bool sync = true;
  // If not empty, only these replicas get gradients.
  std::vector<std::reference_wrapper<Replica>> only{};
  bool retain_graph = false;
  // The loss is another term for samples that another accumulated call counts, as a GAN's loss on
  // fake samples is. Its gradient is added to that call's, and not averaged with it.
  bool extra_term = false;
};

struct WarmupOptions {
  std::int64_t warmup_steps = 0;
  // The step at which the decay ends, counted from the start of the warm-up. Required.
  std::int64_t total_steps = 0;
  Decay decay = Decay::kCosine;
  // The rate at which the decay ends and then stays, as a fraction of the peak.
  double final_fraction = 0;
};

struct LossScalerOptions {
  double initial_scale = 65536;
  // The scale doubles after this many steps in a row that were not skipped.
  std::int64_t growth_steps = 2000;
};

struct LoaderOptions {
  // The samples in one step, over all ranks. Required, and at least the world size.
  std::int64_t global_batch_size = 0;
  // A new order each epoch.
  bool shuffle = false;
  // Leaves out a last global batch that is not full.
  bool drop_last = false;
  // For the shuffle. The default is the latest Context::seed, or 0.
  std::optional<std::uint64_t> seed{};
  // Threads that read ahead, each from a copy of the dataset. 0 reads on the training thread.
  int workers = 0;
  // Never gives a rank an empty slice. A rank that has no samples gets copies of others, for which
  // Loader::slice_size() is 0. A short last batch goes to fewer ranks, so that each has two
  // samples.
  bool dummy_batches = false;
};

struct CheckpointOptions {
  // Context::step saves at each multiple of this. 0 means never.
  std::int64_t every_steps = 0;
  // Context::step also saves when this much time has passed since the last save. 0 means never.
  std::chrono::milliseconds interval{};
  // How many checkpoints to keep, besides the best. With 1, a damaged one has no fallback.
  int keep = 3;
  // For a run that only evaluates. It never saves, so another job may be training there.
  bool read_only = false;
  // Saves only a digest of each frozen parameter that has not changed. Load and freeze those before
  // restore(), which refuses other values than the run has started with.
  bool trained_only = false;
};

struct WeightsOptions {
  // Whether missing and unexpected keys are an error, or only reported.
  bool strict = true;
  // Reads only the keys that start with this prefix, such as "state_dict.", and removes it.
  std::string prefix{};
};

struct ExportOptions {
  // Writes a tied weight only under its first name, as safetensors.torch.load_model needs.
  bool tied_once = false;
};

}  // namespace ddplaunch
