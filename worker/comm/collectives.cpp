#include "worker/comm/collectives.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "worker/comm/shard_range.h"
#include "worker/comm/shm/backend.h"
#include "worker/comm/tensor_groups.h"
#include "worker/compat/tensors.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

at::Tensor flat(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1});
}

void reduce_in_place(const ProcessGroup& group, const at::Tensor& values, Op op) {
  static constexpr std::array kNames{"all_reduce (sum)", "all_reduce (mean)", "all_reduce (min)",
                                     "all_reduce (max)"};
  const char* name = kNames.at(static_cast<std::size_t>(op));
  group.communicate(describe_call(name, values.numel(), values.scalar_type()), values.device(),
                    [&](Backend& backend, const auto& call) {
                      backend.start_all_reduce(call, {flat(values)}, op)();
                    });
}

// `start` begins the backend's reduction of tensors of one dtype and device.
template <class Start>
PendingReduction start_reduction(const ProcessGroup& group, const std::string& caller,
                                 Tensors tensors, bool in_bfloat16, Start start) {
  std::vector<at::ScalarType> dtypes;
  for (at::Tensor& tensor : tensors) {
    dtypes.push_back(tensor.scalar_type());
    if (tensor.is_sparse()) tensor = tensor.to_dense();
    if (in_bfloat16 && tensor.is_floating_point() && tensor.element_size() > 2) {
      tensor = tensor.to(at::kBFloat16);
    }
    tensor = tensor.resolve_conj().resolve_neg().contiguous();
  }
  std::vector<std::pair<Indices, PendingReduction>> started;
  for (const Indices& indices : group_by(tensors, dtype_and_device)) {
    const Tensors sent = select(tensors, indices);
    std::int64_t values = 0;
    for (const at::Tensor& tensor : sent) values += tensor.numel();
    started.emplace_back(
        indices, group.communicate(describe_call(caller, values, sent[0].scalar_type()),
                                   sent[0].device(), [&](Backend& backend, const auto& call) {
                                     return start(backend, call, sent);
                                   }));
  }
  return [&group, started = std::move(started), dtypes = std::move(dtypes)] {
    Tensors all(dtypes.size());
    for (const auto& [indices, finish] : started) {
      const Tensors results = group.await(finish);
      for (std::size_t index = 0; index < indices.size(); ++index) {
        all[indices[index]] = results[index].to(dtypes[indices[index]]);
      }
    }
    return all;
  };
}

Tensors gather_equal_sizes(const ProcessGroup& group, const at::Tensor& own) {
  const at::Tensor all = at::empty({group.size(), own.numel()}, own.options());
  group.communicate(describe_call("all_gather", own.numel(), own.scalar_type()), own.device(),
                    [&](Backend& backend, const auto& call) {
                      backend.start_all_gather(call, {own}, {all.numel()})({all});
                    });
  return all.unbind();
}

// Each rank's flat tensor, given the length of each.
Tensors gather_padded(const ProcessGroup& group, const at::Tensor& own,
                      const std::vector<std::int64_t>& lengths) {
  const std::int64_t longest = std::max<std::int64_t>(1, std::ranges::max(lengths));
  Tensors gathered = gather_equal_sizes(
      group, own.numel() == longest ? own : at::constant_pad_nd(own, {0, longest - own.numel()}));
  for (std::size_t rank = 0; rank < gathered.size(); ++rank) {
    gathered[rank] = gathered[rank].narrow(0, 0, lengths[rank]);
  }
  return gathered;
}

template <class Number>
at::Tensor tensor_over(Number* numbers, std::size_t count) {
  return at::from_blob(numbers, {static_cast<std::int64_t>(count)},
                       c10::CppTypeToScalarType<Number>::value);
}

// The count tells calls apart that would exchange different amounts.
std::string describe_numbers(const char* caller, std::size_t count, const char* kind = "integer") {
  return fmt::format("{} ({} {}{})", caller, count, kind, count == 1 ? "" : "s");
}

at::Tensor tensor_over(std::string& text) {
  return tensor_over(reinterpret_cast<std::uint8_t*>(text.data()), text.size());
}

std::vector<std::int64_t> numbers_in(const at::Tensor& tensor) {
  const auto* first = tensor.const_data_ptr<std::int64_t>();
  return {first, first + tensor.numel()};
}

