// Reads a config file and the command line's overrides into a Config, and collects all errors for one report.

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "core/text.h"
#include "core/text_file.h"
#include "runtime/config/config_checks.h"
#include "runtime/config/evaluation_keys.h"
#include "runtime/config/streaming_keys.h"
#include "runtime/config/yaml_document.h"

namespace zrun {
namespace {

constexpr int64_t max_config_bytes = 1 * mebi;
constexpr size_t max_reported_errors = 20;

struct Setting {
  ConfigValue value;
  std::string origin;  // The file, or the flag.
  int line = 0;        // 0 for a flag.

  std::string place() const { return line > 0 ? fmt::format("{}:{}", origin, line) : origin; }
};

// A YAML parser reads these common mistakes as plain text, and then reports a misleading error.
void refuse_other_syntaxes(std::string_view text, const std::string& origin) {
  constexpr std::string_view key_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (line.starts_with("```")) {
      throw InputError("{}:{}: remove the Markdown fence {}", origin, number, in_quotes(line));
    }
    const std::string_view key = line.substr(0, line.find_first_not_of(key_letters));
    const std::string_view rest = trim(line.substr(key.size()));
    if (key.empty() || rest.empty()) continue;
    if (rest.starts_with(":\xc2\xa0")) {
      throw InputError("{}:{}: a non-breaking space follows {}; type a plain one", origin, number,
                       in_quotes(key));
    }
    const bool cramped = rest[0] == ':' && rest.size() > 1 && rest[1] != ' ' && rest[1] != '\t';
    if (rest[0] == '=' || cramped) {
      throw InputError("{}:{}: the file is YAML; write {}, not {}", origin, number,
                       in_quotes(fmt::format("{}: {}", key, trim(rest.substr(1)))), in_quotes(line));
    }
  }
}

// Only lists and mappings are parsed as YAML, so that a path may contain '#' or ':'.
YAML::Node parse_override(const Override& flag, const std::string& origin) {
  const std::optional<ValueType> type = type_of_key(flag.key);
  const bool is_bracketed = flag.value.starts_with('[') || flag.value.starts_with('{');
  if (type == ValueType::list || type == ValueType::mapping || (type == ValueType::any && is_bracketed)) {
    return parse_yaml(flag.value, origin).root;
  }
  return flag.value.empty() || flag.value == "null" ? YAML::Node() : YAML::Node(flag.value);
}

// A merge checks only the names of the other keys, because the adapter may come from a job that zrun cannot
// train.
bool affects_merge(std::string_view key) {
  return is_among(key,
                  {"base_model", "revision_of_model", "lora_model_dir", "output_dir", "overwrite_output_dir",
                   "threads", "allow_other_base", "sequence_len", "adapter", "load_in_4bit", "load_in_8bit",
                   "bnb_config_kwargs", "bf16", "bfloat16", "fp16", "float16"});
}

// An anchor must not hide a misspelled key, or settings that the user expects to apply. So the key must
// either be marked by its prefix, or be used by an alias and not resemble a known key.
bool only_holds_anchors(const YamlDocument& document, const std::string& key) {
  const auto holder = document.anchor_holders.find(key);
  if (holder == document.anchor_holders.end()) return false;
  if (key.starts_with("x-") || key.starts_with('.')) return true;
  return holder->second && !type_of_key(key) && !meant_key(key, known_key_names());
}

class ConfigReader {
 public:
  explicit ConfigReader(RequiredKeys required) : required_(required) {}

