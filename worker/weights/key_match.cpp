#include "worker/weights/key_match.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <set>

namespace ddplaunch {
namespace {

// Without the parts that torch.compile and activation checkpointing add, and a leading one of
// DDP's.
std::string unwrapped(const std::string& key) {
  std::string dotted = '.' + key;
  for (const char* part :
       {"._orig_mod.", "._checkpoint_wrapped_module.", "._fsdp_wrapped_module."}) {
    boost::replace_all(dotted, part, ".");
  }
  while (dotted.starts_with(".module.")) dotted.erase(0, sizeof "module");
  return dotted.substr(1);
}

// DDP may wrap any part of a model. This is the last try, as a model may also call a part "module".
std::string fully_unwrapped(const std::string& key) {
  std::string bare = unwrapped(key);
  for (std::size_t found = 0; (found = bare.find(".module.", found)) != std::string::npos;) {
    bare.erase(found, sizeof "module");
  }
  return bare;
}

std::string as_it_is(const std::string& key) { return key; }

}  // namespace

std::map<std::string, std::string> keys_under(const std::vector<std::string>& keys,
                                              const std::string& prefix) {
  std::map<std::string, std::string> rests;
  for (const auto simplify : {as_it_is, unwrapped, fully_unwrapped}) {
    const std::string start = simplify(prefix);
    for (const std::string& key : keys) {
      const std::string simple = simplify(key);
      if (simple.starts_with(start)) rests[key] = simple.substr(start.size());
    }
    if (!rests.empty()) break;
  }
  return rests;
}

std::map<std::string, std::string> match_keys(const std::vector<std::string>& names,
                                              const std::vector<std::string>& keys,
                                              const std::string& prefix) {
  std::map<std::string, std::string> unmatched = keys_under(keys, prefix);
  std::map<std::string, std::string> matches;
  for (const auto simplify : {as_it_is, unwrapped, fully_unwrapped}) {
    std::multimap<std::string, std::string> candidates;
    for (const auto& [key, rest] : unmatched) candidates.emplace(simplify(rest), key);
    for (const std::string& name : names) {
      // Two keys for one name are left unmatched, and so are reported.
      if (matches.contains(name) || candidates.count(simplify(name)) != 1) continue;
      matches[name] = candidates.extract(simplify(name)).mapped();
      unmatched.erase(matches[name]);
    }
  }
  return matches;
}

std::vector<std::string> likely_prefixes(const std::vector<std::string>& names,
                                         const std::vector<std::string>& keys) {
  std::set<std::string, std::less<>> own_names;
  for (const std::string& name : names) own_names.insert(fully_unwrapped(name));
  std::map<std::string, int> matches;
  int most = 0;
  for (const std::string& wrapped : keys) {
    const std::string bare = fully_unwrapped(wrapped);
    const std::string_view key = bare;
    for (std::size_t cut = 0; cut < key.size(); ++cut) {
      if ((key[cut] != '.' && key[cut] != '/') || !own_names.contains(key.substr(cut + 1))) {
        continue;
      }
      most = std::max(most, ++matches[std::string(key.substr(0, cut + 1))]);
    }
  }
  std::vector<std::string> prefixes;
  for (const auto& [prefix, count] : matches) {
    if (count == most && prefixes.size() < 3) prefixes.push_back(prefix);
  }
  return prefixes;
}

}  // namespace ddplaunch
