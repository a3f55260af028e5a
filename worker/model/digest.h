#pragma once

#include <cstdint>
#include <vector>

#include "worker/model/parameter_registry.h"

// The digests by which a checkpoint knows the frozen parameters that it leaves out.
namespace ddplaunch {

// Of the values that this rank holds, which may be a part. It reads them all.
std::uint64_t local_digest_of(const at::Tensor& parameter, ParameterRegistry& registry);

// Collective. Adds each number over the ranks, modulo 2^64.
std::vector<std::uint64_t> sum_over_ranks(const ProcessGroup& group,
                                          const std::vector<std::uint64_t>& numbers);

// The digests of the full parameters, from the local ones. Collective if any parameter is divided.
std::vector<std::uint64_t> full_digests(const Tensors& parameters, std::vector<std::uint64_t> local,
                                        ParameterRegistry& registry);

}  // namespace ddplaunch
