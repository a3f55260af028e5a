#pragma once

#include <map>
#include <string>
#include <vector>

// Which of a file's keys is which of a module's names.
namespace ddplaunch {

// For each name that has one, its key. A key must start with `prefix`, and may differ by what
// Python's DistributedDataParallel and torch.compile add.
std::map<std::string, std::string> match_keys(const std::vector<std::string>& names,
                                              const std::vector<std::string>& keys,
                                              const std::string& prefix);

// The prefixes with which the most names would have a key.
std::vector<std::string> likely_prefixes(const std::vector<std::string>& names,
                                         const std::vector<std::string>& keys);

}  // namespace ddplaunch
