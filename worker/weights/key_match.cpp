#include "worker/weights/key_match.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <set>

namespace ddplaunch {
namespace {

std::string unwrapped(const std::string& key) {
  std::string dotted = boost::replace_all_copy('.' + key, "._orig_mod.", ".");
  while (dotted.starts_with(".module.")) dotted.erase(0, sizeof "module");
  return dotted.substr(1);
}

}  // namespace

std::map<std::string, std::string> match_keys(const std::vector<std::string>& names,
                                              const std::vector<std::string>& keys,
                                              const std::string& prefix) {
  const std::set<std::string> own_names(names.begin(), names.end());
  std::map<std::string, std::string> matches;
  std::multimap<std::string, std::string> others;
  for (const std::string& key : keys) {
    if (!key.starts_with(prefix)) continue;
    const std::string rest = key.substr(prefix.size());
    if (own_names.contains(rest)) {
      matches[rest] = key;
    } else {
      others.emplace(unwrapped(rest), key);
    }
  }
  for (const std::string& name : names) {
    const std::string bare = unwrapped(name);
    // Two keys for one name are left unmatched, and so are reported.
    if (!matches.contains(name) && others.count(bare) == 1) {
      matches[name] = others.extract(bare).mapped();
    }
  }
  return matches;
}

std::vector<std::string> likely_prefixes(const std::vector<std::string>& names,
                                         const std::vector<std::string>& keys) {
  const std::set<std::string, std::less<>> own_names(names.begin(), names.end());
  std::map<std::string, int> matches;
  int most = 0;
  for (const std::string_view key : keys) {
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
