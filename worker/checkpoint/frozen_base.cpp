#include "worker/checkpoint/frozen_base.h"

#include <numeric>

#include "worker/formats/frozen.h"
#include "worker/formats/safetensors_file.h"
#include "worker/model/digest.h"
#include "worker/model/model.h"

namespace ddplaunch {
namespace {

constexpr std::int64_t kSampledValues = 256;

Entry record_for(const Entry& entry, std::uint64_t digest) {
  const at::IntArrayRef shape = entry.layout.full_shape(entry.tensor);
  return {key_of_frozen(entry.key, digest), record_of_frozen(entry.tensor.scalar_type(), shape)};
}

}  // namespace

FrozenBase::Stamp FrozenBase::stamp_of(const at::Tensor& parameter) {
  const at::Tensor values = parameter.detach().resolve_conj().resolve_neg();
  const at::Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
  std::int64_t stride = std::max<std::int64_t>(1, dense.numel() / kSampledValues);
  // Otherwise the sample could lie in a few columns.
  while (stride > 1 && std::gcd(stride, dense.numel()) > 1) --stride;
  const at::Tensor sample = dense.as_strided({dense.numel() / stride}, {stride}).contiguous().cpu();
  return {.version = parameter.is_inference() ? 0 : version_of(parameter),
          .memory = parameter.const_data_ptr(),
          .checksum = checksum_of(parameter).item<int>(),
          .sample = {static_cast<const char*>(sample.const_data_ptr()), sample.nbytes()}};
}

FrozenBase::Known& FrozenBase::known(const at::Tensor& parameter) {
  return known_.try_emplace(id_of(parameter), weak(parameter)).first->second;
}

bool FrozenBase::is_untrained(const at::Tensor& parameter) const {
  return !parameter.requires_grad() && !registry_.was_trained(parameter) &&
         !why_unsavable(parameter);
}

std::uint64_t FrozenBase::current_digest(const at::Tensor& parameter) {
  Known& own = known(parameter);
  Stamp stamp = stamp_of(parameter);
  if (own.stamp != stamp) {
    own.digest_at_stamp = local_digest_of(parameter, registry_);
    own.stamp = std::move(stamp);
    status_.heartbeat();
  }
  return own.digest_at_stamp;
}

void FrozenBase::take(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    Known& own = known(parameter);
    if (std::exchange(own.was_taken, true) && is_final_) continue;
    own.digest_of_base =
        is_untrained(parameter) ? std::optional(current_digest(parameter)) : std::nullopt;
  }
}

std::optional<std::uint64_t> FrozenBase::digest_if_in_base(const Entry& entry) {
  const at::Tensor& parameter = entry.parameter;
  if (!parameter.defined() || !is_untrained(parameter)) return std::nullopt;
  const std::optional<std::uint64_t> base = known(parameter).digest_of_base;
  if (!base || base != current_digest(parameter)) return std::nullopt;
  // An average is left out only if it is a copy of its parameter.
  const bool is_equal =
      entry.tensor.is_same(parameter) || entry.tensor.equal(parameter.to(entry.tensor.dtype()));
  return is_equal ? base : std::nullopt;
}

std::int64_t FrozenBase::leave_out_of(StateDict& state) {
  std::uint64_t own_records = 0;
  for (Entry& entry : state.own) {
    const auto digest = digest_if_in_base(entry);
    if (!digest) continue;
    entry = record_for(entry, *digest);
    ++own_records;
  }

  // For each parameter, whether this rank could leave it out, and this rank's digest.
  std::vector<std::uint64_t> own;
  for (const Entry& entry : state.shared) {
    if (!entry.parameter.defined()) continue;
    const auto digest = digest_if_in_base(entry);
    const bool counts = !entry.layout.is_divided() || entry.layout.is_first_copy();
    own.insert(own.end(), {digest ? 1U : 0U, counts ? digest.value_or(0) : 0});
  }
  own.push_back(own_records);
  const std::vector<std::uint64_t> sums = sum_over_ranks(group_, own);

  const auto ranks = static_cast<std::uint64_t>(group_.size());
  std::uint64_t records = sums.back();
  std::size_t next = 0;
  for (Entry& entry : state.shared) {
    if (!entry.parameter.defined()) continue;
    const bool is_in_every_base = sums[next] == ranks;
    const std::uint64_t sum = sums[next + 1];
    const std::uint64_t own_digest = own[next + 1];
    next += 2;
    const bool is_shard = entry.layout.is_divided();
    // If the ranks' copies differ, a restore must give them rank 0's.
    if (!is_in_every_base || (!is_shard && sum != ranks * own_digest)) continue;
    entry = record_for(entry, is_shard ? sum : own_digest);
    ++records;
  }
  return static_cast<std::int64_t>(records);
}

std::vector<std::string> FrozenBase::list_differences(
    const std::vector<LoadPlan::Frozen>& expected) {
  Tensors parameters;
  std::vector<std::uint64_t> local;
  for (const LoadPlan::Frozen& frozen : expected) {
    parameters.push_back(frozen.parameter);
    local.push_back(current_digest(frozen.parameter));
  }
  const std::vector<std::uint64_t> digests = full_digests(parameters, local, registry_);
  std::vector<std::string> lines;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    if (digests[index] == expected[index].digest) continue;
    lines.push_back(fmt::format("'{}' has the digest {:016x} in the checkpoint and {:016x} here",
                                expected[index].key, expected[index].digest, digests[index]));
  }
  return lines;
}

}  // namespace ddplaunch
