#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>
#include <ddplaunch/options.h>

#include <concepts>
#include <cstdint>
#include <vector>

namespace ddplaunch {

class ProcessGroup;
namespace detail {
struct Runtime;
}

// Refers to some of the ranks. Context::split and Context::init_mesh make groups, and the context
// owns them. Ranks are given and returned by their numbers in the group.
//
// Every member must make the collective calls. Two ranks must use all groups that they are both
// in, and the context, in the same order.
class DDPLAUNCH_API Group {
 public:
  int rank() const;  // From 0 to size() - 1.
  int size() const;

  // These are collective over the group, and otherwise act as Context's of the same names.
  void all_reduce(const at::Tensor& tensor, Op op = Op::kSum) const;
  void broadcast(const at::Tensor& tensor, int root = 0) const;
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor) const;
  std::vector<at::Tensor> all_gather_with_grad(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor all_reduce_with_grad(const at::Tensor& tensor, Op op = Op::kSum) const;
  void barrier() const;
  template <std::integral Integer>
  std::int64_t sum(Integer value) const {
    return sum_integers(static_cast<std::int64_t>(value));
  }
  double sum(double value) const;
  double mean(double value, double weight = 1) const;
  bool any(bool flag) const;

  // Autograd sees none of the calls below.

  // Collective. This rank's part of the reduced tensor, as tensor_split(size()) divides it.
  [[nodiscard]] at::Tensor reduce_scatter(const at::Tensor& tensor, Op op = Op::kSum) const;
  // Collective. Sends tensors[i] to rank i, and returns what each rank has sent to this one. The
  // shapes may differ.
  [[nodiscard]] std::vector<at::Tensor> all_to_all(const std::vector<at::Tensor>& tensors) const;
  // Only the two ranks call these, with tensors of one shape and dtype. Each waits for the other.
  void send(const at::Tensor& tensor, int to) const;
  void receive(const at::Tensor& tensor, int from) const;

 private:
  friend class Context;
  Group(detail::Runtime& runtime, const ProcessGroup& group) : runtime_(&runtime), group_(&group) {}

  const ProcessGroup& for_call(const char* name, bool on_device = false) const;
  void warn_of_cut_graph(const char* name, const char* replacement) const;
  std::int64_t sum_integers(std::int64_t value) const;

  detail::Runtime* runtime_;
  const ProcessGroup* group_;
};

// This rank's group along each axis that MeshOptions names.
struct Mesh {
  Group replicate;
  Group shard;
  Group tensor;
  Group data;  // Along the first two axes together. Its ranks have different samples.
};

}  // namespace ddplaunch
