#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

// The private parts of c10d. Its flat collectives have new names in 2.14.
namespace ddplaunch {

template <class Group>
auto reduce_scatter_flat(Group& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { &Group::reduce_scatter_single; }) {
    return group.reduce_scatter_single(output, input);
  } else {
    return group._reduce_scatter_base(output, input);
  }
}

template <class Group>
auto all_gather_flat(Group& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { &Group::all_gather_single; }) {
    return group.all_gather_single(output, input);
  } else {
    return group._allgather_base(output, input);
  }
}

template <class Group, class... Arguments>
auto all_to_all_flat(Group& group, Arguments&... arguments) {
  if constexpr (requires { &Group::all_to_all_single; }) {
    return group.all_to_all_single(arguments...);
  } else {
    return group.alltoall_base(arguments...);
  }
}

// Groups tensors of one dtype and device into buckets, as DDP does. The last limit repeats.
inline std::vector<std::vector<std::size_t>> assign_buckets(
    const std::vector<at::Tensor>& tensors, const std::vector<std::size_t>& limits) {
  return std::get<0>(c10d::compute_bucket_assignment_by_size(tensors, limits));
}

}  // namespace ddplaunch
