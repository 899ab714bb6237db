// Reads a train.cfg and the command line's overrides into a Config, collecting every fault on the way.

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "core/text.h"
#include "core/text_file.h"
#include "runtime/config/config_checks.h"
#include "runtime/config/config_keys.h"
#include "runtime/config/deepspeed_config.h"
#include "runtime/config/key_table.h"
#include "runtime/config/yaml_document.h"

namespace zrun {
namespace {

constexpr int64_t max_config_bytes = 1 * mebi;
constexpr size_t max_reported_faults = 20;

struct Setting {
  ConfigValue value;
  std::string origin;  // The file, or the flag.
  int line = 0;        // 0 for a flag.

  std::string place() const { return line > 0 ? fmt::format("{}:{}", origin, line) : origin; }
};

// YAML takes these lines for plain text, and then complains about something else.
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

// Values other than lists and mappings are taken as typed, so that a path may hold '#' or ':'.
YAML::Node parse_override(const Override& override_flag, const std::string& origin) {
  const std::string& value = override_flag.value;
  for (const char* key :
       {"datasets", "eot_tokens", "lora_target_modules", "chat_template_kwargs", "special_tokens"}) {
    if (override_flag.key == key) return parse_yaml(value, origin).root;
  }
  return value.empty() || value == "null" ? YAML::Node() : YAML::Node(value);
}

bool bears_on_merge(std::string_view key) {
  return key == "base_model" || key == "revision_of_model" || key == "lora_model_dir" ||
         key == "output_dir" || key == "overwrite_output_dir" || key == "threads" ||
         key == "allow_other_base" || key == "sequence_len";
}

// An adapter may come from a training that zrun could not do.
void require_known_key(const ConfigValue& value) {
  Config unused;
  apply_key(unused, {value.key(), YAML::Node()});
}

// A misspelled key may have an anchor too, and settings that nothing merges may be meant to apply. So such a
// key must say by its name that it is none of ours, or be in use and resemble none.
bool only_holds_anchors(const YamlDocument& document, const std::string& key) {
  const auto holder = document.anchor_holders.find(key);
  if (holder == document.anchor_holders.end()) return false;
  if (key.starts_with("x-") || key.starts_with('.')) return true;
  std::vector<std::string_view> known = supported_keys();
  std::ranges::copy(foreign_key_names(foreign_top_keys), std::back_inserter(known));
  return holder->second.is_used && std::ranges::count(known, key) == 0 && !nearest(key, known);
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

    // Later flags beat earlier ones, and flags beat the file.
    for (const Override& flag : overrides | std::views::reverse) {
      const std::string flag_name = "--" + flag.key;
      apply({{flag.key, parse_override(flag, flag_name)}, flag_name});
    }
    for (const Setting& setting : settings_in(root, origin, true)) {
      if (!only_holds_anchors(document, setting.value.key())) apply(setting);
    }
    if (config_.sharding.deepspeed) read_deepspeed_config(*config_.sharding.deepspeed);
    // A key with a fault of its own would only be reported twice here.
    if (faults_.empty() && unsupported_.empty()) check_together(origin);

    // Several datasets may merge the same wrong line.
    std::set<std::string> listed;
    std::erase_if(faults_, [&](const std::string& fault) { return !listed.insert(fault).second; });
    if (const size_t count = faults_.size() + unsupported_.size(); count > 0) {
      faults_.resize(std::min(faults_.size(), max_reported_faults));
      faults_.insert(faults_.end(), unsupported_.begin(), unsupported_.end());
      throw InputError("{}{}", count > 1 ? fmt::format("{} faults in the configuration:\n  ", count) : "",
                       fmt::join(faults_, "\n  "));
    }
    settle_config(config_, valid_, idle_);
    return config_;
  }

 private:
  template <class Action>
  void noting_faults(const std::string& place, const Action& action) {
    try {
      action();
    } catch (const UnsupportedKey& error) {
      // All are listed, so that one edit can remove them, but once each.
      const auto is_same = [&](const std::string& listed) {
        return listed.ends_with(std::string(": ") + error.what());
      };
      if (std::ranges::none_of(unsupported_, is_same)) {
        unsupported_.push_back(fmt::format("{}: {}", place, error.what()));
      }
    } catch (const InputError& error) {
      faults_.push_back(fmt::format("{}: {}", place, error.what()));
    }
  }

