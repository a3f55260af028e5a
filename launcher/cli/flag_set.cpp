#include "launcher/cli/flag_set.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <iostream>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

std::string underscore_spellings(const std::string& names) {
  std::string spellings;
  for (std::string name : split_list(names)) {
    if (name.find('-', 2) == std::string::npos) continue;
    std::replace(name.begin() + 2, name.end(), '-', '_');
    spellings += (spellings.empty() ? "" : ",") + name;
  }
  return spellings;
}

}  // namespace

FlagSet::FlagSet(const std::string& usage, const std::string& description, std::string footer)
    : app_(std::make_unique<CLI::App>(description, "ddplaunch")), footer_(std::move(footer)) {
  app_->usage("Usage: " + usage)->allow_extras();
  app_->get_help_ptr()->group(group_);
  app_->set_version_flag("--version", "ddplaunch " DDPLAUNCH_VERSION " (" DDPLAUNCH_BUILT_WITH ")")
      ->group(group_);
}

FlagSet::~FlagSet() = default;

void FlagSet::add(const Flag& flag, const Store& store) {
  Entry& entry = *entries_.emplace_back(std::make_unique<Entry>(flag, store));
  const auto take = [this, &entry,
                     source = split_list(flag.names).front()](const std::string& text) {
    if (text.starts_with("--") && flag_named(text.substr(0, text.find('='))) != nullptr) {
      throw Error(kExitUsage,
                  "{} has no value, as the next word is the flag {}. Give it one, and put a shell "
                  "variable that may be empty in quotes.",
                  source, text);
    }
    entry.given = true;
    entry.store(text, source);
  };
  const auto spell = [&](const std::string& names, const std::string& group) {
    CLI::Option* option =
        flag.values != nullptr
            ? app_->add_option_function<std::string>(names, take)->type_name(flag.values)
            : app_->add_flag_function(names, [take](std::int64_t on) { take(on > 0 ? "1" : "0"); });
    option->description(flag.help != nullptr ? flag.help : "")->group(group)->trigger_on_parse();
  };
  spell(flag.names, flag.help != nullptr ? group_ : "");
  if (const auto others = underscore_spellings(flag.names); !others.empty()) spell(others, "");
}

void FlagSet::add_switch(const Flag& flag, bool& target) { add(flag, parse_switch, target); }

void FlagSet::stop_at_program() { app_->prefix_command(); }

const FlagSet::Flag* FlagSet::flag_named(std::string word) const {
  std::ranges::replace(word, '_', '-');
  for (const auto& entry : entries_) {
    if (std::ranges::count(split_list(entry->flag.names), word) > 0) return &entry->flag;
  }
  return nullptr;
}

// CLI11 reads --flag= as --flag, and would take the next word as its value.
void FlagSet::separate_empty_values(std::vector<std::string>& words) const {
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    if (!word->starts_with('-') && app_->get_prefix_command()) return;  // The rest is PROGRAM's.
    const bool is_empty = word->ends_with('=');
    const Flag* flag = flag_named(word->substr(0, word->size() - (is_empty ? 1 : 0)));
    if (flag == nullptr || flag->values == nullptr) continue;
    if (is_empty) {
      word->pop_back();
      word = words.emplace(word + 1);
    } else if (word + 1 != words.end()) {
      ++word;
    }
  }
}

std::vector<std::string> FlagSet::candidates_for_last(const std::vector<std::string>& words) const {
  std::vector<std::string> candidates;
  for (std::size_t index = 0; index + 1 < words.size(); ++index) {
    if (!words[index].starts_with('-') && app_->get_prefix_command()) {
      return {};  // The last word is an argument of PROGRAM.
    }
    const Flag* flag = flag_named(words[index]);
    if (flag == nullptr || flag->values == nullptr) continue;
    index += words[index + 1] == "=" ? 2 : 1;  // Bash passes "=" as a separate word.
    if (index + 1 < words.size()) continue;
    boost::split(candidates, std::string(flag->values), [](char one) { return one == '|'; });
    std::erase_if(candidates,
                  [](const auto& word) { return !boost::all(word, boost::is_lower()); });
    return candidates;
  }
  if (!words.back().starts_with('-')) return offered_ ? offered_() : candidates;
  candidates = {"--help", "--version"};
  for (const auto& entry : entries_) {
    if (entry->flag.help != nullptr) candidates.push_back(split_list(entry->flag.names).front());
  }
  return candidates;
}

std::optional<std::vector<std::string>> FlagSet::parse(TypedWords typed,
                                                       const Variables& environment) {
  std::vector<std::string>& words = typed.words;
  if (typed.wants_completions) {
    for (const std::string& candidate : candidates_for_last(words)) {
      if (candidate.starts_with(words.back())) std::cout << candidate << '\n';
    }
    return std::nullopt;
  }
  separate_empty_values(words);
  try {
    std::ranges::reverse(words);  // CLI11 takes words from the back.
    app_->parse(words);
  } catch (const CLI::CallForHelp& help) {
    app_->exit(help);
    if (!footer_.empty()) std::cout << '\n' << footer_ << '\n';
    return std::nullopt;
  } catch (const CLI::Success& shown) {
    app_->exit(shown);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw Error(kExitUsage, "{}. See --help.", error.what());
  }
  for (const auto& entry : entries_) {
    for (const std::string& name : entry->flag.variables) {
      const auto text = find_variable(environment, name);
      if (text && !std::exchange(entry->given, true)) entry->store(*text, name);
    }
  }
  return app_->remaining();
}

}  // namespace ddplaunch
