#include "worker/comm/shm_backend.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "common/cores.h"
#include "common/error.h"
#include "worker/comm/group.h"
#include "worker/comm/shm_pieces.h"

namespace ddplaunch {
namespace {

using shm::copy_bytes;
using Bytes = std::span<std::byte>;
using Tensors = std::vector<at::Tensor>;

// Below this, a second meeting costs more than every rank adding up everything.
constexpr std::size_t kSplitAboveBytes = std::size_t{16} << 10U;

std::chrono::milliseconds first_set(std::chrono::milliseconds timeout,
                                    std::chrono::milliseconds otherwise) {
  return timeout == c10d::kUnsetTimeout ? otherwise : timeout;
}

bool is_one_plain_tensor(const Tensors& tensors) {
  return tensors.size() == 1 && tensors[0].is_cpu() && tensors[0].layout() == at::kStrided &&
         tensors[0].is_contiguous();
}

Bytes bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

// Visits at least one piece, so that ranks that disagree about an empty tensor still find out.
template <class Visit>
void for_each_piece(Bytes data, Visit visit) {
  std::size_t offset = 0;
  do {
    visit(data.subspan(offset, std::min(ShmExchange::kBoxBytes, data.size() - offset)), offset);
    offset += ShmExchange::kBoxBytes;
  } while (offset < data.size());
}

ShmBackend::WorkPtr finished(const Tensors& result) {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(result);
  return c10d::Work::create_from_future(future);
}

const char* name_if_supported(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
      return "all_reduce (sum)";
    case c10d::ReduceOp::MIN:
      return "all_reduce (min)";
    case c10d::ReduceOp::MAX:
      return "all_reduce (max)";
    default:
      return nullptr;
  }
}

std::vector<shm::Array> arrays_of(const Tensors& wholes, const Tensors& pieces) {
  std::vector<shm::Array> arrays;
  arrays.reserve(wholes.size());
  for (std::size_t index = 0; index < wholes.size(); ++index) {
    arrays.push_back(
        {bytes_of(wholes[index]).data(), wholes[index].numel(), bytes_of(pieces[index]).data()});
  }
  return arrays;
}

bool is_evenly_cut(const at::Tensor& whole, const at::Tensor& piece, int ranks) {
  return is_one_plain_tensor({whole}) && is_one_plain_tensor({piece}) &&
         whole.dtype() == piece.dtype() && whole.numel() == piece.numel() * ranks;
}

class AllReduce {
 public:
  AllReduce(const ShmCall& call, int rank, int ranks, c10d::ReduceOp::RedOpType op,
            at::ScalarType dtype)
      : call_(call), rank_(rank), ranks_(ranks), op_(op), dtype_(dtype) {}

  void operator()(Bytes piece, std::size_t /*offset*/) const {
    const ShmExchange& exchange = call_.exchange;
    copy_bytes(exchange.outbox(), piece.data(), piece.size());
    call_.meet();
    if (ranks_ == 2 || piece.size() <= kSplitAboveBytes) {
      combine(piece, 0);
      return;
    }
    // Each rank combines one share and hands it round, so the work does not grow with the ranks.
    const auto [own, own_offset] = share(piece, rank_);
    combine(own, own_offset);
    copy_bytes(exchange.outbox(), own.data(), own.size());
    call_.meet();
    for (int rank = 0; rank < ranks_; ++rank) {
      const Bytes theirs = share(piece, rank).first;
      if (rank != rank_) copy_bytes(theirs.data(), exchange.inbox(rank), theirs.size());
    }
  }

 private:
  std::pair<Bytes, std::size_t> share(Bytes piece, int rank) const {
    const std::size_t item = c10::elementSize(dtype_);
    const auto start = [&](int of_rank) {
      return piece.size() / item * static_cast<std::size_t>(of_rank) /
             static_cast<std::size_t>(ranks_) * item;
    };
    return {piece.subspan(start(rank), start(rank + 1) - start(rank)), start(rank)};
  }

  // Always in rank order, so that every rank rounds alike and ends with the same bits.
  void combine(Bytes result, std::size_t offset) const {
    if (result.empty()) return;
    const auto items = static_cast<std::int64_t>(result.size() / c10::elementSize(dtype_));
    const auto view = [&](std::byte* data) { return at::from_blob(data, {items}, dtype_); };
    at::Tensor out = view(result.data());
    // Until the first write `out` holds this rank's term, and is faster to read than a box that
    // another core is reading too.
    const auto term = [&](int rank) {
      return rank == rank_ && rank < 2 ? out : view(call_.exchange.inbox(rank) + offset);
    };
    at::Tensor so_far = term(0);
    for (int rank = 1; rank < ranks_; ++rank) {
      const at::Tensor next = term(rank);
      if (op_ == c10d::ReduceOp::SUM) {
        at::add_out(out, so_far, next);
      } else if (op_ == c10d::ReduceOp::MIN) {
        at::minimum_out(out, so_far, next);
      } else {
        at::maximum_out(out, so_far, next);
      }
      so_far = out;
    }
  }

  const ShmCall& call_;
  int rank_;
  int ranks_;
  c10d::ReduceOp::RedOpType op_;
  at::ScalarType dtype_;
};

}  // namespace