  Config read(const Path& path, const std::vector<Override>& overrides) {
    const std::string origin = path.string();
    const std::string text = read_text_file(path, max_config_bytes);
    refuse_other_syntaxes(text, origin);
    const YamlDocument document = parse_yaml(text, origin);
    const YAML::Node& root = document.root;
    if (!root.IsMap() && !root.IsNull()) {
      throw InputError("{}: expected YAML with 'key: value' lines, as in examples/train.cfg", origin);
    }

    // The first value of a key wins, so the last flag goes first and the file goes last.
    for (const Override& flag : overrides | std::views::reverse) {
      const std::string flag_name = "--" + flag.key;
      apply({{flag.key, parse_override(flag, flag_name)}, flag_name});
    }
    for (const Setting& setting : settings_in(root, origin, true)) {
      if (!only_holds_anchors(document, setting.value.key())) apply(setting);
    }
    if (const std::optional<Path>& file = config_.sharding.deepspeed) {
      collect_errors(valid_.at("deepspeed").place, [&] {
        given_.merge(apply_deepspeed_config(*file, valid_, config_, leftovers_, errors_));
      });
    }
    collect_errors(origin, [&] { apply_fsdp_keys(config_, valid_, leftovers_); });
    leftovers_.report(config_, errors_);
    // A key that already has an error would be reported a second time.
    if (errors_.empty() && unsupported_.empty()) check_combinations(origin);

    // Several datasets may get the same wrong line through a merge key.
    std::set<std::string> listed;
    std::erase_if(errors_, [&](const std::string& error) { return !listed.insert(error).second; });
    if (const size_t count = errors_.size() + unsupported_.size(); count > 0) {
      errors_.resize(std::min(errors_.size(), max_reported_errors));
      errors_.insert(errors_.end(), unsupported_.begin(), unsupported_.end());
      throw InputError("{}{}", count > 1 ? fmt::format("{} errors in the configuration:\n  ", count) : "",
                       fmt::join(errors_, "\n  "));
    }
    resolve_settings(config_, valid_, ignored_);
    describe_for_trackers(config_, valid_, path, overrides);
    return config_;
  }

 private:
  template <class Action>
  void collect_errors(const std::string& place, const Action& action) {
    try {
      action();
    } catch (const UnsupportedKey& error) {
      // Every unsupported key is listed once, with no limit, so that one edit can fix them all.
      const auto is_same = [&](const std::string& listed) {
        return listed.ends_with(std::string(": ") + error.what());
      };
      if (std::ranges::none_of(unsupported_, is_same)) {
        unsupported_.push_back(fmt::format("{}: {}", place, error.what()));
      }
    } catch (const InputError& error) {
      errors_.push_back(fmt::format("{}: {}", place, error.what()));
    }
  }

  std::vector<Setting> settings_in(const YAML::Node& mapping, const std::string& origin, bool has_lines) {
    std::vector<Setting> settings;
    std::set<std::string> keys;
    for (const auto& entry : mapping) {
      if (errors_.size() > max_reported_errors) break;
      const Setting setting{
          {entry.first.Scalar(), entry.second}, origin, has_lines ? entry.first.Mark().line + 1 : 0};
      if (keys.insert(setting.value.key()).second) {
        settings.push_back(setting);
      } else {
        errors_.push_back(
            fmt::format("{}: {} is set twice; keep one", setting.place(), in_quotes(setting.value.key())));
      }
    }
    return settings;
  }

  void note_effect(KeyEffect effect, const ConfigValue& value) {
    if (effect == KeyEffect::ignored && !value.is_off() && std::ranges::count(ignored_, value.key()) == 0) {
      ignored_.push_back(value.key());
    }
  }

  // A file collects keys over the years, but whatever is typed on the command line is meant to count.
  void set_aside_unknown_key(const Setting& setting) {
    if (setting.line == 0) reject_unknown_key(setting.value.key());
    refuse_if_meant_to_count(setting.value);
    leftovers_.add(setting.value.key(), setting.place());
  }

