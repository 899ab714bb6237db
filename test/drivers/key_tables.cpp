// Prints the tables of docs/configuration.md from the key table. Given the page's path, it replaces the
// page's tables instead, in the order in which they appear.

#include <fmt/ranges.h>

#include <fstream>
#include <iostream>

#include "runtime/config/config_keys.h"

namespace zrun {
namespace {

template <class Target>
std::string key_table(std::string_view heading, std::span<const Key<Target>> keys,
                      bool shows_defaults = true) {
  std::string table = shows_defaults ? fmt::format("| {} | Default | Meaning |\n|---|---|---|\n", heading)
                                     : fmt::format("| {} | Condition |\n|---|---|\n", heading);
  for (auto key = keys.begin(); key != keys.end();) {
    const std::string_view description = key->description;
    std::vector<std::string_view> names;
    std::vector<std::string_view> defaults;
    do {
      names.push_back(key->name);
      if (!key->default_text.empty()) defaults.push_back(key->default_text);
      ++key;
    } while (key != keys.end() && key->description.empty());
    table += fmt::format("| `{}` | ", fmt::join(names, "`, `"));
    if (shows_defaults) table += fmt::format("{} | ", fmt::join(defaults, ", "));
    table += fmt::format("{} |\n", description);
  }
  return table;
}

std::string resume_table() {
  std::string table = "| A change to | Effect |\n|---|---|\n";
  for (const auto& [rule, effect] : {std::pair{OnResume::kept, "Ignored"},
                                     {OnResume::warns, "A warning"},
                                     {OnResume::new_run, "Stops an automatic resume; otherwise a warning"},
                                     {OnResume::stops, "Stops any resume"}}) {
    std::vector<std::string_view> names;
    for (const Key<Config>& key : config_keys()) {
      if (key.resume.on_change == rule) names.push_back(key.name);
    }
    table += fmt::format("| `{}` | {} |\n", fmt::join(names, "`, `"), effect);
  }
  return table;
}

std::vector<std::string> all_tables() {
  std::vector<std::string> tables;
  const auto groups = config_key_groups();
  for (const std::span<const Key<Config>>& group : groups) {
    tables.push_back(key_table("Key", group, &group != &groups.back()));
    if (group.front().name == "datasets") tables.push_back(key_table("Dataset key", dataset_keys()));
  }
  tables.push_back(resume_table());
  return tables;
}

int rewrite_page(const char* path, const std::vector<std::string>& tables) {
  std::ifstream page(path);
  std::string text;
  size_t found = 0;
  bool was_in_table = false;
  for (std::string line; std::getline(page, line); was_in_table = line.starts_with('|')) {
    if (!line.starts_with('|')) {
      text += line + "\n";
    } else if (!was_in_table && ++found <= tables.size()) {
      text += tables[found - 1];
    }
  }
  if (found != tables.size()) {
    std::cerr << fmt::format("{} has {} tables, but needs {}; a line '|' marks the place of a new one\n",
                             path, found, tables.size());
    return 1;
  }
  return (std::ofstream(path) << text).flush() ? 0 : 1;
}

}  // namespace
}  // namespace zrun

int main(int argc, char** argv) {
  if (argc > 1) return zrun::rewrite_page(argv[1], zrun::all_tables());
  std::cout << fmt::format("{}", fmt::join(zrun::all_tables(), "\n"));
}
