#include "worker/comm/pieces.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "worker/comm/cut.h"
#include "worker/comm/shm_backend.h"
#include "worker/libtorch_compat.h"

namespace ddplaunch {
namespace {

using Tensors = std::vector<at::Tensor>;
using Indices = std::vector<std::size_t>;

// One collective carries one dtype on one device.
std::vector<Indices> by_kind(const Tensors& tensors) {
  std::vector<Indices> kinds;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto found = std::ranges::find_if(kinds, [&](const Indices& kind) {
      return tensors[kind[0]].dtype() == tensors[index].dtype() &&
             tensors[kind[0]].device() == tensors[index].device();
    });
    (found == kinds.end() ? kinds.emplace_back() : *found).push_back(index);
  }
  return kinds;
}

template <class Item>
std::vector<Item> picked(const std::vector<Item>& items, const Indices& indices) {
  std::vector<Item> chosen;
  chosen.reserve(indices.size());
  for (const std::size_t index : indices) chosen.push_back(items[index]);
  return chosen;
}

std::string describe_pieces(const std::string& caller, const std::vector<std::int64_t>& sizes,
                            const at::Tensor& example) {
  return fmt::format("{} of {} x {}", caller, std::reduce(sizes.begin(), sizes.end()),
                     toString(example.scalar_type()));
}

at::Tensor padded_to(const at::Tensor& flat, std::int64_t length) {
  return flat.numel() == length ? flat : at::constant_pad_nd(flat, {0, length - flat.numel()});
}

at::Tensor real_values(const at::Tensor& packed) {
  return (packed.is_complex() ? at::view_as_real(packed) : packed).view(-1);
}

Reduction reduce_one_kind(const Group& group, const std::string& caller, const Tensors& wholes) {
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& whole : wholes) sizes.push_back(whole.numel());
  const std::string call = describe_pieces(caller, sizes, wholes[0]);
  const auto cut = [&group](std::int64_t size) { return Cut(size, group.rank(), group.size()); };
  if (wholes[0].is_cpu() && group.shared_memory() != nullptr) {
    Tensors pieces;
    for (const std::int64_t size : sizes) {
      pieces.push_back(at::empty({cut(size).count}, wholes[0].options()));
    }
    group.communicate(call, [&] { group.shared_memory()->reduce_pieces(call, wholes, pieces); });
    return [pieces = std::move(pieces)] { return pieces; };
  }

  Tensors tables;  // With a row for each rank.
  for (const at::Tensor& whole : wholes) {
    const std::int64_t length = cut(whole.numel()).length;
    tables.push_back(padded_to(whole.view(-1), length * group.size()).view({group.size(), length}));
  }
  at::Tensor packed = tables.size() == 1 ? tables[0] : at::cat(tables, 1);
  at::Tensor sums = at::empty({packed.size(1)}, packed.options());
  auto work = group.communicate(call, packed.device(), [&] {
    return reduce_scatter_flat(*group.for_tensors_on(packed.device()), real_values(sums),
                               real_values(packed));
  });
  return [&group, cut, sizes, work, packed, sums] {
    group.await([&] { work->wait(); });
    Tensors pieces;
    std::int64_t start = 0;
    for (const std::int64_t size : sizes) {
      // Not as views, which would share one version, and which zero_grad() refuses.
      pieces.push_back(sums.narrow(0, start, cut(size).count).variable_data());
      start += cut(size).length;
    }
    return pieces;
  };
}

// `packed` has a row for each rank, with its piece of one whole after another.
void unpack(const at::Tensor& packed, const std::vector<std::int64_t>& lengths,
            const Tensors& wholes) {
  Tensors tables;
  for (std::size_t index = 0; index < wholes.size(); ++index) {
    const std::array shape{packed.size(0), lengths[index]};
    const bool is_even = wholes[index].numel() == shape[0] * shape[1];
    tables.push_back(is_even ? wholes[index].view(shape) : packed.new_empty(shape));
  }
  at::split_with_sizes_copy_out(tables, packed, lengths, 1);
  for (std::size_t index = 0; index < wholes.size(); ++index) {
    const std::int64_t size = wholes[index].numel();
    if (tables[index].numel() == size) continue;
    wholes[index].view(-1).copy_(tables[index].view(-1).narrow(0, 0, size));
  }
}