  std::vector<Setting> settings_in(const YAML::Node& mapping, const std::string& origin, bool has_lines) {
    std::vector<Setting> settings;
    std::set<std::string> keys;
    for (const auto& entry : mapping) {
      if (faults_.size() > max_reported_faults) break;
      const Setting setting{
          {entry.first.Scalar(), entry.second}, origin, has_lines ? entry.first.Mark().line + 1 : 0};
      if (keys.insert(setting.value.key()).second) {
        settings.push_back(setting);
      } else {
        faults_.push_back(
            fmt::format("{}: {} is set twice; keep one", setting.place(), in_quotes(setting.value.key())));
      }
    }
    return settings;
  }

  void note_effect(KeyEffect effect, const ConfigValue& value) {
    if (effect == KeyEffect::none && !value.is_off() && std::ranges::count(idle_, value.key()) == 0) {
      idle_.push_back(value.key());
    }
  }

  void apply(const Setting& setting) {
    const ConfigValue& value = setting.value;
    if (faults_.size() > max_reported_faults || !seen_.insert(value.key()).second) return;
    if (!value.node().IsNull()) given_.insert(value.key());
    noting_faults(setting.place(), [&] {
      if (required_ == RequiredKeys::for_merging && !bears_on_merge(value.key())) {
        return require_known_key(value);
      }
      note_effect(apply_key(config_, value), value);
      if (value.node().IsNull()) return;
      valid_.emplace(value.key(), GivenKey{value, setting.place(), setting.line == 0});
      if (value.key() != "datasets") return;
      if (value.node().size() == 0) {
        throw InputError("datasets is empty; add an entry such as '- path: data.jsonl'");
      }
      for (const YAML::Node& entry : value.node()) {
        read_dataset({{"a dataset", entry}, setting.origin, setting.line > 0 ? entry.Mark().line + 1 : 0});
      }
    });
  }

  void read_dataset(const Setting& entry) {
    if (faults_.size() > max_reported_faults) return;
    noting_faults(entry.place(), [&] {
      if (!entry.value.node().IsMap()) entry.value.reject("'key: value' lines, as in '- path: data.jsonl'");
      DatasetEntry& dataset = datasets_.emplace_back(entry.place(), DatasetEntry{}).second;
      const size_t earlier_faults = faults_.size();
      for (const Setting& setting : settings_in(entry.value.node(), entry.origin, entry.line > 0)) {
        noting_faults(setting.place(),
                      [&] { note_effect(apply_dataset_key(dataset, setting.value), setting.value); });
      }
      if (dataset.source.path.empty() && faults_.size() == earlier_faults) {
        throw InputError("this dataset has no 'path'");
      }
    });
  }

  void read_deepspeed_config(const Path& path) {
    noting_faults(valid_.at("deepspeed").place, [&] {
      DeepSpeedOutcome outcome = apply_deepspeed_config(path, valid_, config_);
      given_.merge(outcome.supplied_keys);
      std::ranges::move(outcome.faults, std::back_inserter(faults_));
    });
  }

  void check_together(const std::string& origin) {
    const auto fault = [&](const std::string& text) { faults_.push_back(origin + ": " + text); };
    for (const char* key : {"base_model", "datasets", "learning_rate"}) {
      if (!given_.contains(key)) fault(fmt::format("'{}' is missing, and has no default", key));
      if (required_ != RequiredKeys::for_training) break;
    }
    for (const std::string& text : faults_between_keys(config_, valid_, required_)) fault(text);
    noting_faults(origin, [&] { config_.data.chat_template.text(); });
    if (!faults_.empty()) return;
    for (const auto& placed : datasets_) {
      noting_faults(placed.first, [&] { append_dataset(config_, placed.second); });
    }
  }

  RequiredKeys required_;
  Config config_;
  std::set<std::string> seen_;
  std::set<std::string> given_;  // Seen, and not null.
  GivenKeys valid_;
  std::vector<std::string> idle_;
  std::vector<std::pair<std::string, DatasetEntry>> datasets_;  // With their places.
  std::vector<std::string> faults_;
  std::vector<std::string> unsupported_;
};

}  // namespace

Config load_config(const Path& path, const std::vector<Override>& overrides, RequiredKeys required) {
  return ConfigReader(required).read(path, overrides);
}

}  // namespace zrun
