// The keys of an entry of `datasets`.

#include <array>

#include "core/text.h"
#include "core/text_file.h"
#include "data/chat/templates.h"
#include "runtime/config/key_table.h"

namespace zrun {
namespace {

TrainedEnds trained_ends(const ConfigValue& value) {
  if (value.is_off()) return value.is("") ? TrainedEnds::turn : TrainedEnds::none;
  return value.choice<TrainedEnds>({{"turn", TrainedEnds::turn},
                                    {"last", TrainedEnds::last},
                                    {"all", TrainedEnds::all},
                                    {"none", TrainedEnds::none}});
}

void set_roles(ChatOptions& chat, const ConfigValue& value) {
  if (value.is_off()) return;
  for (const auto& [role, names] : value.members()) {
    for (const std::string& name : names.texts()) chat.roles[name] = role;
  }
}

constexpr auto dataset_keys = std::to_array<Key<DatasetEntry>>({
    {"path", [](DatasetEntry& d, const ConfigValue& v) { d.source.path = v.path().string(); }},
    {"name", [](DatasetEntry& d, const ConfigValue& v) { if (!v.is_off()) d.source.subset = v.text(); }},
    {"revision", [](DatasetEntry& d, const ConfigValue& v) { if (!v.is_off()) d.source.revision = v.text(); }},
    {"data_files", [](DatasetEntry& d, const ConfigValue& v) { if (!v.is_off()) d.source.data_files = v.texts(); }},
    {"split",
     [](DatasetEntry& d, const ConfigValue& v) {
       if (v.is_off() || v.is("train")) return;
       const std::optional<std::vector<Split>> splits = parse_splits(v.text());
       if (!splits) v.reject("a name, or a slice such as train[:250] or train[10%:20%]");
       d.splits = *splits;
     }},
    {"type",
     [](DatasetEntry& d, const ConfigValue& v) {
       d.source.type = v.choice<RowType>(
           {{"chat_template", RowType::chat}, {"alpaca", RowType::alpaca}, {"completion", RowType::completion}},
           {"input_output", "pretrain", "sharegpt"});
     }},
    {"ds_type",
     [](DatasetEntry& d, const ConfigValue& v) {
       d.source.format = v.choice<FileFormat>(
           {{"json", FileFormat::json}, {"parquet", FileFormat::parquet}, {"text", FileFormat::text},
            {"arrow", FileFormat::arrow}, {"csv", FileFormat::csv}});
     }},
    {"field", [](DatasetEntry& d, const ConfigValue& v) { d.source.text_field = v.text(); }},
    {"allow_dropped",
     [](DatasetEntry& d, const ConfigValue& v) {
       if (v.is_off()) return;
       for (const std::string& name : v.texts()) d.source.allow_dropped.insert(name);
     }},

    {"chat_template", [](DatasetEntry& d, const ConfigValue& v) { set_template_name(d.chat_template, v); }},
    {"chat_template_jinja", [](DatasetEntry& d, const ConfigValue& v) { set_template_jinja(d.chat_template, v); }},
    {"field_messages", [](DatasetEntry& d, const ConfigValue& v) { if (!v.is_off()) d.source.chat.messages_field = v.text(); }},
    {"field_tools", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.tools_field = v.text(); }},
    {"message_field_training",
     [](DatasetEntry& d, const ConfigValue& v) { if (!v.is_off()) d.source.chat.training_field = v.text(); }},
    {"message_field_role", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.message_keys["role"] = v.text(); }},
    {"message_field_content", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.message_keys["content"] = v.text(); }},
    {"message_property_mappings",
     [](DatasetEntry& d, const ConfigValue& v) {
       if (v.is_off()) return;
       for (const auto& [wanted, held] : v.members()) d.source.chat.message_keys[wanted] = held.text();
     }},
    {"roles", [](DatasetEntry& d, const ConfigValue& v) { set_roles(d.source.chat, v); }},
    {"roles_to_train", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.roles_to_train = v.texts(); }},
    {"train_on_eos", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.train_on_eos = trained_ends(v); }},
    {"train_on_eot", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.train_on_eot = trained_ends(v); }},
    {"drop_system_message", [](DatasetEntry& d, const ConfigValue& v) { d.source.chat.drops_system_message = v.flag(); }},
});

}  // namespace

void set_template_name(TemplateChoice& choice, const ConfigValue& value) {
  if (value.is_off()) return;
  choice.name = to_lower_ascii(trim(value.text()));
  if (value.is("tokenizer_default") || value.is("jinja") || value.is("chatml") || value.is("llama3")) return;
  throw InputError(
      "chat_template {} is not supported; use tokenizer_default for the model's own, chatml, llama3, or "
      "jinja with chat_template_jinja",
      in_quotes(value.text()));
}

void set_template_jinja(TemplateChoice& choice, const ConfigValue& value) {
  if (value.is_off()) return;
  const bool is_template =
      value.text().find("{{") != std::string::npos || value.text().find("{%") != std::string::npos;
  choice.jinja = is_template ? TemplateText{value.text(), value.key()}
                             : TemplateText{read_text_file(value.path(), max_template_file_bytes),
                                            value.path().string()};
}

std::optional<TemplateText> TemplateChoice::text() const {
  if (name == "jinja" && !jinja) throw InputError("chat_template: jinja needs chat_template_jinja");
  if (name.empty() || name == "jinja") return jinja;
  if (jinja) {
    throw InputError(
        "chat_template: {} leaves chat_template_jinja unused; write chat_template: jinja, or remove it",
        name);
  }
  return name == "tokenizer_default" ? std::nullopt : std::optional(built_in_template(name));
}

KeyEffect apply_dataset_key(DatasetEntry& entry, const ConfigValue& value) {
  return apply_from<DatasetEntry>(dataset_keys, foreign_dataset_keys, entry, value);
}

void append_dataset(Config& config, DatasetEntry entry) {
  DatasetSource& source = entry.source;
  source.train_on_inputs = config.data.train_on_inputs;
  source.drops_long_rows = config.data.excess_length_strategy == ExcessLength::drop;
  source.chat.eot_tokens = config.data.eot_tokens;
  source.chat.template_variables = config.data.chat_template_kwargs;
  // axolotl writes this name into every dataset of a resolved config, even beside a template.
  if (entry.chat_template.name == "tokenizer_default") entry.chat_template.name.clear();
  source.chat.own_template = entry.chat_template.text();
  if (!source.chat.own_template) source.chat.own_template = config.data.chat_template.text();
  for (const Split& split : entry.splits) config.data.datasets.emplace_back(source).split = split;
}

std::vector<std::string_view> supported_dataset_keys() { return names_of<DatasetEntry>(dataset_keys); }

}  // namespace zrun
