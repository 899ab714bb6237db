#include "checkpoint/peft_config.h"

#include <charconv>
#include <cmath>

#include "checkpoint/model_files.h"
#include "checkpoint/name_pattern.h"
#include "core/lora_names.h"
#include "core/text.h"
#include "core/text_file.h"

namespace zrun {
namespace {

// zrun applies these, or they only describe the adapter and its training. Any other key that is set may
// change the arithmetic, in this PEFT or a later one.
// clang-format off
constexpr auto known_lora_keys = std::to_array<std::string_view>({
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying",
    "eva_config", "exclude_modules", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "loftq_config", "lora_alpha", "lora_bias", "lora_dropout", "megatron_core",
    "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "task_type", "trainable_token_indices", "use_dora", "use_rslora"});
// clang-format on

constexpr int64_t peft_default_rank = 8;
constexpr double peft_default_alpha = 8;

std::string origin_of(const JsonFields& fields, std::string_view key) {
  return fmt::format("{}: {}", fields.origin(), key);
}

// As in PEFT, a string is a regular expression for the whole module name, and a list holds names or suffixes.
struct ModuleNames {
  ModuleNames(const JsonFields& fields, std::string_view key) {
    if (fields.optional(key).is_string()) {
      pattern.emplace(fields.text(key), origin_of(fields, key), NamePattern::Extent::whole);
    } else {
      for (const std::string& name : fields.texts(key)) names.insert(name);
    }
  }

  bool contain(const std::string& module) const {
    if (pattern) return pattern->match(module).has_value();
    for (std::string_view rest = module; !names.contains(rest); rest.remove_prefix(rest.find('.') + 1)) {
      if (rest.find('.') == std::string_view::npos) return false;
    }
    return true;
  }

  std::optional<NamePattern> pattern;
  std::set<std::string, std::less<>> names;
};

using PatternValues = std::vector<std::pair<NamePattern, double>>;

// The first pattern that matches counts, so these are in the order of the file.
PatternValues read_pattern_values(const JsonFields& fields, const OrderedJson& in_order,
                                  const std::string& key, bool is_rank) {
  PatternValues values;
  if (!fields.has(key)) return values;
  const JsonFields patterns = fields.object(key);
  for (const auto& entry : in_order.at(key).items()) {
    values.emplace_back(NamePattern(fmt::format(R"((.*\.)?({})$)", entry.key()), origin_of(fields, key)),
                        is_rank ? static_cast<double>(patterns.integer(entry.key(), 1, mebi))
                                : patterns.positive(entry.key()));
  }
  return values;
}

double value_for(const PatternValues& values, const std::string& module, double fallback) {
  const auto found =
      std::ranges::find_if(values, [&](const auto& each) { return each.first.match(module).has_value(); });
  return found == values.end() ? fallback : found->second;
}

void refuse_other_kinds_of_lora(const Json& json, const JsonFields& fields) {
  if (fields.text("peft_type") != "LORA") fields.refuse_unsupported("peft_type", "zrun supports only LORA");
  if (fields.has("alora_invocation_tokens")) {
    fields.refuse_unsupported("alora_invocation_tokens",
                              "an activated LoRA cannot be merged, so load it with PEFT");
  }
  for (const auto& [key, value] : json.items()) {
    if (value.empty() || value == false || std::ranges::count(known_lora_keys, key) > 0) continue;
    fields.refuse_unsupported(key, "use PEFT for this adapter");
  }
  if (const Json& start = fields.optional("init_lora_weights");
      start.is_string() && start != "gaussian" && start != "orthogonal" && start != "eva") {
    fields.refuse_unsupported("init_lora_weights",
                              "it changes the model's own weights too, so merge with PEFT, or convert the "
                              "adapter to a plain LoRA there");
  }
}

AdapterConfig read_default_settings(const JsonFields& fields) {
  return {fields.integer_or("r", 1, mebi, peft_default_rank),
          fields.positive_or("lora_alpha", peft_default_alpha), fields.probability_or("lora_dropout", 0),
          fields.flag_or("use_rslora", false)};
}

}  // namespace

double AdapterConfig::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

std::string AdapterConfig::json(const std::string& base_model,
                                const std::vector<std::string>& target_modules) const {
  const bool is_whole = alpha == std::floor(alpha) && alpha < gibi;
  Json fields{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_model},
              {"r", rank},
              {"lora_alpha", is_whole ? Json(static_cast<int64_t>(alpha)) : Json(alpha)},
              {"lora_dropout", dropout},
              {"use_rslora", rank_stabilized},
              {"target_modules", target_modules},
              {"bias", "none"},
              {"fan_in_fan_out", false},
              {"inference_mode", true},
              {"modules_to_save", modules_to_save.empty() ? Json() : Json(modules_to_save)}};
  if (!token_rows.empty()) {
    fields["trainable_token_indices"] = token_rows.contains("") ? Json(token_rows.at("")) : Json(token_rows);
  }
  return fields.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

struct PeftConfig::Rules {
  Rules(const JsonFields& fields, const OrderedJson& in_order)
      : targets(fields, "target_modules"),
        excluded(fields, "exclude_modules"),
        saved(fields.texts("modules_to_save")),
        layers(fields.indices("layers_to_transform", gibi)),
        ranks(read_pattern_values(fields, in_order, "rank_pattern", true)),
        alphas(read_pattern_values(fields, in_order, "alpha_pattern", false)) {
    for (const std::string& name : saved) {
      never_adapted.emplace_back(fmt::format(R"((^|.*\.){}($|\..*))", name),
                                 origin_of(fields, "modules_to_save"));
    }
    std::vector<std::string> lists = fields.texts("layers_pattern");
    if (lists.empty() || (lists.size() == 1 && lists.front().empty())) lists = {"[^.]*"};
    for (const std::string& list : lists) {
      layer_finders.emplace_back(fmt::format(R"(.*\.{}\.(\d+)\.)", list),
                                 origin_of(fields, "layers_pattern"));
    }
    read_tokens(fields);
    refuse_unclear_layers(fields);
  }

  void read_tokens(const JsonFields& fields) {
    constexpr std::string_view key = "trainable_token_indices";
    if (fields.optional(key).is_object()) {
      for (const auto& entry : fields.optional(key).items()) {
        tokens[entry.key()] = fields.object(key).indices(entry.key(), gibi);
      }
    } else if (fields.has(key)) {
      tokens[""] = fields.indices(key, gibi);
    }
  }

  // A full module name bypasses layers_to_transform, but PEFT may first shorten the names in a long list.
  void refuse_unclear_layers(const JsonFields& fields) const {
    constexpr size_t shortened_from = 20;
    if (targets.pattern && fields.has("layers_to_transform")) {
      fields.reject("layers_to_transform", "null when target_modules is a string");
    }
    const auto escapes = [&](const std::string& name) { return layer_of(name) && !is_in_layers(name); };
    if (targets.names.size() >= shortened_from && std::ranges::any_of(targets.names, escapes)) {
      fields.refuse_unsupported("layers_to_transform",
                                "target_modules names other layers too, so remove one of them");
    }
  }

  std::optional<int64_t> layer_of(const std::string& module) const {
    for (const NamePattern& finder : layer_finders) {
      const std::optional<std::string> digits = finder.match(module);
      if (!digits) continue;
      int64_t layer = -1;
      std::from_chars(digits->data(), digits->data() + digits->size(), layer);
      return layer;
    }
    return std::nullopt;
  }

  bool is_in_layers(const std::string& module) const {
    return layers.empty() || std::ranges::count(layers, layer_of(module).value_or(-1)) > 0;
  }

  ModuleNames targets;
  ModuleNames excluded;
  std::vector<std::string> saved;
  std::vector<int64_t> layers;
  PatternValues ranks;
  PatternValues alphas;
  std::vector<NamePattern> never_adapted;
  std::vector<NamePattern> layer_finders;
  std::map<std::string, std::vector<int64_t>> tokens;  // By the end of a module's name.
};

PeftConfig::PeftConfig(const Path& path) : text(read_text_file(path, max_model_config_bytes)) {
  const Json json = parse_json(text, path.string());
  const JsonFields fields(json, path.string());
  refuse_other_kinds_of_lora(json, fields);
  defaults = read_default_settings(fields);
  const Json& target_modules = fields.required("target_modules");
  targets_all_linear =
      target_modules.is_string() && to_lower_ascii(fields.text("target_modules")) == "all-linear";
  uses_dora = fields.flag_or("use_dora", false);
  has_lora_bias = fields.flag_or("lora_bias", false);
  if (uses_dora && has_lora_bias) fields.reject("lora_bias", "false when use_dora is true");
  starts_at_zero = fields.optional("init_lora_weights") != false && !uses_dora;
  constexpr int64_t most_patterns = 64 * kibi;
  rules_ = std::make_shared<const Rules>(fields, parse_ordered_json(text, path.string(), most_patterns));
  ties_saved_head = fields.flag_or("ensure_weight_tying", false) &&
                    std::ranges::count(rules_->saved, "embed_tokens") > 0 && !saves_whole("lm_head");
  trains_tokens = !rules_->tokens.empty();
  defaults.modules_to_save = rules_->saved;
  defaults.token_rows = rules_->tokens;
}

bool PeftConfig::targets(const std::string& module) const {
  const auto matches = [&](const NamePattern& pattern) { return pattern.match(module).has_value(); };
  if (rules_->excluded.contain(module) || std::ranges::any_of(rules_->never_adapted, matches)) return false;
  if (targets_all_linear) {
    return !module.ends_with("lm_head") && !module.ends_with("embed_tokens") && module != "embed_out";
  }
  return rules_->targets.names.contains(module) ||
         (rules_->targets.contain(module) && rules_->is_in_layers(module));
}

bool PeftConfig::saves_whole(std::string_view module) const {
  return std::ranges::any_of(rules_->saved,
                             [&](const std::string& entry) { return is_saved_by(module, entry); });
}

AdapterConfig PeftConfig::settings_of(const std::string& module) const {
  AdapterConfig settings = defaults;
  settings.rank = static_cast<int64_t>(value_for(rules_->ranks, module, static_cast<double>(defaults.rank)));
  settings.alpha = value_for(rules_->alphas, module, defaults.alpha);
  return settings;
}

std::vector<int64_t> PeftConfig::trained_tokens(std::string_view module) const {
  for (const auto& [ending, indices] : rules_->tokens) {
    // A plain list is for the embedding. PEFT may save its rows again for a tied head, and loads those
    // nowhere.
    if (ending.empty() ? !module.ends_with("lm_head") : module.ends_with(ending)) return indices;
  }
  return {};
}

}  // namespace zrun
