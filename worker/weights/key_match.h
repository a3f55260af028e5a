#pragma once

#include <map>
#include <string>
#include <vector>

// Matches a file's keys with a module's names.
namespace ddplaunch {

// All three allow for the parts that Python's DistributedDataParallel and torch.compile add to
// keys.

// What follows `prefix` in each key that starts with it.
std::map<std::string, std::string> keys_under(const std::vector<std::string>& keys,
                                              const std::string& prefix);

// The key under `prefix` of each name that has one.
std::map<std::string, std::string> match_keys(const std::vector<std::string>& names,
                                              const std::vector<std::string>& keys,
                                              const std::string& prefix);

// The prefixes with which the most names would have a key.
std::vector<std::string> likely_prefixes(const std::vector<std::string>& names,
                                         const std::vector<std::string>& keys);

}  // namespace ddplaunch
