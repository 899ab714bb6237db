#include "cli/zckpt/tools.h"

namespace zrun::tools {
namespace {

int64_t total_bytes(const proto::Manifest& manifest) {
  int64_t bytes = 0;
  for (const proto::FileRecord& file : manifest.files()) bytes += file.size();
  return bytes;
}

OrderedJson as_json(const SavedState& state, const Contents& contents) {
  const proto::Manifest& manifest = state.manifest();
  const proto::RunFacts& run = manifest.run();
  const proto::Progress& progress = manifest.progress();
  OrderedJson json;
  json["folder"] = state.folder().string();
  json["format"] = contents.is_deepspeed ? "deepspeed" : "zrun";
  json["version"] = contents.is_deepspeed ? run.deepspeed_version() : run.zrun_version();
  json["step"] = progress.step();
  json["updates"] = progress.updates();
  json["tokens"] = progress.tokens_total() > 0 ? OrderedJson(progress.tokens_total()) : OrderedJson();
  json["ranks"] = run.ranks();
  json["zero_stage"] = run.zero_stage();
  json["global_batch_size"] =
      run.global_batch_size() > 0 ? OrderedJson(run.global_batch_size()) : OrderedJson();
  json["weight_type"] = type_name(contents.weight_type);
  json["optimizer_state"] = type_name(contents.moment_type);
  json["master_weights"] = contents.has_master;
  json["parameters"] = contents.parameters;
  json["bytes"] = total_bytes(manifest);
  json["settings"] = OrderedJson::object();
  for (const proto::Setting& setting : run.settings()) json["settings"][setting.name()] = setting.value();
  json["files"] = OrderedJson::array();
  for (const proto::FileRecord& file : manifest.files()) {
    json["files"].push_back({{"name", file.name()}, {"bytes", file.size()}});
  }
  json["tensors"] = OrderedJson::array();
  for (const proto::TensorRecord& tensor : manifest.tensors()) {
    json["tensors"].push_back({{"name", tensor.name()},
                               {"shape", info_of(tensor).shape},
                               {"frozen", tensor.frozen()},
                               {"updates", progress.updates() - tensor.missed_updates()}});
  }
  return json;
}

std::string as_text(const SavedState& state, const Contents& contents) {
  const proto::Manifest& manifest = state.manifest();
  const proto::RunFacts& run = manifest.run();
  const proto::Progress& progress = manifest.progress();
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<26} {}\n", printable_line(label), printable_line(value));
  };
  line("checkpoint", state.folder().string());
  line("written by",
       contents.is_deepspeed ? "DeepSpeed " + run.deepspeed_version() : "zrun " + run.zrun_version());
  const int64_t skipped = progress.step() - progress.updates();
  line("step", format_count(progress.step()) + (skipped > 0 ? fmt::format(" ({} skipped)", skipped) : ""));
  if (progress.tokens_total() > 0) line("tokens", format_count(progress.tokens_total()));
  line("sharding", fmt::format("stage {}, {}", run.zero_stage(), format_count(run.ranks(), "rank")));
  if (run.global_batch_size() > 0) line("global batch size", format_count(run.global_batch_size()));
  const auto frozen = std::ranges::count_if(manifest.tensors(), &proto::TensorRecord::frozen);
  line("parameters", fmt::format("{} in {}{}", format_count(contents.parameters),
                                 format_count(manifest.tensors_size(), "tensor"),
                                 frozen > 0 ? fmt::format(", {} frozen", frozen) : ""));
  line("types", fmt::format("{} weights, {}{} moments", type_name(contents.weight_type),
                            contents.has_master ? "fp32 master weights, " : "",
                            contents.has_moments ? type_name(contents.moment_type) : "no"));
  line("size", fmt::format("{} in {}", format_bytes(total_bytes(manifest)),
                           format_count(manifest.files_size(), "file")));
  if (!run.settings().empty()) text += "settings\n";
  for (const proto::Setting& setting : run.settings()) {
    line("  " + setting.name(), shorten_to(printable_line(setting.value()), 64));
  }
  return text;
}

}  // namespace

Report inspect(FileSystem& files, const Path& folder) {
  require_checkpoint(files, folder);
  const std::unique_ptr<SavedState> state = open_checkpoint(files, folder);
  const Contents contents(state->manifest());
  return {as_text(*state, contents), as_json(*state, contents)};
}

}  // namespace zrun::tools
