#include "worker/parallel/reducer.h"

#include <c10/util/strides.h>

#include <algorithm>

#include "worker/comm/collectives.h"
#include "worker/compat/autograd.h"
#include "worker/compat/c10d.h"
#include "worker/compat/tensors.h"
#include "worker/model/model.h"

namespace ddplaunch {
namespace {

// As in PyTorch's DDP, the first bucket is small so that communication starts early.
constexpr std::size_t kFirstBucketBytes = std::size_t{1} << 20U;
// Each reduce-scatter holds a full bucket, so more at once would undo ZeRO's saving of memory.
constexpr std::size_t kMaxReduceScatters = 2;

// Views `values` with the strides that autograd gives to the parameter's gradient.
at::Tensor laid_out_like(const at::Tensor& values, const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense()
             ? values.as_strided(parameter.sizes(), parameter.strides())
             : values.as_strided(parameter.sizes(), c10::contiguous_strides(parameter.sizes()));
}

// The gradient's values in the parameter's memory order, which is equal on all ranks.
at::Tensor flatten_like(const at::Tensor& gradient, const at::Tensor& parameter) {
  if (parameter.is_non_overlapping_and_dense() && has_same_layout(gradient, parameter)) {
    return gradient.as_strided({gradient.numel()}, {1});
  }
  at::Tensor values = at::empty({parameter.numel()}, parameter.options());
  laid_out_like(values, parameter).copy_(gradient.to_dense());
  return values;
}

}  // namespace

void BucketQueue::clear() {
  buckets_.clear();
  started_ = nodes_run_ = 0;
}

std::size_t BucketQueue::expect(std::size_t place) {
  buckets_.push_back({place});
  return buckets_.size() - 1;
}

void BucketQueue::submit(std::size_t bucket, std::function<void()> start) {
  const std::scoped_lock lock(mutex_);
  buckets_.at(bucket).start = std::move(start);
  start_those_due();
}

void BucketQueue::require_none_is_late() {
  const std::scoped_lock lock(mutex_);
  if (all_have_started() || buckets_[started_].place > nodes_run_) return;
  throw Error(
      "a gradient is not ready when its graph says that it is, so the ranks cannot agree on the "
      "order of their collectives. Run the whole forward on one thread.");
}

void BucketQueue::count_node() {
  const std::scoped_lock lock(mutex_);
  ++nodes_run_;
  start_those_due();
}

void BucketQueue::start_those_due() {
  while (!all_have_started() && buckets_[started_].start &&
         buckets_[started_].place <= nodes_run_) {
    std::exchange(buckets_[started_++].start, nullptr)();
  }
}

// Gloo and NCCL add in an order that depends on a value's place in its bucket. So the buckets never
// change, or the first step after a resume would round differently.
Reducer::Reducer(Tensors parameters, const ReplicaOptions& options, ParameterRegistry& registry,
                 BucketQueue& queue, CrossReplicaReducer& across_replicas)
    : parameters_(std::move(parameters)),
      queue_(queue),
      across_replicas_(across_replicas),
      in_bfloat16_(options.exchange_bfloat16),
      shards_gradients_(options.split == Split::kState),
      bucket_of_(parameters_.size()) {
  // Partitions may differ in size, but all ranks need the same buckets in the same order.
  Tensors of_first_rank;
  for (const at::Tensor& parameter : parameters_) {
    const PartitionSpec* partition = registry.layout_of(parameter).partition;
    of_first_rank.push_back(
        partition == nullptr ? parameter
                             : parameter.detach().as_strided(
                                   {c10::multiply_integers(partition->of_ranks[0].shape())}, {0}));
  }
  const auto is_whole = [&](const at::Tensor& parameter) {
    return registry.layout_of(parameter).partition == nullptr;
  };
  const std::vector<Indices> kinds = group_by(parameters_, is_whole);
  for (const Indices& alike : kinds) {
    add_buckets(alike, registry.layout_of(parameters_[alike[0]]), select(of_first_rank, alike),
                options.bucket_bytes);
  }
  // One bucket that is filled late would hold back all that follow it.
  if (kinds.size() > 1) {
    std::ranges::sort(buckets_, {}, [](const Bucket& bucket) { return bucket.parameters.back(); });
  }
  for (std::size_t number = 0; number < buckets_.size(); ++number) {
    for (const std::size_t index : buckets_[number].parameters) {
      bucket_of_[index] = number;
      hook_removers_.push_back(
          run_after(accumulator_of(parameters_[index]), [this, index] { mark_ready(index); }));
    }
  }
}

void Reducer::add_buckets(const Indices& alike, const Layout& layout, const Tensors& of_first_rank,
                          std::size_t max_bytes) {
  const DeviceMesh& mesh = *layout.mesh;
  // The groups along one axis may have different backends. The world's is the same for all ranks.
  std::size_t limit = 0;
  for (const at::Tensor& parameter : of_first_rank) {
    limit = std::max(limit, mesh.world().backend_for(parameter.device()).max_bucket_bytes());
  }
  limit = std::min(limit, max_bytes);
  const std::size_t first_limit = shards_gradients_ ? limit : std::min(limit, kFirstBucketBytes);
  const ProcessGroup& with_copies = layout.partition != nullptr ? mesh.data() : mesh.world();
  for (const Indices& members : assign_buckets(of_first_rank, {first_limit, limit})) {
    buckets_.push_back({select(alike, members), shards_gradients_ ? &mesh.shard() : &with_copies});
  }
}

Reducer::~Reducer() {
  for (const auto& remove_hook : hook_removers_) remove_hook();
}

void Reducer::begin(const std::function<std::size_t(const at::Tensor&)>& place_of) {
  for (Bucket& bucket : buckets_) {
    bucket.missing = bucket.parameters.size();
    std::size_t place = 0;
    for (const std::size_t index : bucket.parameters) {
      place = std::max(place, place_of(parameters_[index]));
    }
    bucket.number_in_queue = queue_.expect(place);
  }
  is_ready_.assign(parameters_.size(), false);
}

void Reducer::mark_ready(std::size_t parameter) {
  const std::scoped_lock lock(mutex_);
  if (is_ready_.empty()) return;
  if (is_ready_[parameter]) return;  // A backward inside a backward has given it no gradient.
  is_ready_[parameter] = true;
  Bucket& bucket = buckets_[bucket_of_[parameter]];
  if (--bucket.missing > 0) return;
  queue_.submit(bucket.number_in_queue, [this, &bucket] { start(bucket); });
}

// The collective takes over the gradients, so that they are freed as soon as it has packed them.
void Reducer::start(const Bucket& bucket) {
  if (shards_gradients_ && in_flight_.size() == kMaxReduceScatters) finish_oldest();
  Tensors gradients;
  gradients.reserve(bucket.parameters.size());
  for (const std::size_t index : bucket.parameters) {
    const at::Tensor& parameter = parameters_[index];
    at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    if (!gradient.defined()) gradient = at::zeros_like(parameter);
    gradients.push_back(shards_gradients_ ? gradient : flatten_like(gradient, parameter));
  }
  in_flight_.emplace_back(
      &bucket, shards_gradients_ ? start_reduce_scatter(*bucket.group, "backward's reduce_scatter",
                                                        std::move(gradients), in_bfloat16_)
                                 : start_all_reduce(*bucket.group, "backward's all_reduce",
                                                    std::move(gradients), in_bfloat16_));
}

void Reducer::finish_oldest() {
  const auto& [bucket, reduction] = in_flight_.front();
  const Tensors sums = reduction();
  for (std::size_t member = 0; member < sums.size(); ++member) {
    const at::Tensor& parameter = parameters_[bucket->parameters[member]];
    // zero_grad() throws on a view, and variable_data() makes an alias that is not a view.
    parameter.mutable_grad() =
        shards_gradients_ ? sums[member] : laid_out_like(sums[member], parameter).variable_data();
  }
  if (shards_gradients_) {
    across_replicas_.start(select(parameters_, bucket->parameters), in_bfloat16_);
  }
  in_flight_.pop_front();
}

void Reducer::finish() {
  is_ready_.clear();
  while (!in_flight_.empty()) finish_oldest();
}

// NCCL has no sparse all-reduce, so the ranks gather each other's rows.
void reduce_sparse_gradient(const ProcessGroup& group, const at::Tensor& parameter) {
  at::Tensor& gradient = parameter.mutable_grad();
  const bool is_rows = !gradient.defined() || (gradient.is_sparse() && gradient.sparse_dim() == 1);
  std::vector<std::int64_t> any_dense{is_rows ? 0 : 1};
  all_reduce(group, any_dense, Op::kMax, "ctx.backward's check of a sparse gradient");
  if (any_dense[0] != 0) {
    gradient = gradient.defined() ? gradient.to_dense() : at::zeros_like(parameter);
    all_reduce(group, gradient, Op::kSum);
    return;
  }

  at::Tensor rows = at::empty({1, 0}, parameter.options().dtype(at::kLong));
  at::Tensor values = parameter.detach().narrow(0, 0, 0);
  if (gradient.defined()) {
    const at::Tensor merged = gradient.coalesce();
    rows = merged.indices();
    values = merged.values();
  }
  const at::Tensor all_rows = at::cat(all_gather(group, rows), 1);
  const at::Tensor all_values = at::cat(all_gather(group, values));
  gradient = unchecked_sparse(all_rows, all_values, parameter.sizes()).coalesce();
}

}  // namespace ddplaunch
