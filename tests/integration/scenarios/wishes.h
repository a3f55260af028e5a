#pragma once

#include <cstdlib>
#include <map>
#include <string>
#include <vector>

// A scenario's arguments, such as every=5.
class Wishes {
 public:
  explicit Wishes(const std::vector<std::string>& arguments) {
    for (const std::string& word : arguments) {
      values_[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
  }

  bool has(const std::string& name) const { return values_.contains(name); }
  std::string text(const std::string& name) const { return has(name) ? values_.at(name) : ""; }
  int number(const std::string& name, int otherwise = -1) const {
    return has(name) ? std::stoi(text(name)) : otherwise;
  }

 private:
  std::map<std::string, std::string> values_;
};

inline bool is_first_attempt() {
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  return restarts == nullptr || restarts == std::string("0");
}
