#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <deque>
#include <mutex>
#include <utility>

#include "worker/comm/pieces.h"
#include "worker/comm/shm_backend.h"
#include "worker/libtorch_compat.h"
#include "worker/parallel/reducer.h"

namespace ddplaunch {
namespace {

// Each holds a copy of a bucket, so more would bring the whole gradient's memory back.
constexpr std::size_t kMostUnderWay = 2;

class DirectReducer final : public Reducer {
 public:
  DirectReducer(const std::vector<at::Tensor>& parameters, const ReplicaOptions& options,
                const Group& group, BucketQueue& queue)
      : group_(group),
        queue_(queue),
        in_bfloat16_(options.exchange_bfloat16),
        splits_(options.split == Split::kState) {
    const auto layout = c10d::compute_bucket_assignment_by_size(parameters, {options.bucket_bytes});
    for (const auto& indices : std::get<0>(layout)) {
      Bucket& bucket = buckets_.emplace_back();
      for (const std::size_t index : indices) {
        bucket.parameters.push_back(parameters[index]);
        NodePtr accumulator = torch::autograd::impl::grad_accumulator(parameters[index]);
        const auto key =
            accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
                [this, &bucket](const auto& outputs, const auto& /*inputs*/) {
                  on_gradient(bucket);
                  return outputs;
                }));
        hooks_.emplace_back(std::move(accumulator), key);
      }
    }
    next_ = buckets_.size();
  }

  ~DirectReducer() override {
    for (const auto& [accumulator, key] : hooks_) accumulator->del_post_hook(key);
  }

  void arm() override {
    for (Bucket& bucket : buckets_) bucket.missing = bucket.parameters.size();
    next_ = 0;
  }

  void finish() override {
    while (!under_way_.empty()) finish_oldest();
  }

 private:
  struct Bucket {
    std::vector<at::Tensor> parameters;
    std::size_t missing = 0;
  };

  void on_gradient(Bucket& bucket) {
    const std::scoped_lock lock(mutex_);
    if (next_ == buckets_.size()) return;  // This backward does not sync.
    --bucket.missing;
    while (next_ < buckets_.size() && buckets_[next_].missing == 0) {
      const Bucket& full = buckets_[next_++];
      queue_.submit(
          static_cast<Reducer*>(this),
          [this, &full] { splits_ ? scatter(full) : add_up_in_place(full); },
          next_ == buckets_.size());
    }
  }

  void add_up_in_place(const Bucket& bucket) const {
    std::vector<at::Tensor> sent;
    std::int64_t values = 0;
    for (const at::Tensor& parameter : bucket.parameters) {
      at::Tensor& gradient = parameter.mutable_grad();
      if (!gradient.defined()) gradient = at::zeros_like(parameter);
      sent.push_back(as_sent(gradient, in_bfloat16_));
      values += gradient.numel();
    }
    const auto call =
        fmt::format("backward's all_reduce of {} x {}", values, toString(sent[0].scalar_type()));
    group_.communicate(call, [&] { group_.shared_memory()->add_up(call, sent); });
    for (std::size_t index = 0; index < sent.size(); ++index) {
      const at::Tensor& gradient = bucket.parameters[index].grad();
      if (!gradient.is_same(sent[index])) gradient.copy_(sent[index]);
    }
  }

  void scatter(const Bucket& bucket) {
    if (under_way_.size() == kMostUnderWay) finish_oldest();
    std::vector<at::Tensor> wholes;
    wholes.reserve(bucket.parameters.size());
    for (const at::Tensor& parameter : bucket.parameters) {
      at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
      wholes.push_back(gradient.defined() ? std::move(gradient) : at::zeros_like(parameter));
    }
    under_way_.emplace_back(&bucket, start_reduce_scatter(group_, "backward's reduce_scatter",
                                                          std::move(wholes), in_bfloat16_));
  }

  void finish_oldest() {
    const auto& [bucket, reduction] = under_way_.front();
    std::vector<at::Tensor> pieces = reduction();
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      bucket->parameters[index].mutable_grad() = std::move(pieces[index]);
    }
    under_way_.pop_front();
  }

  const Group& group_;
  BucketQueue& queue_;
  bool in_bfloat16_;
  bool splits_;
  std::deque<Bucket> buckets_;
  std::vector<std::pair<NodePtr, std::uintptr_t>> hooks_;
  std::mutex mutex_;
  std::size_t next_;  // The first bucket that has not been submitted.
  std::deque<std::pair<const Bucket*, Reduction>> under_way_;
};

}  // namespace

std::unique_ptr<Reducer> make_direct_reducer(const std::vector<at::Tensor>& parameters,
                                             const ReplicaOptions& options, const Group& group,
                                             BucketQueue& queue) {
  return std::make_unique<DirectReducer>(parameters, options, group, queue);
}

}  // namespace ddplaunch