// Each rank's flat host tensor, whatever their lengths are.
Tensors gather_any_length(const ProcessGroup& group, const at::Tensor& own) {
  const auto lengths = gather_equal_sizes(group, at::full({1}, own.numel(), at::kLong));
  return gather_padded(group, own, numbers_in(at::cat(lengths)));
}

}  // namespace

void require_usable(const ProcessGroup& group, const at::Tensor& tensor, const char* collective) {
  if (!tensor.defined()) throw Error("{} was given an undefined tensor.", collective);
  if (tensor.layout() != at::kStrided) {
    throw Error("{} needs a dense tensor. Call to_dense() first.", collective);
  }
  group.backend_for(tensor.device());  // It throws before we allocate on a wrong device.
}

at::Tensor row_major(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

void change_in_place(const at::Tensor& tensor,
                     const std::function<void(const at::Tensor&)>& change) {
  const at::Tensor values = row_major(tensor);
  change(values);
  if (values.const_data_ptr() != tensor.const_data_ptr()) {
    overwrite(tensor, values);
  } else if (!tensor.is_inference()) {
    bump_version(tensor);  // A graph that saved the old values must fail.
  }
}

std::string describe_call(std::string_view collective, std::int64_t values, at::ScalarType dtype) {
  return fmt::format("{} of {} x {}", collective, values, toString(dtype));
}

void all_reduce(const ProcessGroup& group, const at::Tensor& tensor, Op op) {
  require_usable(group, tensor, "all_reduce");
  const bool is_extreme = op == Op::kMin || op == Op::kMax;
  if (op == Op::kMean && !tensor.is_floating_point() && !tensor.is_complex()) {
    throw Error("all_reduce cannot hold a mean in a {} tensor. Convert it to floating point.",
                toString(tensor.scalar_type()));
  }
  if (is_extreme && tensor.is_complex()) throw Error("complex numbers have no minimum or maximum.");

  change_in_place(tensor, [&](const at::Tensor& values) {
    if (values.scalar_type() == at::kBool) {
      reduce_in_place(group, bytes_of(values), is_extreme ? op : Op::kMax);
    } else if (values.scalar_type() == at::kShort) {  // Neither Gloo nor NCCL has this dtype.
      const at::Tensor wider = values.to(at::kInt);
      reduce_in_place(group, wider, op);
      values.copy_(wider);
    } else {
      // In half precision, a sum overflows long before the mean does.
      const bool divide_first = op == Op::kMean && values.scalar_type() == at::kHalf;
      if (divide_first) values.div_(group.size());
      reduce_in_place(group, real_values(values), op);
      if (op == Op::kMean && !divide_first) values.div_(group.size());
    }
  });
}

void broadcast(const ProcessGroup& group, const at::Tensor& tensor, int root) {
  require_usable(group, tensor, "broadcast");
  if (root < 0 || root >= group.size()) {
    throw Error("broadcast's root is {}, but the ranks are 0 to {}.", root, group.size() - 1);
  }
  change_in_place(tensor, [&](const at::Tensor& values) {
    group.communicate(describe_call(fmt::format("broadcast (from {})", root), values.numel(),
                                    values.scalar_type()),
                      values.device(), [&](Backend& backend, const auto& call) {
                        backend.broadcast(call, bytes_of(values), root);
                      });
  });
}

Tensors all_gather(const ProcessGroup& group, const at::Tensor& tensor) {
  require_usable(group, tensor, "all_gather");
  std::vector<std::int64_t> own_header = tensor.sizes().vec();
  own_header.push_back(static_cast<std::int64_t>(tensor.scalar_type()));

  std::vector<std::vector<std::int64_t>> shapes;
  std::vector<std::int64_t> lengths;
  for (const auto& header :
       gather_any_length(group, tensor_over(own_header.data(), own_header.size()))) {
    std::vector<std::int64_t> shape = numbers_in(header);
    if (shape.back() != own_header.back()) {
      throw Error("all_gather got {} on rank {} and {} on rank {}. Give it one dtype on all ranks.",
                  toString(tensor.scalar_type()), group.world_rank(group.rank()),
                  toString(static_cast<at::ScalarType>(shape.back())),
                  group.world_rank(static_cast<int>(shapes.size())));
    }
    shape.pop_back();
    lengths.push_back(c10::multiply_integers(shape) * tensor.element_size());
    shapes.push_back(std::move(shape));
  }

  Tensors gathered = gather_padded(group, bytes_of(row_major(tensor)), lengths);
  for (std::size_t rank = 0; rank < gathered.size(); ++rank) {
    gathered[rank] = lengths[rank] == 0
                         ? at::empty(shapes[rank], tensor.options())
                         : gathered[rank].view(tensor.scalar_type()).view(shapes[rank]);
  }
  return gathered;
}

void barrier(const ProcessGroup& group) {
  // NCCL's own barrier is an all-reduce on a device that NCCL may have to guess.
  for (const c10::Device device : group.devices()) synchronize(device);
  group.communicate("barrier", c10::kCPU,
                    [](Backend& backend, const auto& call) { backend.barrier(call); });
}

void broadcast_from_main(const ProcessGroup& group, const Tensors& tensors) {
  if (group.size() == 1) return;
  Tensors sent = tensors;
  std::erase_if(sent, [](const at::Tensor& tensor) { return tensor.numel() == 0; });
  const at::NoGradGuard no_grad;
  // An expanded tensor on one rank may be a dense one on another, so all its values are sent.
  std::vector<std::pair<at::Tensor, at::Tensor>> expanded;
  for (at::Tensor& tensor : sent) {
    const at::Tensor view = writable_view(tensor);
    tensor = view.numel() == tensor.numel()
                 ? view
                 : expanded.emplace_back(tensor, tensor.contiguous()).second;
  }
  for (const Indices& indices : group_by(sent, std::mem_fn(&at::Tensor::device))) {
    group.communicate("a broadcast of weights or buffers", sent[indices[0]].device(),
                      [&](Backend& backend, const auto& call) {
                        backend.broadcast_coalesced(call, select(sent, indices));
                      });
  }
  for (const auto& [tensor, values] : expanded) overwrite(tensor, values);
}

PendingReduction start_all_reduce(const ProcessGroup& group, const std::string& caller,
                                  Tensors flat_tensors, bool in_bfloat16) {
  return start_reduction(group, caller, std::move(flat_tensors), in_bfloat16,
                         [](Backend& backend, const auto& call, const Tensors& sent) {
                           return backend.start_all_reduce(call, sent, Op::kSum);
                         });
}

PendingReduction start_reduce_scatter(const ProcessGroup& group, const std::string& caller,
                                      Tensors full_tensors, bool in_bfloat16) {
  return start_reduction(group, caller, std::move(full_tensors), in_bfloat16,
                         std::mem_fn(&Backend::start_reduce_scatter));
}

PendingAllGather start_all_gather(const ProcessGroup& group, const std::string& caller,
                                  const Tensors& shards, const std::vector<std::int64_t>& sizes) {
  std::vector<std::pair<Indices, PendingAllGather>> started;
  for (const Indices& indices : group_by(shards, std::mem_fn(&at::Tensor::device))) {
    const at::Tensor& first = shards[indices[0]];
    const std::vector<std::int64_t> full_sizes = select(sizes, indices);
    const std::int64_t values = std::reduce(full_sizes.begin(), full_sizes.end());
    started.emplace_back(indices,
                         group.communicate(describe_call(caller, values, first.scalar_type()),
                                           first.device(), [&](Backend& backend, const auto& call) {
                                             return backend.start_all_gather(
                                                 call, select(shards, indices), full_sizes);
                                           }));
  }
  return [&group, started = std::move(started)](const Tensors& full_tensors) {
    for (const auto& [indices, finish] : started) {
      group.await(
          [&] { finish(full_tensors.empty() ? Tensors() : select(full_tensors, indices)); });
    }
  };
}

void all_gather_range(const ProcessGroup& group, const char* caller, const Tensors& full_tensors,
                      std::int64_t first, std::int64_t count) {
  std::int64_t values = 0;
  for (const at::Tensor& full : full_tensors) values += full.numel();
  group.communicate(describe_call(caller, values, full_tensors[0].scalar_type()), c10::kCPU,
                    [&](Backend& backend, const auto& call) {
                      dynamic_cast<ShmBackend&>(backend).all_gather_range(call, full_tensors, first,
                                                                          count);
                    });
}

Tensors scatter_from_main(const ProcessGroup& group, const Tensors& full_tensors) {
  Tensors shards;
  if (!std::ranges::all_of(full_tensors, &at::Tensor::is_cpu)) {
    broadcast_from_main(group, full_tensors);
    for (const at::Tensor& full : full_tensors) shards.push_back(local_shard(group, full).clone());
    return shards;
  }
  Tensors sent;
  for (const at::Tensor& full : full_tensors) sent.push_back(flat(row_major(full)));
  return group.communicate(
      "a scatter of weights", c10::kCPU,
      [&](Backend& backend, const auto& call) { return backend.scatter(call, sent); });
}

at::Tensor local_shard(const ProcessGroup& group, const at::Tensor& full) {
  const ShardRange range(full.numel(), group.rank(), group.size());
  const at::Tensor values = full.variable_data().contiguous();
  return values.as_strided({range.count}, {1}, values.storage_offset() + range.first);
}

void all_reduce(const ProcessGroup& group, std::vector<std::int64_t>& numbers, Op op,
                const char* caller) {
  const at::Tensor values = tensor_over(numbers.data(), numbers.size());
  group.communicate(
      describe_numbers(caller, numbers.size()), c10::kCPU,
      [&](Backend& backend, const auto& call) { backend.all_reduce_integers(call, values, op); });
}

void all_reduce(const ProcessGroup& group, std::vector<double>& numbers, Op op,
                const char* caller) {
  const at::Tensor values = tensor_over(numbers.data(), numbers.size());
  group.communicate(
      describe_numbers(caller, numbers.size(), "real number"), c10::kCPU,
      [&](Backend& backend, const auto& call) { backend.start_all_reduce(call, {values}, op)(); });
}

std::vector<std::string> all_gather(const ProcessGroup& group, std::string text) {
  std::vector<std::string> texts;
  for (const at::Tensor& bytes : gather_any_length(group, tensor_over(text))) {
    texts.emplace_back(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  }
  return texts;
}

std::string broadcast(const ProcessGroup& group, std::string text, int root, const char* caller) {
  std::vector<std::int64_t> length{group.rank() == root ? std::ssize(text) : 0};
  all_reduce(group, length, Op::kMax, caller);
  text.resize(static_cast<std::size_t>(length[0]));
  broadcast(group, tensor_over(text), root);
  return text;
}

std::optional<Error> first_error(const ProcessGroup& group, const std::function<void()>& work) {
  std::optional<std::pair<int, std::string>> own;
  try {
    work();
  } catch (const Error& error) {
    own.emplace(error.exit_code(), error.what());
  }
  for (const auto& found : all_gather_object(group, own)) {
    if (found) return Error(static_cast<ExitCode>(found->first), "{}", found->second);
  }
  return std::nullopt;
}

void fail_together(const ProcessGroup& group, const std::function<void()>& work) {
  if (const auto error = first_error(group, work)) throw Error(*error);
}

std::vector<bool> differ_between_ranks(const ProcessGroup& group, std::vector<std::int64_t> numbers,
                                       const char* caller) {
  const std::size_t count = numbers.size();
  for (std::size_t index = 0; index < count; ++index) numbers.push_back(-numbers[index]);
  all_reduce(group, numbers, Op::kMax, caller);
  std::vector<bool> differs(count);
  for (std::size_t index = 0; index < count; ++index) {
    differs[index] = numbers[index] != -numbers[count + index];
  }
  return differs;
}

void require_same_as_main(const ProcessGroup& group, const std::vector<std::string>& facts,
                          std::string_view subject, std::string_view fix) {
  const auto mains = decode_object<std::vector<std::string>>(
      broadcast(group, encode_object(facts), 0, "the check of a new replica or loader"));
  const auto [own, main] = std::ranges::mismatch(facts, mains);
  if (own == facts.end() && main == mains.end()) return;
  throw Error("{} differs between ranks: rank {} has {} where rank 0 has {}. {}", subject,
              group.rank(), own == facts.end() ? "nothing" : *own,
              main == mains.end() ? "nothing" : *main, fix);
}

}  // namespace ddplaunch
