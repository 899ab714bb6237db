#include "runtime/train/publishing/run_record.h"

#include "hub_upload/api/replies.h"

namespace zrun {
namespace {

constexpr int64_t run_record_version = 1;

}  // namespace

std::optional<RunRecord> RunRecord::parse(std::string_view text) {
  const Json fields = hub::json_or_null(text);
  if (hub::integer_member(fields, "format_version", 0) != run_record_version) return std::nullopt;
  try {
    return RunRecord{fields.at("run_id"), fields.at("checkpoint_steps"), fields.at("model_step"),
                     fields.at("model_files"), fields.at("superseded")};
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::string RunRecord::text() const {
  const OrderedJson fields{{"format_version", run_record_version}, {"run_id", run_id},
                           {"checkpoint_steps", checkpoint_steps}, {"model_step", model_step},
                           {"model_files", model_files},           {"superseded", superseded}};
  return fields.dump(2) + "\n";
}

}  // namespace zrun
