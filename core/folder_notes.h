#pragma once

#include <string_view>

// Small hidden files that zrun keeps beside its results. They are only about this copy, and are not uploaded.
namespace zrun {

constexpr std::string_view model_record_name = ".zrun-model.json";
constexpr std::string_view merge_stamp_name = ".zrun-merge";
constexpr std::string_view rolling_mark_name = ".zrun-rolling";

inline bool is_folder_note(std::string_view name) {
  return name == model_record_name || name == merge_stamp_name || name == rolling_mark_name;
}

}  // namespace zrun
