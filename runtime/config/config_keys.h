#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "runtime/config/config.h"

// The table of config keys. The parser, the command line, the comparison on resume and the tables of
// docs/configuration.md are all derived from it.
namespace zrun {

class ConfigValue;

// The type says how the command line reads a value: a flag needs none, and lists and mappings are YAML. A
// key's reader may narrow its type to a range, or also accept a word such as "auto".
enum class ValueType { flag, flag_or_auto, integer, number, text, list, mapping, any };

// What happens if a key's value differs from the one that a checkpoint was saved with.
enum class OnResume {
  allowed,  // The values are not compared.
  kept,     // The checkpoint's value is used.
  warns,    // The run continues with a warning.
  new_run,  // An automatic resume stops. With a named checkpoint, a new run begins with a warning.
  stops,    // Every resume stops.
};

struct ResumeRule {
  using Record = std::string (*)(const Config&);

  // NOLINTNEXTLINE(google-explicit-constructor): there is no default, so that every key must state its rule.
  constexpr ResumeRule(OnResume rule, Record value = nullptr) : on_change(rule), record(value) {}

  OnResume on_change;
  // The value as text, which all ranks must agree on. Unless changes are allowed, checkpoints store it too,
  // so its spelling must never change. Null if run_facts.cpp records the key's effect instead, such as the
  // digest of the samples.
  Record record;
};

template <class Target>
struct Key {
  std::string_view name;
  ValueType type;
  void (*read)(Target&, const ConfigValue&);  // Throws if the value is invalid. Never gets a null value.
  std::string_view default_text;              // Markdown, like the description.
  std::string_view description;  // If empty, the key shares the previous key's row in the manual.
  ResumeRule resume;
};

// The dataset keys that can be applied only once the whole entry has been read.
struct PendingDatasetKeys {
  std::string type;  // Without its style. Empty for a mapping.
  std::string style_in_type;
  std::string prompt_style;
  std::string conversation;
  std::string field_thinking = "reasoning_content";
  std::string template_thinking_key = "reasoning_content";
  std::optional<std::vector<Split>> train_on_split;
  bool split_thinking = false;
  bool names_split = false;
  bool names_pair = false;  // It has field_prompt or field_completion.
  bool has_only_input_format = false;
};

// An entry of `datasets`, before the top-level keys are applied to it.
struct DatasetEntry {
  DatasetSource source;
  std::vector<Split> splits{Split{}};
  TemplateChoice chat_template;
  std::vector<std::string> subsets{""};
  PendingDatasetKeys pending;
  bool is_for_testing = false;  // It is an entry of `test_datasets`.
};

// The top-level keys, with one group for each table of the manual.
std::span<const std::span<const Key<Config>>> config_key_groups();
const std::vector<Key<Config>>& config_keys();
std::span<const Key<DatasetEntry>> dataset_keys();

// Null if the table has no such top-level key.
const Key<Config>* find_config_key(std::string_view name);

// These functions also know the axolotl keys that zrun ignores or does not support.
std::vector<std::string_view> known_key_names();
std::optional<ValueType> type_of_key(std::string_view name);
[[noreturn]] void reject_unknown_key(std::string_view name,
                                     std::vector<std::string_view> known = known_key_names());

// Each throws an InputError for an unknown key, an unsupported key or an invalid value. A null value leaves
// the default.
enum class KeyEffect { applied, ignored };
KeyEffect apply_key(Config& config, const ConfigValue& value);
KeyEffect apply_key(DatasetEntry& entry, const ConfigValue& value);

}  // namespace zrun
