#pragma once

#include <span>

#include "runtime/config/config_keys.h"

// What the tables of top-level keys and of a dataset's keys share.
namespace zrun {

template <class Target>
struct Key {
  std::string_view name;
  void (*apply)(Target&, const ConfigValue&);
};

// Keys of axolotl that zrun does not act on. Each text holds names, with spaces between them.
struct ForeignKeys {
  std::string_view idle;         // They cannot change the result, whatever their value.
  std::string_view unsupported;  // They are accepted while they are off, or as NAME=A|B with those values.
};

extern const ForeignKeys foreign_top_keys;
extern const ForeignKeys foreign_dataset_keys;

std::vector<std::string_view> foreign_key_names(const ForeignKeys& foreign);

// Throws unless the key is idle or left off.
void accept_foreign_key(const ConfigValue& value, const ForeignKeys& foreign,
                        std::vector<std::string_view> own);

template <class Target>
std::vector<std::string_view> names_of(std::span<const Key<Target>> keys) {
  std::vector<std::string_view> names;
  for (const Key<Target>& key : keys) names.push_back(key.name);
  return names;
}

template <class Target>
KeyEffect apply_from(std::span<const Key<Target>> keys, const ForeignKeys& foreign, Target& target,
                     const ConfigValue& value) {
  const auto key = std::ranges::find(keys, value.key(), &Key<Target>::name);
  if (key == keys.end()) {
    accept_foreign_key(value, foreign, names_of(keys));
    return KeyEffect::none;
  }
  if (!value.node().IsNull()) key->apply(target, value);
  return KeyEffect::applied;
}

void set_template_name(TemplateChoice& choice, const ConfigValue& value);
void set_template_jinja(TemplateChoice& choice, const ConfigValue& value);

}  // namespace zrun
