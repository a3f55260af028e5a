#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <functional>
#include <limits>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "worker/comm/rendezvous.h"

namespace ddplaunch {

// Connects LibTorch's own transports. Each call is collective over the group's members.

using C10dGroup = c10::intrusive_ptr<c10d::ProcessGroup>;

// The result takes tensors on the host, and on devices of the type of `device`.
C10dGroup connect_gloo(const Rendezvous& rendezvous, const GroupMembers& members,
                       c10::Device device);

// The next two are defined in nccl.cpp, or in nccl_absent.cpp.

// The result serves one device on each rank. `name` is equal on all members, and new in the job.
// Unless `parent` is null, the call is collective over that group, and splits its communicator.
C10dGroup connect_nccl(const Rendezvous& rendezvous, const GroupMembers& members,
                       const std::string& name, c10::Device device, const C10dGroup& parent);
std::string nccl_version();

using Tensors = std::vector<at::Tensor>;

// Each of these finishes a collective that has been started. On a GPU, finishing makes the current
// stream wait, and does not block the host.
using PendingReduction = std::function<Tensors()>;
using PendingTensor = std::function<at::Tensor()>;
// The full tensors need no memory before this call. If all ranks pass none, it cancels the gather.
using PendingAllGather = std::function<void(const Tensors& full_tensors)>;

// Carries one group's collectives on one device. This class packs the tensors of a call into one
// buffer for Gloo or NCCL. ShmBackend overrides it, and needs neither a buffer nor padding.
// TwoLevelBackend combines the two.
//
// Unless a comment says otherwise, a call's tensors are contiguous and have one dtype. Shards are
// as ShardRange defines them. `call` describes the collective for errors.
class Backend {
 public:
  explicit Backend(C10dGroup group) : group_(std::move(group)) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void barrier(const std::string& call);
  virtual void broadcast(const std::string& call, const at::Tensor& bytes, int root);
  // From rank 0. The tensors may have any dtypes and strides.
  virtual void broadcast_coalesced(const std::string& call, const Tensors& tensors);
  // For a few integers on the host, where only the latency matters.
  virtual void all_reduce_integers(const std::string& call, const at::Tensor& values, Op op);
  // Takes flat tensors, and may overwrite them with the results. With one tensor it always does.
  virtual PendingReduction start_all_reduce(const std::string& call, const Tensors& tensors, Op op);
  // The result is this rank's shard of each sum. The inputs may be freed once this has returned.
  virtual PendingReduction start_reduce_scatter(const std::string& call,
                                                const Tensors& full_tensors);
  // Gives each rank its shard of rank 0's tensors, which may have any dtypes.
  virtual Tensors scatter(const std::string& call, const Tensors& full_tensors);
  // The full tensors have `sizes` values, and any dtypes. The shards must not change until the
  // gather is finished.
  virtual PendingAllGather start_all_gather(const std::string& call, const Tensors& shards,
                                            const std::vector<std::int64_t>& sizes);

  // The two calls above pack their tensors into a table with a row for each rank, and use these.
  // The first gives this rank's row of the sum. The second gives the table of all ranks' bytes.
  virtual PendingTensor start_sum_of_rows(const std::string& call, const at::Tensor& table);
  virtual PendingTensor start_gather_of_rows(const std::string& call, const at::Tensor& row);

  // These three always use Gloo or NCCL. The lists have the bytes for each rank, and from each.
  PendingTensor start_all_to_all(at::Tensor bytes, std::vector<std::int64_t> sent,
                                 std::vector<std::int64_t> received);
  void send(const at::Tensor& bytes, int to);
  void receive(const at::Tensor& bytes, int from);

  // Larger buckets of gradients would be slower.
  virtual std::size_t max_bucket_bytes() const { return std::numeric_limits<std::size_t>::max(); }
  // Restarts the timeout of the ranks that wait for this one, if the transport allows that.
  virtual void heartbeat() {}
  void shut_down() { group_->shutdown(); }
  const C10dGroup& c10d_group() const { return group_; }

 protected:
  int rank() const { return group_->getRank(); }
  int size() const { return group_->getSize(); }

 private:
  C10dGroup group_;
};

// A complex tensor as twice as many real numbers, and any other tensor as it is.
at::Tensor real_values(const at::Tensor& tensor);
// The transports differ in the dtypes that they know, but all can move bytes.
at::Tensor bytes_of(const at::Tensor& contiguous);

}  // namespace ddplaunch
