#pragma once

#include <string_view>

// Names of files that several parts of zrun must agree on.
namespace zrun {

constexpr std::string_view manifest_name = "manifest.pb";
constexpr std::string_view chat_template_name = "chat_template.jinja";
// transformers prefers these three to the tokenizer files that zrun saves, so none may stay beside those.
constexpr std::string_view named_templates_folder_name = "additional_chat_templates";
constexpr std::string_view processor_template_name = "chat_template.json";
constexpr std::string_view tekken_name = "tekken.json";

// Hidden notes that zrun keeps beside its results. They describe the local copy and are never uploaded.
constexpr std::string_view model_record_name = ".zrun-model.json";
constexpr std::string_view merge_stamp_name = ".zrun-merge";
constexpr std::string_view rolling_mark_name = ".zrun-rolling";

inline bool is_folder_note(std::string_view name) {
  return name == model_record_name || name == merge_stamp_name || name == rolling_mark_name;
}

}  // namespace zrun
