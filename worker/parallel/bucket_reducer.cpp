#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <string>
#include <unordered_map>
#include <utility>

#include "worker/comm/pieces.h"
#include "worker/libtorch_compat.h"
#include "worker/parallel/reducer.h"

namespace ddplaunch {
namespace {

// Reports each bucket as done at once. c10d does not read a bucket again when gradients are views
// of it, so it is enough that finish() comes before the trainer does.
class OnBucket final : public c10d::CommHookInterface {
 public:
  explicit OnBucket(std::function<void(c10d::GradBucket&)> submit) : submit_(std::move(submit)) {}

  c10::intrusive_ptr<c10::ivalue::Future> runHook(c10d::GradBucket& bucket) override {
    submit_(bucket);
    auto done = c10::make_intrusive<c10::ivalue::Future>(c10::TensorType::get());
    done->markCompleted(bucket.getBuffer());
    return done;
  }

  at::Tensor parseHookResult(const c10::IValue& result) override { return result.toTensor(); }

 private:
  std::function<void(c10d::GradBucket&)> submit_;
};

// c10d::Reducer, which holds the gradients as views of its buckets.
class BucketReducer final : public Reducer {
 public:
  BucketReducer(std::vector<at::Tensor> parameters, const ReplicaOptions& options,
                const Group& group, BucketQueue& queue)
      : parameters_(std::move(parameters)), group_(group), in_bfloat16_(options.exchange_bfloat16) {
    const auto cap = static_cast<std::int64_t>(
        std::min<std::size_t>(options.bucket_bytes, std::numeric_limits<std::int64_t>::max()));
    auto buckets =
        std::get<0>(c10d::compute_bucket_assignment_by_size(parameters_, {options.bucket_bytes}));
    reducer_ =
        make_reducer(parameters_, std::move(buckets), group.for_tensors_on(parameters_[0].device()),
                     /*expect_sparse_gradients=*/std::vector<bool>(), cap,
                     /*find_unused_parameters=*/false, /*gradient_as_bucket_view=*/true,
                     /*param_names=*/std::unordered_map<std::size_t, std::string>(),
                     std::min<std::int64_t>(cap, c10d::kDefaultFirstBucketBytes),
                     /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
    reducer_->register_comm_hook(std::make_unique<OnBucket>([this, &queue](auto& bucket) {
      queue.submit(
          static_cast<Reducer*>(this), [this, values = bucket.getBuffer()] { start(values); },
          bucket.isLast());
    }));
    // Left alone, c10d would lay its buckets out anew after one backward. Gloo and NCCL add in an
    // order that depends on a value's place, so the first step after a restore would round in
    // another way than it did without one. This has it do so now, and never again.
    reducer_->push_rebuilt_params_for_all_indices();
    group.await([&] { reducer_->rebuild_buckets(); });
  }

  void arm() override { reducer_->prepare_for_backward({}); }

  void finish() override {
    for (const Started& started : std::exchange(started_, {})) {
      group_.await([&] { started.work->wait(); });
      if (!started.sent.is_same(started.bucket)) started.bucket.copy_(started.sent);
    }
    reducer_->check_finalized();
    // zero_grad() calls detach_(), which throws on a view but not on a detached alias of it.
    for (const at::Tensor& parameter : parameters_) {
      at::Tensor& gradient = parameter.mutable_grad();
      if (gradient.is_view()) gradient = gradient.detach();
    }
  }

 private:
  struct Started {
    at::Tensor bucket;
    at::Tensor sent;
    c10::intrusive_ptr<c10d::Work> work;
  };

  void start(const at::Tensor& values) {
    const at::Tensor bucket = values.is_complex() ? at::view_as_real(values) : values;
    std::vector<at::Tensor> sent{as_sent(bucket, in_bfloat16_)};
    auto work =
        group_.communicate(describe_call("backward's all_reduce", sent[0]), bucket.device(),
                           [&] { return group_.for_tensors_on(bucket.device())->allreduce(sent); });
    started_.push_back({bucket, sent[0], std::move(work)});
  }

  std::vector<at::Tensor> parameters_;
  const Group& group_;
  bool in_bfloat16_;
  std::unique_ptr<c10d::Reducer> reducer_;
  std::vector<Started> started_;
};

}  // namespace

std::unique_ptr<Reducer> make_bucket_reducer(std::vector<at::Tensor> parameters,
                                             const ReplicaOptions& options, const Group& group,
                                             BucketQueue& queue) {
  return std::make_unique<BucketReducer>(std::move(parameters), options, group, queue);
}

}  // namespace ddplaunch
