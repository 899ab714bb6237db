// Optimizer's saving and loading.

#include "comm/every_rank.h"
#include "compute/master_weight.h"
#include "runtime/api/state.h"
#include "runtime/session/checkpoints/folder_save.h"
#include "runtime/session/checkpoints/pruner.h"
#include "runtime/session/checkpoints/verified_checkpoint.h"
#include "runtime/session/state_transfer.h"

namespace zrun {
namespace {

constexpr int64_t max_own_file_bytes = gibi;

bool holds_tensors(std::string_view name) {
  return name.ends_with(".safetensors") || name == weights_index_name || name == manifest_name;
}

void require_savable(const SaveOptions& options) {
  if (options.keep < 0) {
    throw InputError("keep is a number of checkpoints, or 0 for all; not {}", options.keep);
  }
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

Path identity_of(const Path& folder) {
  std::error_code missing;
  return std::filesystem::canonical(folder, missing);
}

// A resume takes the highest step, and `keep` deletes the lowest. Neither may meet another run's.
void set_other_checkpoints_aside(detail::OptimizerState& state, OutputFolder& folder) {
  std::vector<int64_t> others = folder.checkpoint_steps();
  if (state.own_folders.contains(identity_of(folder.path()))) {
    std::erase_if(others, [&](int64_t step) { return step < state.steps; });
  }
  if (!others.empty()) {
    state.job->notify(note("moved {} that this run does not follow from into {}",
                           format_count(std::ssize(others), "checkpoint"),
                           folder.set_aside(others).string()));
  }
  state.own_folders.insert(identity_of(folder.path()));
}

// As the next update would see it.
RankState with_edits_in_master(RankState state) {
  state.copy = [copy = state.copy](size_t slice, StateField field, Range part, std::span<std::byte> bytes) {
    copy(slice, field, part, bytes);
    if (field != proto::TensorPart::MASTER) return;
    std::vector<Bf16> weights(part.size());
    std::vector<float> master(part.size());
    copy(slice, proto::TensorPart::WEIGHTS, part, std::as_writable_bytes(std::span(weights)));
    decode_floats(DType::f32, bytes, master);
    for (size_t i = 0; i < master.size(); ++i) master[i] = master_unless_edited(master[i], widen(weights[i]));
    encode_floats(DType::f32, master, bytes);
  };
  return state;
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

std::unique_ptr<SavedState> open_whole(const Path& path, Communicator& ranks, Feedback& feedback,
                                       CheckpointFiles& files) {
  auto checkpoint = open_verified(path, Verification::Scope::all, Damage::Place::header, ranks, feedback);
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
  state.own_folders = {identity_of(checkpoint.folder() / "..")};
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
                  .state = with_edits_in_master(owned_state(engine, engine.stream())),
                  .manifest = describe_state(engine),
                  .small_files = std::move(files)};
  order.manifest->mutable_progress()->set_step(state.steps);
  order.manifest->mutable_progress()->set_samplings(state.samplings);
  order.make_way = [&] { set_other_checkpoints_aside(state, folder); };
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

  bool is_saved = false;
  on_every_rank(ranks, [&] {
    require_savable(options);
    state_->require_all_weights();
    if (folder.empty()) throw InputError("a checkpoint needs a folder; name one");
    if (ranks.rank() > 0) return;
    output.claim(state_->job->notify);
    is_saved = state_->saved_path_and_digest == identity && local_files().exists(path / manifest_name);
  });
  if (ranks.exchange(is_saved ? "saved" : "").front().empty()) {
    write_checkpoint(*state_, output, std::move(files));
    state_->saved_path_and_digest = std::move(identity);
  }
  on_first_rank(ranks, [&] {
    if (options.keep == 0) return;
    Pruner pruner(local_files(), output, state_->job->notify);
    pruner.begin({state_->steps, options.keep});
    pruner.finish();
  });
  return path;
}

CheckpointFiles Optimizer::load(const Path& checkpoint) {
  Feedback feedback = state_->job->make_feedback();
  CheckpointFiles files;
  load_into(*state_, *open_whole(checkpoint, *state_->job->communicator, feedback, files));
  return files;
}

std::optional<CheckpointFiles> Optimizer::resume(const Path& folder) {
  Communicator& ranks = *state_->job->communicator;
  const OutputFolder output(local_files(), folder);
  const std::vector<int64_t> steps = list_together(output, ranks);
  if (steps.empty()) {
    on_first_rank(ranks, [&] {
      if (!local_files().exists(folder / manifest_name)) return;
      throw InputError("{} is itself a checkpoint; load it, or resume from the folder that holds it",
                       folder.string());
    });
    return std::nullopt;
  }
  Feedback feedback = state_->job->make_feedback();
  CheckpointFiles files;
  const std::unique_ptr<SavedState> newest = open_newest(
      output, steps, [&](const Path& path) { return open_whole(path, ranks, feedback, files); }, feedback);
  if (!newest) {
    throw SharedError(
        ExitStatus::bad_input,
        fmt::format("no checkpoint in {} verifies; restore one, or move them away to start again",
                    folder.string()));
  }
  load_into(*state_, *newest);
  state_->own_folders.insert(identity_of(folder));  // The checkpoint may be a link.
  return files;
}

}  // namespace zrun