  void apply(const Setting& setting) {
    const ConfigValue& value = setting.value;
    if (errors_.size() > max_reported_errors || !seen_.insert(value.key()).second) return;
    if (!value.node().IsNull()) given_.insert(value.key());
    collect_errors(setting.place(), [&] {
      if (!type_of_key(value.key())) return set_aside_unknown_key(setting);
      if (required_ == RequiredKeys::for_merging && !affects_merge(value.key())) return;
      note_effect(apply_key(config_, value), value);
      if (value.node().IsNull()) return;
      valid_.emplace(value.key(), GivenKey{value, setting.place(), setting.line == 0});
      if (value.key() == "pretraining_dataset" && !value.is_off()) read_pretraining_datasets(setting);
      const bool is_for_testing = value.key() == "test_datasets" && !value.is_off();
      if (value.key() != "datasets" && !is_for_testing) return;
      if (value.node().size() == 0) {
        throw InputError("datasets is empty; add an entry such as '- path: data.jsonl'");
      }
      for (const YAML::Node& entry : value.node()) {
        read_dataset({{"a dataset", entry}, setting.origin, setting.line > 0 ? entry.Mark().line + 1 : 0},
                     is_for_testing);
      }
    });
  }

  void read_dataset(const Setting& entry, bool is_for_testing) {
    if (errors_.size() > max_reported_errors) return;
    collect_errors(entry.place(), [&] {
      if (!entry.value.node().IsMap()) entry.value.reject("'key: value' lines, as in '- path: data.jsonl'");
      DatasetEntry& dataset = datasets_.emplace_back(entry.place(), DatasetEntry{}).second;
      dataset.is_for_testing = is_for_testing;
      const size_t earlier_errors = errors_.size();
      for (const Setting& setting : settings_in(entry.value.node(), entry.origin, entry.line > 0)) {
        collect_errors(setting.place(),
                       [&] { note_effect(apply_key(dataset, setting.value), setting.value); });
      }
      if (dataset.source.path.empty() && errors_.size() == earlier_errors) {
        throw InputError("this dataset has no 'path'");
      }
    });
  }

  void read_pretraining_datasets(const Setting& list) {
    given_.insert("datasets");
    const auto entries = pretraining_entries(list.value);
    for (const auto& [entry, line] : entries) {
      read_dataset({{"a dataset", entry}, list.origin, list.line > 0 ? line : 0}, false);
    }
    if (entries.size() > 1) {
      config_.notices.emplace_back("using every entry of pretraining_dataset; axolotl reads only the first");
    }
  }

  void check_combinations(const std::string& origin) {
    const auto error = [&](const std::string& text) { errors_.push_back(origin + ": " + text); };
    for (const char* key : {"base_model", "datasets", "learning_rate"}) {
      if (!given_.contains(key)) error(fmt::format("'{}' is missing, and has no default", key));
      if (required_ != RequiredKeys::for_training) break;
    }
    collect_errors(origin, [&] { apply_schedule_keys(config_, valid_); });
    collect_errors(origin, [&] { check_optimizer_arguments(config_, valid_); });
    for (const std::string& text : find_conflicts(config_, valid_, required_)) error(text);
    collect_errors(origin, [&] { config_.data.chat_template.text(); });
    if (!errors_.empty()) return;
    for (const auto& placed : datasets_) {
      collect_errors(placed.first, [&] { append_dataset(config_, placed.second); });
    }
    if (!errors_.empty()) return;
    for (const std::string& text : find_evaluation_conflicts(config_)) error(text);
  }

  RequiredKeys required_;
  Config config_;
  std::set<std::string> seen_;
  std::set<std::string> given_;  // Seen, and not null.
  GivenKeys valid_;
  std::vector<std::string> ignored_;
  LeftoverKeys leftovers_;
  std::vector<std::pair<std::string, DatasetEntry>> datasets_;  // With their places.
  std::vector<std::string> errors_;
  std::vector<std::string> unsupported_;
};

}  // namespace

Config load_config(const Path& path, const std::vector<Override>& overrides, RequiredKeys required) {
  return ConfigReader(required).read(path, overrides);
}

}  // namespace zrun