c10::intrusive_ptr<ShmBackend> ShmBackend::connect(const Rendezvous& rendezvous,
                                                   c10::intrusive_ptr<c10d::Backend> gloo) {
  const RankInfo& info = rendezvous.info();
  const auto store = rendezvous.store_for("shm");
  const std::size_t bytes = ShmExchange::segment_bytes(info.world_size);
  std::optional<ShmSegment> segment;
  try {
    segment = info.rank == 0 ? ShmSegment::create(bytes, 0)
                             : ShmSegment::open(store->get_to_str("address"), bytes, info.rank);
  } catch (const Error& error) {
    store->compareSet("obstacle", "", fmt::format("rank {}: {}", info.rank, error.what()));
  }
  if (info.rank == 0) store->set("address", segment ? segment->address() : "");
  gloo->barrier()->wait();
  if (!segment || store->check({"obstacle"})) {
    throw Error(kExitUsage, "the ranks cannot share memory ({})", store->get_to_str("obstacle"));
  }
  const bool core_for_each_rank = info.world_size <= usable_cores();
  return c10::make_intrusive<ShmBackend>(
      ShmExchange(std::make_shared<ShmSegment>(std::move(*segment)), info.rank, info.world_size,
                  core_for_each_rank),
      std::move(gloo), rendezvous.timeout());
}

ShmBackend::ShmBackend(ShmExchange exchange, c10::intrusive_ptr<c10d::Backend> gloo,
                       std::chrono::milliseconds timeout)
    : Backend(gloo->getRank(), gloo->getSize()),
      exchange_(std::move(exchange)),
      gloo_(std::move(gloo)),
      timeout_(timeout) {}

ShmBackend::WorkPtr ShmBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const char* name = name_if_supported(options.reduceOp);
  if (name == nullptr || !is_one_plain_tensor(tensors)) return gloo_->allreduce(tensors, options);
  if (size_ == 1) return finished(tensors);
  const ShmCall call{exchange_, describe_call(name, tensors[0]),
                     first_set(options.timeout, timeout_)};
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  for_each_piece(bytes_of(tensors[0]),
                 AllReduce(call, rank_, size_, options.reduceOp, tensors[0].scalar_type()));
  return finished(tensors);
}

ShmBackend::WorkPtr ShmBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  if (!is_one_plain_tensor(tensors)) return gloo_->broadcast(tensors, options);
  TORCH_CHECK(options.rootRank >= 0 && options.rootRank < size_, "invalid root ", options.rootRank);
  if (size_ == 1) return finished(tensors);
  const auto root = static_cast<int>(options.rootRank);
  const ShmCall call{exchange_, describe_call(fmt::format("broadcast (from {})", root), tensors[0]),
                     first_set(options.timeout, timeout_)};
  for_each_piece(bytes_of(tensors[0]), [&](Bytes piece, std::size_t /*offset*/) {
    if (rank_ == root) copy_bytes(exchange_.outbox(), piece.data(), piece.size());
    call.meet();
    if (rank_ != root) copy_bytes(piece.data(), exchange_.inbox(root), piece.size());
  });
  return finished(tensors);
}

ShmBackend::WorkPtr ShmBackend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) {
  const auto fits = [&](const at::Tensor& output) {
    return is_one_plain_tensor({output}) && output.nbytes() == inputs[0].nbytes();
  };
  if (!is_one_plain_tensor(inputs) || outputs.size() != 1 ||
      std::cmp_not_equal(outputs[0].size(), size_) || !std::ranges::all_of(outputs[0], fits)) {
    return gloo_->allgather(outputs, inputs, options);
  }
  const ShmCall call{exchange_, describe_call("all_gather", inputs[0]),
                     first_set(options.timeout, timeout_)};
  for_each_piece(bytes_of(inputs[0]), [&](Bytes piece, std::size_t offset) {
    copy_bytes(exchange_.outbox(), piece.data(), piece.size());
    call.meet();
    for (int rank = 0; rank < size_; ++rank) {
      const Bytes output = bytes_of(outputs[0][static_cast<std::size_t>(rank)]);
      copy_bytes(output.data() + offset, exchange_.inbox(rank), piece.size());
    }
  });
  return finished(outputs[0]);
}

void ShmBackend::reduce_pieces(std::string call, const Tensors& wholes, const Tensors& pieces) {
  shm::reduce_scatter({exchange_, std::move(call), timeout_}, arrays_of(wholes, pieces),
                      wholes.at(0).scalar_type());
}

void ShmBackend::gather_pieces(std::string call, const Tensors& wholes, const Tensors& pieces) {
  shm::all_gather({exchange_, std::move(call), timeout_}, arrays_of(wholes, pieces),
                  wholes.at(0).scalar_type());
}

void ShmBackend::add_up(std::string call, const Tensors& wholes) {
  shm::all_reduce({exchange_, std::move(call), timeout_}, arrays_of(wholes, wholes),
                  wholes.at(0).scalar_type());
}

ShmBackend::WorkPtr ShmBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                     const c10d::ReduceScatterOptions& options) {
  if (options.reduceOp != c10d::ReduceOp::SUM || !input.is_floating_point() ||
      !is_evenly_cut(input, output, size_) || output.is_alias_of(input)) {
    return gloo_->_reduce_scatter_base(output, input, options);
  }
  reduce_pieces(describe_call("reduce_scatter", input), {input}, {output});
  return finished({output});
}

ShmBackend::WorkPtr ShmBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                                const c10d::AllgatherOptions& options) {
  if (!is_evenly_cut(output, input, size_)) return gloo_->_allgather_base(output, input, options);
  gather_pieces(describe_call("all_gather", input), {output}, {input});
  return finished({output});
}

ShmBackend::WorkPtr ShmBackend::barrier(const c10d::BarrierOptions& options) {
  exchange_.meet("barrier", first_set(options.timeout, timeout_));
  return finished({});
}

}  // namespace ddplaunch
