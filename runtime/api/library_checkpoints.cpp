#include "runtime/api/library_checkpoints.h"

#include "comm/every_rank.h"
#include "core/file_operations.h"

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

}  // namespace

LibraryCheckpoints::~LibraryCheckpoints() {
  try {
    finish_save(true);
  } catch (const std::exception&) {
    return;  // The job has failed, so no rank is waiting for this one.
  }
}

// A resume takes the highest step, and `keep` deletes the lowest. Neither may meet another run's checkpoints.
void LibraryCheckpoints::set_others_aside(OutputFolder& folder, int64_t step) {
  std::vector<int64_t> others = folder.checkpoint_steps();
  if (own_folders_.contains(identity_of(folder.path()))) {
    std::erase_if(others, [&](int64_t other) { return other < step; });
  }
  if (!others.empty()) {
    notify_(note("moved {} that this run does not follow from into {}",
                 format_count(std::ssize(others), "checkpoint"), folder.set_aside(others).string()));
  }
  own_folders_.insert(identity_of(folder.path()));
}

proto::RunFacts LibraryCheckpoints::describe_run(std::string_view origin) {
  proto::RunFacts facts;
  record_settings(settings, facts);
  if (run_id_.empty()) run_id_ = make_run_id(facts.SerializeAsString() + std::string(origin));
  facts.set_run_id(run_id_);
  return facts;
}

void LibraryCheckpoints::begin_save(SmallFiles files) {
  const Path& folder = store_->folder().path();
  if (job_.exchange(checked_folder_ == folder ? "checked" : "").front().empty()) store_->check_file_system();
  checked_folder_ = folder;
  on_first_rank(job_, [&] {
    const int64_t bytes = result_sizes(session_.engine().sharding(), files, false).checkpoint_bytes;
    require_space(local_files(), folder, bytes, "the checkpoint", "save to another folder");
  });
  CheckpointRequest request{.small_files = std::move(files), .may_have_edits = true};
  *request.facts.mutable_run() = describe_run();
  request.make_way = [this, step = session_.steps()] { set_others_aside(store_->folder(), step); };
  store_->begin_save(session_, std::move(request));
}

Path LibraryCheckpoints::save(const Path& folder, const SaveOptions& options) {
  wait();
  on_every_rank(job_, [&] {
    require_savable(options);
    if (folder.empty()) throw InputError("a checkpoint needs a folder; name one");
  });
  // Absolute, because the program may change its working directory before the save or the pruning ends.
  store_ = std::make_unique<CheckpointStore>(std::filesystem::absolute(folder), job_, local_files(), notify_);
  const Path path = store_->folder().checkpoint(session_.steps());
  SmallFiles files = options.files;
  files.insert(companion_files.begin(), companion_files.end());
  std::pair contents{path, digest_of(files)};
  newest_step_ = session_.steps();
  keep_ = options.keep;
  try {
    store_->claim();
    const bool is_saved = saved_ == contents && local_files().exists(path / manifest_name);
    if (job_.exchange(is_saved ? "saved" : "").front().empty()) begin_save(std::move(files));
  } catch (const Error&) {
    store_.reset();
    throw;
  }
  saved_ = std::move(contents);
  if (!store_->is_saving()) prune();
  if (!options.background) wait();
  return folder / path.filename();
}

void LibraryCheckpoints::finish_save(bool block, bool is_awaited) {
  if (!store_ || !store_->is_saving()) return;
  try {
    if (store_->wait(block)) prune();
  } catch (const SharedError& error) {
    store_.reset();
    saved_.reset();
    failure_ = error;
    if (is_awaited) return;
    notify_(warning("saving the checkpoint of step {} failed: {}", newest_step_, error.what()));
  }
}

void LibraryCheckpoints::wait() {
  finish_save(true, /*is_awaited=*/true);
  if (const auto failure = std::exchange(failure_, std::nullopt)) throw SharedError(*failure);
}

