#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}  // namespace CLI

namespace ddplaunch {

// The words after a command's name.
struct TypedWords {
  std::vector<std::string> words;
  bool wants_completions = false;  // A shell asks how the last word can be completed.
};

// The flags of one command. Each may be written with dashes or with underscores.
class FlagSet {
 public:
  // `source` names the flag or variable, for a usage Error.
  using Store = std::function<void(std::string_view text, std::string_view source)>;

  struct Flag {
    std::string names;             // As in "--tee,-t".
    const char* values = nullptr;  // As in "N". Null for a switch, whose text is 1 or 0.
    const char* help = nullptr;    // Null hides the flag from --help.
    // Without the flag, the first of these variables that is set gives the value.
    std::vector<std::string> variables{};
  };

  // The footer is printed as it is.
  FlagSet(const std::string& usage, const std::string& description, std::string footer);
  FlagSet(const FlagSet&) = delete;
  FlagSet& operator=(const FlagSet&) = delete;
  ~FlagSet();

  // Later flags are listed under this heading.
  void begin_group(std::string heading) { group_ = std::move(heading); }
  void add(const Flag& flag, const Store& store);
  void add_switch(const Flag& flag, bool& target);
  template <class Parse, class Target>
  void add(const Flag& flag, Parse convert, Target& target) {
    add(flag, [convert, &target](std::string_view text, std::string_view source) {
      target = convert(text, source);
    });
  }

  // After this call, parsing stops at the first word that is not a flag.
  void stop_at_program();

  // Sets the completions for a word that is not a flag. Without any, the shell offers files.
  void offer(std::function<std::vector<std::string>()> words) { offered_ = std::move(words); }

  // Returns the words that are not flags. Returns nothing after printing the help, the version or
  // completions.
  std::optional<std::vector<std::string>> parse(TypedWords typed, const Variables& environment);

 private:
  struct Entry {
    Flag flag;
    Store store;
    bool given = false;
  };

  const Flag* flag_named(std::string word) const;
  void separate_empty_values(std::vector<std::string>& words) const;
  std::vector<std::string> candidates_for_last(const std::vector<std::string>& words) const;

  std::unique_ptr<CLI::App> app_;
  std::string footer_;
  std::function<std::vector<std::string>()> offered_;
  std::string group_ = "Flags";
  std::vector<std::unique_ptr<Entry>> entries_;
};

inline std::string as_typed(std::string_view text, std::string_view /*source*/) {
  return std::string(text);
}

}  // namespace ddplaunch
