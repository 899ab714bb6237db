// Optimizer's saving and loading.

#include "runtime/folder_save.h"
#include "runtime/job.h"
#include "runtime/library/state.h"
#include "runtime/pruner.h"
#include "runtime/state_transfer.h"
#include "runtime/verified_checkpoint.h"

namespace zrun {
namespace {

constexpr int64_t max_own_file_bytes = gibi;

bool holds_tensors(std::string_view name) {
  return name.ends_with(".safetensors") || name == weights_index_name || name == manifest_name;
}

void require_savable(const SaveOptions& options) {
  if (options.keep < 0)
    throw InputError("keep is a number of checkpoints, or 0 for all; not {}", options.keep);
  for (const auto& [name, contents] : options.files) {
    if (name.empty() || name.starts_with('.') || name.find('/') != std::string::npos ||
        printable_line(name) != name || holds_tensors(name)) {
      throw InputError(
          "a checkpoint cannot hold a file named {}; choose a plain name that does not start with a dot or "
          "end in .safetensors",
          in_quotes(name));
    }
    require_size_within(name, std::ssize(contents), max_own_file_bytes);
  }
}

std::string digest_of(const CheckpointFiles& files) {
  std::string digests;
  for (const auto& [name, contents] : files) digests += sha256(name) + sha256(contents);
  return digests;
}

// A resume takes the highest step, so an earlier run's must not outrank this one.
void set_later_checkpoints_aside(OutputFolder& folder, int64_t step, const Notify& notify) {
  std::vector<int64_t> later = folder.checkpoint_steps();
  std::erase_if(later, [&](int64_t other) { return other < step; });
  if (later.empty()) return;
  notify(fmt::format("note: moved {} of step {} or later into {}",
                     format_count(std::ssize(later), "checkpoint"), step, folder.set_aside(later).string()));
}

// Users edit a model's config and tokenizer, which nothing here needs. The caller's own files are state.
CheckpointFiles read_other_files(SavedState& checkpoint) {
  CheckpointFiles files;
  for (const proto::FileRecord& file : checkpoint.manifest().files()) {
    if (holds_tensors(file.name()) || file.extents_size() != 1) continue;
    try {
      files[file.name()] = checkpoint.read_whole_file(file.name());
    } catch (const InputError&) {
      if (!is_model_file(file.name())) throw;
    }
  }
  return files;
}

std::unique_ptr<SavedState> open_whole(const Path& path, Communicator& ranks, ProgressDisplay& display,
                                       CheckpointFiles& files) {
  auto checkpoint = open_verified(path, Verification::Scope::all, Damage::Place::header, ranks, display);
  on_every_rank(ranks, [&] { files = read_other_files(*checkpoint); });
  return checkpoint;
}

void load_into(detail::OptimizerState& state, SavedState& checkpoint) {
  Communicator& ranks = *state.job->communicator;
  on_every_rank(ranks, [&] {
    checkpoint.require_optimizer_state();
    const std::string difference = checkpoint.difference_from(state.engine.sharding().layout->tensors());
    if (difference.empty()) return;
    throw InputError("{} is of another model: {}; train the same tensors, or choose another folder",
                     checkpoint.folder().string(), difference);
  });
  Engine& engine = state.enter();
  engine.discard_gradients();
  engine.finish();
  state.saved_path_and_digest.reset();
  state.has_weights.assign(state.has_weights.size(), false);  // Should the disk fail halfway.
  on_every_rank(ranks, [&] { load_checkpoint(engine, checkpoint); });
  engine.publish_weights();
  state.has_weights.assign(state.has_weights.size(), true);
  state.steps = checkpoint.manifest().progress().step();
  state.samplings = checkpoint.manifest().progress().samplings();
}

void write_checkpoint(detail::OptimizerState& state, OutputFolder& folder, CheckpointFiles files) {
  Engine& engine = state.enter();
  engine.finish();
  const Sharding& sharding = engine.sharding();
  const ModelFiles model(sharding.layout->tensors(), sharding.options.weight_type);
  SaveOrder order{.step = state.steps,
                  .model = &model,
                  .state = owned_state(engine, engine.stream()),
                  .manifest = describe_state(engine),
                  .small_files = std::move(files)};
  order.manifest->mutable_progress()->set_step(state.steps);
  order.manifest->mutable_progress()->set_samplings(state.samplings);
  order.make_way = [&] { set_later_checkpoints_aside(folder, state.steps, state.job->notify); };
  FolderSave(*state.job->communicator, local_files(), folder, std::move(order)).advance(true);
}

}  // namespace

Path Optimizer::save(const Path& folder, const SaveOptions& options) {
  Communicator& ranks = *state_->job->communicator;
  OutputFolder output(local_files(), folder);
  Path path = output.checkpoint(state_->steps);
  CheckpointFiles files = options.files;
  files.insert(state_->companion_files.begin(), state_->companion_files.end());
  std::pair identity{path, digest_of(files)};

  std::optional<FileLock> lock;
  bool is_saved = false;
  on_every_rank(ranks, [&] {
    require_savable(options);
    state_->require_all_weights();
    if (folder.empty()) throw InputError("a checkpoint needs a folder; name one");
    if (ranks.rank() > 0) return;
    lock.emplace(output.lock());
    is_saved = state_->saved_path_and_digest == identity && local_files().exists(path / manifest_name);
  });
  if (ranks.exchange(is_saved ? "saved" : "").front().empty()) {
    write_checkpoint(*state_, output, std::move(files));
    state_->saved_path_and_digest = std::move(identity);
  }
  on_first_rank(ranks, [&] {
    if (options.keep == 0) return;
    Pruner pruner(local_files(), output, state_->job->notify);
    pruner.begin(state_->steps, options.keep, [](const Path& /*checkpoint*/) { return false; });
    pruner.finish();
  });
  return path;
}

CheckpointFiles Optimizer::load(const Path& checkpoint) {
  ProgressDisplay display = state_->job->make_display();
  CheckpointFiles files;
  load_into(*state_, *open_whole(checkpoint, *state_->job->communicator, display, files));
  return files;
}

std::optional<CheckpointFiles> Optimizer::resume(const Path& folder) {
  Communicator& ranks = *state_->job->communicator;
  const OutputFolder output(local_files(), folder);
  const std::vector<int64_t> steps = list_together(output, ranks);
  if (steps.empty()) return std::nullopt;
  ProgressDisplay display = state_->job->make_display();
  CheckpointFiles files;
  const std::unique_ptr<SavedState> newest = open_newest(
      output, steps, [&](const Path& path) { return open_whole(path, ranks, display, files); }, display);
  if (!newest) {
    throw SharedError(
        ExitStatus::bad_input,
        fmt::format("no checkpoint in {} verifies; restore one, or move them away to start again",
                    folder.string()));
  }
  load_into(*state_, *newest);
  return files;
}

}  // namespace zrun
