#include "cli/merge/merge.h"

#include "checkpoint/model_files.h"
#include "checkpoint/output_folder.h"
#include "cli/merge/merged_weights.h"
#include "comm/communicator.h"
#include "core/file_names.h"
#include "core/file_operations.h"
#include "core/hash.h"
#include "core/text.h"
#include "runtime/session/hardware/host_cores.h"
#include "runtime/session/inputs/model_origin.h"
#include "runtime/session/inputs/tokenizer_companions.h"
#include "runtime/session/inputs/weight_check.h"
#include "runtime/train/publishing/model_card.h"

namespace zrun {
namespace {

// The stamp identifies a merge's inputs, so that a rerun knows which files it can reuse.
constexpr std::string_view stamp_name = merge_stamp_name;
constexpr std::string_view unfinished_name = ".unfinished";

// This leaves out the unmerged weights in any format, their model card, and the state of a training run.
bool is_copied_with_model(const std::string& name) {
  constexpr auto endings = std::to_array<std::string_view>(
      {".json", ".py", ".txt", ".jinja", ".model", ".tiktoken", ".md", "LICENSE", "NOTICE"});
  return !name.starts_with('.') && !name.ends_with(".index.json") && name != "README.md" &&
         name != trainer_state_name && name != adapter_config_name &&
         std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

SmallFiles gather_files_to_copy(FileSystem& files, const Path& model, const Path& adapter,
                                const std::optional<Resizing>& resizing) {
  constexpr int64_t most_bytes = 256 * mebi;
  std::map<std::string, Path> sources;
  for (const std::string& name : files.list(model)) {
    if (is_copied_with_model(name)) sources[name] = model / name;
  }
  for (const std::string& name : files.list(adapter)) {
    if (std::ranges::count(companion_names, name) > 0) sources[name] = adapter / name;
  }
  SmallFiles contents;
  int64_t bytes = 0;
  for (const auto& [name, path] : sources) {
    if (!files.exists(path) || files.exists(path / ".")) continue;
    bytes += std::ssize(contents[name] = read_file(files, path, most_bytes));
    if (bytes > most_bytes) {
      throw InputError(
          "the config, tokenizer and code files in {} exceed {}; move those that the model does not need",
          model.string(), format_bytes(most_bytes));
    }
  }
  // This comes first, because token ids beyond vocab_size are left out of the configs.
  if (resizing) set_vocabulary_size(contents.at(std::string(config_name)), resizing->rows);
  take_adapters_tokenizer(files, model, adapter, contents);
  return contents;
}

class Merger {
 public:
  Merger(FileSystem& files, const MergeRequest& request, const AdapterFiles& adapter, Feedback& feedback)
      : files_(files),
        request_(request),
        feedback_(feedback),
        adapter_(adapter),
        weights_(files, request.model, adapter_, request.rounding, request.threads),
        small_files_(gather_files_to_copy(files, request.model, adapter.folder, weights_.resizing())),
        target_(files, request.target),
        staging_(target_.staging("0")) {
    adapter.check_against(weights_.model().shapes(), feedback.notify);
    weights_.finish_config(small_files_.at(std::string(config_name)), request.sequence_len, feedback.notify);
    if (std::optional<std::string> index = weights_.index_json()) {
      small_files_[std::string(weights_index_name)] = *index;
    }
    stamp_ = make_stamp();
    if (request.allow_other_base) return;
    require_trained_on(files, adapter.folder, weights_.model(), [&] {
      return check_weights(weights_.model(), "base_model", *make_single_rank_communicator(), feedback).digest;
    });
  }

  void run() {
    if (!files_.exists(request_.target)) require_space();
    if (!target_.try_to_claim(feedback_.notify)) {
      throw InputError("another merge is writing {}; wait for it", request_.target.string());
    }
    target_.move_model_in();
    if (is_merged()) return feedback_.notify(note("this adapter is already merged"));
    if (!request_.overwrite && !target_.model_files().empty()) {
      throw InputError(
          "{} already holds another model; move it, or replace it with --overwrite_output_dir=true",
          request_.target.string());
    }
    if (!has_stamp(staging_)) target_.discard_staging();
    files_.remove_all(staging_ / unfinished_name);
    require_space();
    try {
      write_all();
    } catch (const SystemError& error) {
      feedback_.progress.clear();
      files_.remove_all(staging_ / unfinished_name);
      throw SystemError("{}; fix that and run the merge again; it reuses the finished weight files",
                        error.what());
    }
  }

 private:
  // Hashing the model would take as long as merging it, so its files are identified by size and date.
  std::string make_stamp() const {
    Sha256 digest;
    const std::unique_ptr<File> adapter = files_.open(adapter_.weights_path, OpenMode::read);
    std::vector<std::byte> bytes;
    for_each_chunk({0, adapter->size()}, 4 * mebi, [&](Range piece) {
      bytes.resize(piece.size());
      adapter->read_at(piece.begin, bytes);
      digest.update(bytes);
    });
    std::string facts = fmt::format("{:?} {:?}", adapter_.peft.text,
                                    std::filesystem::weakly_canonical(request_.model).string());
    for (const std::string& name : weights_.model().file_names()) {
      facts += fmt::format(" {:?} {}", name, file_stamp(request_.model / name));
    }
    for (const auto& [name, text] : small_files_) {
      facts += fmt::format(" {:?} {}", name, to_hex(sha256(text)));
    }
    if (const std::optional<Resizing>& resizing = weights_.resizing()) {
      facts += resized_base_record("", *resizing);
    }
    if (const std::optional<BaseRounding>& rounding = weights_.rounding()) facts += rounding->facts();
    digest.update(bytes_of(facts));
    return fmt::format("1 {}\n", to_hex(digest.finish()));
  }

  bool has_file(const Path& path, int64_t size) const {
    return files_.exists(path) && files_.open(path, OpenMode::read)->size() == size;
  }

  bool has_stamp(const Path& folder) const {
    return has_file(folder / stamp_name, std::ssize(stamp_)) &&
           read_file(files_, folder / stamp_name, kibi) == stamp_;
  }

  bool is_merged() const {
    const auto is_there = [&](const auto& file) {
      return has_file(request_.target / file.first, file.second);
    };
    const auto exists = [&](const auto& file) { return files_.exists(request_.target / file.first); };
    return has_stamp(request_.target) && std::ranges::all_of(weights_.file_sizes(), is_there) &&
           std::ranges::all_of(small_files_, exists);
  }

  std::map<std::string, int64_t> files_left() const {
    std::map<std::string, int64_t> left = weights_.file_sizes();
    std::erase_if(left, [&](const auto& file) { return has_file(staging_ / file.first, file.second); });
    return left;
  }

  void require_space() const {
    constexpr int64_t block_bytes = 4 * kibi;
    int64_t needed = 4 * block_bytes;
    for (const auto& [name, size] : files_left()) needed += round_up(size, block_bytes);
    for (const auto& [name, text] : small_files_) needed += round_up(std::ssize(text), block_bytes);
    zrun::require_space(files_, request_.target, needed, "the merge",
                        fmt::format("merge onto another disk with --lora_model_dir={} --output_dir=FOLDER",
                                    adapter_.folder.string()));
  }

  void write_all() {
    files_.make_folders(staging_);
    if (!has_stamp(staging_)) write_file(files_, staging_ / stamp_name, stamp_);
    files_.sync_folder(staging_);
    const std::map<std::string, int64_t> left = files_left();
    if (const size_t kept = weights_.file_sizes().size() - left.size(); kept > 0) {
      feedback_.notify(fmt::format("keeping {} from an earlier attempt",
                                   format_count(static_cast<int64_t>(kept), "finished weight file")));
    }
    int64_t total_bytes = 0;
    int64_t done_bytes = 0;
    for (const auto& file : left) total_bytes += file.second;
    const auto advance = [&](int64_t bytes) {
      done_bytes += bytes;
      feedback_.progress.show(
          {"merging",
           static_cast<double>(done_bytes) / static_cast<double>(total_bytes),
           {fmt::format("{} of {}", format_bytes(done_bytes), format_bytes(total_bytes))}});
    };
    for (const auto& entry : left) {
      std::unique_ptr<File> file = files_.open(staging_ / unfinished_name, OpenMode::create);
      weights_.write(entry.first, *file, advance);
      file->sync();
      file.reset();
      files_.rename(staging_ / unfinished_name, staging_ / entry.first);
    }
    feedback_.progress.clear();
    for (const auto& [name, text] : small_files_) write_file(files_, staging_ / name, text);
    if (const std::optional<Path> aside = target_.publish_model(staging_, {}, EarlierModel::replaced)) {
      feedback_.notify(
          note("moved the earlier files that this merge did not replace into {}", aside->string()));
    }
  }

  FileSystem& files_;
  const MergeRequest& request_;
  Feedback& feedback_;
  const AdapterFiles& adapter_;
  MergedWeights weights_;
  SmallFiles small_files_;
  OutputFolder target_;
  Path staging_;
  std::string stamp_;
};

// In a training config, lora_model_dir is the starting point, and the trained adapter is in output_dir.
Path choose_adapter_to_merge(const Config& config, bool is_named) {
  const OutputFolder output(local_files(), config.saving.output_dir);
  Path adapter = config.adapter.model_dir.value_or(output.path());
  if (is_named || is_same_folder(adapter, output.path())) return adapter;
  if (local_files().exists(output.path() / adapter_config_name)) {
    throw InputError(
        "both lora_model_dir and output_dir hold an adapter; choose with --lora_model_dir={} or "
        "--lora_model_dir={}",
        output.path().string(), adapter.string());
  }
  const std::vector<int64_t> steps = output.own_checkpoint_steps();
  if (steps.empty()) return adapter;
  throw InputError(
      "the run in {0} has not finished; finish it, merge its newest checkpoint with --lora_model_dir={1}, "
      "or merge the adapter that it started from with --lora_model_dir={2}",
      output.path().string(), output.checkpoint(steps.back()).string(), adapter.string());
}

// Earlier releases did not mark an outdated model. In their folders, the sign is a checkpoint from a later
// step.
bool is_superseded(const OutputFolder& folder, const std::vector<int64_t>& steps) {
  if (folder.is_model_outdated()) return true;
  if (steps.empty() || !local_files().exists(folder.path() / trainer_state_name)) return false;
  const Json state = read_json_object(folder.path() / trainer_state_name, gibi);
  return state.value("global_step", Json()).is_number() && state["global_step"] < steps.back();
}

void refuse_superseded_adapter(const Path& adapter) {
  const OutputFolder folder(local_files(), adapter);
  const std::vector<int64_t> steps = folder.own_checkpoint_steps();
  if (!is_superseded(folder, steps)) return;
  throw InputError(
      "the adapter in {} is older than a run that has not finished there; finish that run{}, or to merge the "
      "older adapter, copy its files into another folder and pass that as --lora_model_dir",
      adapter.string(),
      steps.empty() ? ""
                    : fmt::format(", merge its newest checkpoint with --lora_model_dir={}",
                                  folder.checkpoint(steps.back()).string()));
}

std::optional<BaseRounding> rounding_in_training(const Config& config, const AdapterFiles& adapter) {
  const std::optional<DType> type = config.adapter.quantized_type();
  // Other trainers round to int8 in another way, and merge into the original weights.
  if (!type || (type == DType::int8_weights && !read_base_record(local_files(), adapter.folder))) {
    return std::nullopt;
  }
  return BaseRounding{*type, config.model.weight_type(), config.adapter.unquantized_modules};
}

}  // namespace

void merge_adapter(FileSystem& files, const AdapterFiles& adapter, const MergeRequest& request,
                   Feedback& feedback) {
  if (is_same_folder(request.model, request.target) || is_same_folder(adapter.folder, request.target)) {
    throw InputError(
        "{} holds base_model or the adapter, which the merge would replace; choose another output_dir",
        request.target.string());
  }
  Merger(files, request, adapter, feedback).run();
}

Path merge(const Config& config, bool adapter_is_named, const Console& console) {
  const WithoutBinding on_all_cores;
  Feedback feedback(console);
  // The adapter is checked before the base model is downloaded.
  const AdapterFiles adapter(local_files(), choose_adapter_to_merge(config, adapter_is_named));
  refuse_superseded_adapter(adapter.folder);
  const ModelOrigin origin = ModelOrigin::find(config.model.base_model, feedback);
  if (!local_files().exists(origin.folder() / config_name)) {
    throw InputError("base_model {} has no {}; give a model's folder, or ORG/NAME for one on the Hub",
                     in_quotes(config.model.base_model.string()), config_name);
  }
  origin.fetch_weights(*make_single_rank_communicator(), feedback);
  const MergeRequest request{origin.folder(),
                             config.saving.output_dir / merged_folder_name,
                             config.saving.overwrite_output_dir,
                             config.hardware.threads.value_or(usable_cores()),
                             config.adapter.allow_other_base,
                             config.data.sequence_len,
                             rounding_in_training(config, adapter)};
  feedback.notify(fmt::format("merging the adapter in {} ({}) into {}", adapter.folder.string(),
                              format_count(std::ssize(adapter.modules), "module"),
                              config.model.base_model.string()));
  merge_adapter(local_files(), adapter, request, feedback);
  write_merged_model_card(config, request.target, feedback);
  feedback.notify(
      printable_line(fmt::format("to upload it: zupload {} ORG/REPO", shell_word(request.target))));
  return request.target;
}

}  // namespace zrun
