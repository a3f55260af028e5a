#include "worker/parallel/bucket_reducer.h"

#include <algorithm>
#include <limits>
#include <string>
#include <unordered_map>
#include <utility>

#include "worker/parallel/libtorch_compat.h"

namespace ddplaunch {
namespace {

// Reports each bucket as done at once. The Reducer does not read a bucket again when gradients are
// views of it, so it is enough that BucketQueue::await_all comes before the trainer does.
class SubmitToQueue final : public c10d::CommHookInterface {
 public:
  SubmitToQueue(BucketQueue& queue, BucketQueue::Source source) : queue_(queue), source_(source) {}

  c10::intrusive_ptr<c10::ivalue::Future> runHook(c10d::GradBucket& bucket) override {
    queue_.submit(source_, bucket.getBuffer(), bucket.isLast());
    auto done = c10::make_intrusive<c10::ivalue::Future>(c10::TensorType::get());
    done->markCompleted(bucket.getBuffer());
    return done;
  }

  at::Tensor parseHookResult(const c10::IValue& result) override { return result.toTensor(); }

 private:
  BucketQueue& queue_;
  BucketQueue::Source source_;
};

}  // namespace

BucketReducer::BucketReducer(std::vector<at::Tensor> parameters, std::size_t bucket_bytes,
                             const Group& group, BucketQueue& queue)
    : parameters_(std::move(parameters)) {
  const auto cap = static_cast<std::int64_t>(
      std::min<std::size_t>(bucket_bytes, std::numeric_limits<std::int64_t>::max()));
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(parameters_, {bucket_bytes}));
  reducer_ =
      make_reducer(parameters_, std::move(buckets), group.for_tensors_on(parameters_[0].device()),
                   /*expect_sparse_gradients=*/std::vector<bool>(), cap,
                   /*find_unused_parameters=*/false, /*gradient_as_bucket_view=*/true,
                   /*param_names=*/std::unordered_map<std::size_t, std::string>(),
                   std::min<std::int64_t>(cap, c10d::kDefaultFirstBucketBytes),
                   /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
  reducer_->register_comm_hook(std::make_unique<SubmitToQueue>(queue, this));
  // Left alone, the Reducer would lay its buckets out anew after one backward. Gloo and NCCL add in
  // an order that depends on a value's place, so the first step after a restore would round in
  // another way than it did without one. This has it do so now, and never again.
  reducer_->push_rebuilt_params_for_all_indices();
  group.await([&] { reducer_->rebuild_buckets(); });
}

BucketReducer::~BucketReducer() = default;

void BucketReducer::arm() { reducer_->prepare_for_backward({}); }

void BucketReducer::finish() {
  reducer_->check_finalized();
  // zero_grad() calls detach_(), which throws on a view but not on a detached alias of it.
  for (const at::Tensor& parameter : parameters_) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.is_view()) gradient = gradient.detach();
  }
}

}  // namespace ddplaunch