// The folder is claimed only while it changes, so that other optimizers of the program can save there too.
void LibraryCheckpoints::prune() {
  OutputFolder& folder = store_->folder();
  try {
    if (keep_ > 0 && proven_step_ && job_.rank() == 0 &&
        local_files().exists(folder.checkpoint(newest_step_)) &&
        (folder.holds_claim() || folder.try_to_claim())) {
      store_->prune({newest_step_, *proven_step_, keep_, run_id_});
      store_->finish_pruning();
    }
  } catch (const Error& error) {
    notify_(warning("old checkpoints were not deleted: {}", error.what()));
  }
  store_->release_claim();
  if (proven_step_ >= newest_step_) keep_ = 0;
}

void LibraryCheckpoints::release_state() {
  saved_.reset();
  if (store_) store_->release_state();
  finish_save(false);
}

void LibraryCheckpoints::prove_weights() {
  proven_step_ = session_.steps();
  if (store_ && keep_ > 0 && !store_->is_saving()) prune();
}

void LibraryCheckpoints::require_fit(SavedState& checkpoint) const {
  on_every_rank(job_, [&] {
    checkpoint.require_optimizer_state();
    if (const std::string difference = checkpoint.difference_from(session_.layout().tensors());
        !difference.empty()) {
      throw InputError("{} is of another model: {}; train the same tensors, or choose another folder",
                       checkpoint.folder().string(), difference);
    }
    require_same_model(checkpoint);
  });
}

std::string LibraryCheckpoints::changes_since(const SavedState& checkpoint) const {
  return text_from_first_rank(job_, [&] {
    return describe_changes(changed_names(settings, checkpoint.manifest().run()), settings,
                            checkpoint.manifest());
  });
}

LibraryCheckpoints::Opened LibraryCheckpoints::open(const Path& checkpoint) {
  finish_save(true);
  Feedback feedback(notify_);
  Opened opened{open_verified(checkpoint, Verification::Scope::all, Damage::Place::header, job_, feedback)};
  on_every_rank(job_, [&] { opened.files = read_other_files(*opened.state); });
  require_fit(*opened.state);
  if (const std::string changes = changes_since(*opened.state); !changes.empty()) {
    notify_(
        warning("{} differs from this run in {}, so a new run starts from it", checkpoint.string(), changes));
  }
  opened.folder = checkpoint / "..";
  return opened;
}

std::optional<LibraryCheckpoints::Opened> LibraryCheckpoints::open_newest(const Path& folder) {
  finish_save(true);
  const CheckpointStore store(folder, job_, local_files(), notify_);
  const std::vector<int64_t> steps = store.list();
  if (steps.empty()) {
    on_first_rank(job_, [&] {
      if (!local_files().exists(folder / manifest_name)) return;
      throw InputError("{} is itself a checkpoint; load it, or resume from the folder that holds it",
                       folder.string());
    });
    return std::nullopt;
  }
  Feedback feedback(notify_);
  Opened opened{.folder = folder};
  opened.state =
      store.open_newest(steps, feedback, [&](SavedState& found) { opened.files = read_other_files(found); });
  if (!opened.state) {
    throw SharedError(ExitStatus::bad_input,
                      "no checkpoint in {} verifies; restore one, or move them away to start again",
                      folder.string());
  }
  require_fit(*opened.state);
  if (const std::string changes = changes_since(*opened.state); !changes.empty()) {
    throw SharedError(ExitStatus::bad_input,
                      "{} is of another run, which differs in {}; choose another folder for a new "
                      "run, or pass that checkpoint to load() to continue from it anyway",
                      opened.state->folder().string(), changes);
  }
  return opened;
}

void LibraryCheckpoints::load(const Opened& opened) {
  store_.reset();
  saved_.reset();
  proven_step_.reset();
  session_.load(*opened.state);
  own_folders_ = {identity_of(opened.folder)};
  const proto::Manifest& saved = opened.state->manifest();
  // Only the trainers record a batch size. A program of the user's own cannot continue their runs.
  const bool is_same_run =
      saved.run().global_batch_size() == 0 && changed_names(settings, saved.run()).empty();
  run_id_ = is_same_run ? run_id_of(saved) : "";
  describe_run(fmt::format("{} {}", run_id_of(saved), saved.progress().step()));
}

}  // namespace zrun
