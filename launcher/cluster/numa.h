#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ddplaunch {

enum class NumaBinding : std::uint8_t { kNode, kSocket, kExclusive, kCoreComplex };

NumaBinding parse_numa_binding(std::string_view text, std::string_view source);

// The CPUs for each rank, given the PCI address of its GPU. Ranks with an empty or unknown address
// are spread over the NUMA nodes. Throws a usage Error if there are too few cores.
std::vector<std::vector<int>> bind_ranks(NumaBinding binding,
                                         const std::vector<std::string>& gpu_buses);

}  // namespace ddplaunch