Gathering gather_one_kind(const Group& group, const std::string& caller, const Tensors& pieces,
                          const std::vector<std::int64_t>& sizes) {
  const std::string call = describe_pieces(caller, sizes, pieces[0]);
  // It runs on this thread, so an early start would gain nothing and need a copy.
  if (pieces[0].is_cpu() && group.shared_memory() != nullptr) {
    return [&group, call, pieces](const Tensors& wholes) {
      if (wholes.empty()) return;
      group.communicate(call, [&] { group.shared_memory()->gather_pieces(call, wholes, pieces); });
    };
  }

  Tensors own;
  std::vector<std::int64_t> lengths;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    lengths.push_back(Cut(sizes[index], group.rank(), group.size()).length);
    own.push_back(padded_to(pieces[index], lengths.back()));
  }
  at::Tensor row = own.size() == 1 ? own[0] : at::cat(own);
  at::Tensor packed = at::empty({group.size(), row.numel()}, row.options());
  // As bytes, which every backend can move.
  auto work = group.communicate(call, row.device(), [&] {
    return all_gather_flat(*group.for_tensors_on(row.device()), packed.view(-1).view(at::kByte),
                           row.view(at::kByte));
  });
  return [&group, work, row, packed, lengths](const Tensors& wholes) {
    group.await([&] { work->wait(); });
    if (!wholes.empty()) unpack(packed, lengths, wholes);
  };
}

}  // namespace

at::Tensor own_piece(const Group& group, const at::Tensor& whole) {
  const Cut cut(whole.numel(), group.rank(), group.size());
  const at::Tensor row_major = whole.variable_data().contiguous();
  return row_major.as_strided({cut.count}, {1}, row_major.storage_offset() + cut.first);
}

at::Tensor as_sent(const at::Tensor& gradient, bool in_bfloat16) {
  at::Tensor sent = gradient.is_sparse() ? gradient.to_dense() : gradient;
  if (in_bfloat16 && sent.is_floating_point() && sent.element_size() > 2) {
    sent = sent.to(at::kBFloat16);
  }
  return sent.is_conj() || sent.is_neg() ? sent.clone(at::MemoryFormat::Contiguous)
                                         : sent.contiguous();
}

Reduction start_reduce_scatter(const Group& group, const std::string& caller, Tensors wholes,
                               bool in_bfloat16) {
  std::vector<at::ScalarType> dtypes;
  for (at::Tensor& whole : wholes) {
    dtypes.push_back(whole.scalar_type());
    whole = as_sent(whole, in_bfloat16);
  }
  std::vector<std::pair<Indices, Reduction>> started;
  for (const Indices& kind : by_kind(wholes)) {
    started.emplace_back(kind, reduce_one_kind(group, caller, picked(wholes, kind)));
  }
  return [started = std::move(started), dtypes = std::move(dtypes)] {
    Tensors all(dtypes.size());
    for (const auto& [kind, finish] : started) {
      const Tensors pieces = finish();
      for (std::size_t index = 0; index < kind.size(); ++index) {
        all[kind[index]] = pieces[index].to(dtypes[kind[index]]);
      }
    }
    return all;
  };
}

Gathering start_all_gather(const Group& group, const std::string& caller, const Tensors& pieces,
                           const std::vector<std::int64_t>& sizes) {
  std::vector<std::pair<Indices, Gathering>> started;
  for (const Indices& kind : by_kind(pieces)) {
    started.emplace_back(kind,
                         gather_one_kind(group, caller, picked(pieces, kind), picked(sizes, kind)));
  }
  return [started = std::move(started)](const Tensors& wholes) {
    for (const auto& [kind, finish] : started) {
      finish(wholes.empty() ? wholes : picked(wholes, kind));
    }
  };
}

}  // namespace ddplaunch
