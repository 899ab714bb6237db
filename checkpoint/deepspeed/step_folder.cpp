#include "checkpoint/deepspeed/step_folder.h"

#include <charconv>

#include "checkpoint/deepspeed/deepspeed.h"

namespace zrun::deepspeed {
namespace {

constexpr std::string_view latest_universal_name = "latest_universal";
constexpr std::string_view rank_prefix = "zero_pp_rank_";

bool is_state_file(std::string_view name) {
  return name.ends_with("_optim_states.pt") || name.ends_with("model_states.pt");
}

[[noreturn]] void refuse_universal(const Path& folder) {
  throw InputError(
      "{} is a universal checkpoint of DeepSpeed; name the checkpoint that it was converted from, which zrun "
      "reads at any number of ranks",
      printable_line(folder.string()));
}

Path follow_latest(FileSystem& files, const Path& folder) {
  const Path path = folder / latest_name;
  const std::string tag(trim(read_file(files, path, 4 * kibi)));
  const bool is_name = !tag.empty() && tag != "." && tag != ".." &&
                       tag.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
  if (!is_name || !files.exists(folder / tag / ".")) {
    throw InputError("{} names {}, which is not a folder beside it; name a {} folder itself",
                     printable_line(path.string()), in_quotes(tag), step_prefix);
  }
  return folder / tag;
}

Path find_child(FileSystem& files, const Path& folder, std::vector<std::string> names) {
  if (files.exists(folder / latest_name)) return follow_latest(files, folder);
  std::erase_if(names, [](std::string_view name) {
    return !name.starts_with(step_prefix) || name.ends_with("_universal");
  });
  if (names.size() == 1) return folder / names[0];
  if (names.empty() && files.exists(folder / latest_universal_name)) refuse_universal(folder);
  throw InputError("{} has no `latest` file to choose among its {}; name one of them",
                   printable_line(folder.string()), format_count(std::ssize(names), "global_step folder"));
}

void refuse_other_kinds(const Path& folder, std::string_view name) {
  if (name == "offloaded_tensors") refuse_kind(folder, "has its optimizer state in NVMe swap files");
  if (!is_state_file(name)) return;
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has("expert_") || has("expp_rank_")) refuse_kind(folder, "is from a run with expert parallelism");
  if (name.starts_with("layer_")) refuse_kind(folder, "is from a run with pipeline parallelism");
  if (has("mp_rank_") && !has("mp_rank_00_")) {
    refuse_kind(folder, "is from a run with tensor or pipeline parallelism");
  }
}

void find_shards(FileSystem& files, StepFolder& step) {
  if (files.exists(step.path / "zero" / ".")) refuse_universal(step.path);
  bool found = false;
  for (const std::string& name : files.list(step.path)) {
    refuse_other_kinds(step.path, name);
    const bool bf16 = name.starts_with("bf16_");
    const std::optional<int> rank = rank_in(name);
    if (!rank || name != shard_name(bf16, *rank)) continue;
    if (found && bf16 != step.bf16) {
      throw InputError("{} has shards both with and without the prefix bf16_; remove those of the other run",
                       printable_line(step.path.string()));
    }
    found = true;
    step.bf16 = bf16;
    step.last_rank = std::max(step.last_rank, *rank);
  }
  if (found) return;
  throw InputError(
      "{} has no ZeRO shards, such as {}; copy them from every host of the run, or if it did not use ZeRO, "
      "start from its weights as base_model",
      printable_line(step.path.string()), shard_name(true, 0));
}

}  // namespace

std::string shard_name(bool bf16, int rank) {
  return fmt::format("{}{}{}_mp_rank_00_optim_states.pt", bf16 ? "bf16_" : "", rank_prefix, rank);
}

std::string model_file_name(int stage, int rank) {
  return (stage == 3 ? fmt::format("{}{}_", rank_prefix, rank) : "") + "mp_rank_00_model_states.pt";
}

std::optional<int> rank_in(std::string_view name) {
  const size_t start = name.find(rank_prefix);
  if (start == std::string_view::npos) return std::nullopt;
  name.remove_prefix(start + rank_prefix.size());
  int rank = -1;
  std::from_chars(name.data(), name.data() + name.size(), rank);
  return rank >= 0 ? std::optional(rank) : std::nullopt;
}

bool is_checkpoint(FileSystem& files, const Path& folder) {
  return files.exists(folder / ".") && std::ranges::any_of(files.list(folder), [](std::string_view name) {
           return name == latest_name || name == latest_universal_name || name.starts_with(step_prefix) ||
                  is_state_file(name);
         });
}

StepFolder find_step_folder(FileSystem& files, const Path& folder) {
  const std::vector<std::string> names = files.list(folder);
  StepFolder step = std::ranges::any_of(names, is_state_file)
                        ? StepFolder{.path = folder, .parent = folder / ".."}
                        : StepFolder{.path = find_child(files, folder, names), .parent = folder};
  find_shards(files, step);
  return step;
}

}  // namespace zrun::deepspeed
