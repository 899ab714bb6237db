#include "runtime/session/checkpoints/checkpoint_store.h"

#include <fmt/ranges.h>

#include <sstream>
#include <thread>

#include "comm/every_rank.h"
#include "compute/element_math.h"
#include "core/hash.h"
#include "core/json.h"
#include "core/stopwatch.h"

namespace zrun {
namespace {

// Gives the master weights as the next update would see them.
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

// A host may have looked for output_dir before rank 0 made it, and remember that it was missing. Listing its
// parent makes an NFS client ask again, and FUSE mounts mostly forget within a second.
bool appears(FileSystem& files, const Path& file, const Path& output_dir) {
  constexpr double timeout_s = 3;
  for (const Stopwatch watch; !files.exists(file);
       std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    if (watch.seconds() > timeout_s) return false;
    std::error_code unreadable;
    const std::filesystem::directory_iterator listing(std::filesystem::absolute(output_dir).parent_path(),
                                                      unreadable);
  }
  return true;
}

// Tries on one small file what a save does: all ranks write their own bytes of it at once, and its folder is
// then renamed.
void try_a_save(OutputFolder& folder, FileSystem& files, JobControl& job) {
  constexpr std::string_view own_bytes = "written\n";
  const std::string name = text_from_first_rank(job, [&] {
    std::string begun = folder.begin_staging(0);
    write_file(files, folder.staging(begun) / "probe", std::string(own_bytes.size() * job.ranks(), ' '));
    return begun;
  });
  const Path probe = folder.staging(name) / "probe";
  std::unique_ptr<File> file;
  on_every_rank(job, [&] {
    if (!appears(files, probe, folder.path())) {
      throw InputError("it does not see output_dir {}; put that on a file system that all hosts share",
                       folder.path().string());
    }
    file = files.open(probe, OpenMode::update);
  });
  // All write before any syncs, so that each host's copy of the file lacks the others' bytes.
  on_every_rank(job, [&] { file->write_at(std::ssize(own_bytes) * job.rank(), bytes_of(own_bytes)); });
  on_every_rank(job, [&] { std::exchange(file, nullptr)->sync(); });
  on_first_rank(job, [&] {
    if (read_file(files, probe, gibi).find(' ') != std::string::npos) {
      throw InputError(
          "the file system of output_dir {} loses data when several hosts write parts of one file, as mounts "
          "of object stores do; use one such as NFS or Lustre, or train on one host",
          folder.path().string());
    }
    files.rename(folder.staging(name), folder.staging(name + "-renamed"));
  });
}

// Each rank reads its share. The worst damage comes first.
std::vector<Damage> verify_together(SavedState& checkpoint, Verification::Scope scope, JobControl& job,
                                    Feedback& feedback) {
  const auto show = [&](int64_t done_bytes, int64_t total_bytes) {
    const double fraction =
        static_cast<double>(done_bytes) / static_cast<double>(std::max<int64_t>(total_bytes, 1));
    feedback.progress.show_share("verifying the checkpoint", fraction);
  };
  std::string own;
  on_every_rank(job, [&] {
    for (const Damage& damage : checkpoint.verify({scope, job.rank(), job.ranks(), show})) {
      own += static_cast<char>('0' + static_cast<int>(damage.place)) + damage.message + '\0';
    }
  });
  feedback.progress.clear();
  std::istringstream all(fmt::to_string(fmt::join(job.exchange(own), "")));
  std::vector<Damage> damages;
  for (std::string entry; std::getline(all, entry, '\0');) {
    damages.push_back({static_cast<Damage::Place>(entry[0] - '0'), entry.substr(1)});
  }
  std::ranges::stable_sort(damages, {}, &Damage::place);
  return damages;
}

}  // namespace

std::unique_ptr<SavedState> open_verified(const Path& folder, Verification::Scope scope,
                                          Damage::Place refused, JobControl& job, Feedback& feedback) {
  auto checkpoint = make_on_every_rank(job, [&] { return open_checkpoint(local_files(), folder); });
  // A host may still remember an earlier folder of this name.
  const std::string digest = sha256(checkpoint->manifest().SerializeAsString());
  if (const std::optional<int> other = first_to_differ(job, digest)) {
    throw SharedError(ExitStatus::try_again,
                      "rank {} sees another checkpoint than rank 0 as {}; give every host the same "
                      "one, or if they share it, try again in a minute",
                      *other, folder.string());
  }
  for (const Damage& damage : verify_together(*checkpoint, scope, job, feedback)) {
    if (damage.place <= refused) {
      throw SharedError(ExitStatus::bad_input,
                        damage.message + "; copy it again, or resume from another checkpoint");
    }
    feedback.notify(warning("{}; training does not need that part", damage.message));
  }
  return checkpoint;
}

// An old checkpoint is deleted only after the new one has been written, and the model then takes its place.
int64_t ResultSizes::most_bytes(int64_t written, int64_t kept) const {
  const double kept_bytes =
      static_cast<double>(std::min(kept, written)) * static_cast<double>(checkpoint_bytes);
  return static_cast<int64_t>(std::min(kept_bytes, 0x1p62)) +
         (kept < written ? checkpoint_bytes : model_bytes);
}

ResultSizes result_sizes(const Sharding& sharding, const SmallFiles& small_files, bool weights_only) {
  // Generous allowances for a file's last block, and for a piece's entries in a header and the manifest.
  constexpr int64_t block_bytes = 4 * kibi;
  constexpr int64_t piece_bytes = 256;
  const ModelLayout& layout = *sharding.layout;

  int64_t model_bytes = block_bytes;
  const ModelFiles weights(layout.tensors(), sharding.options.weight_type);
  for (const auto& file : weights.files) {
    model_bytes += file.layout.file_bytes + block_bytes;
  }
  for (const auto& file : small_files) model_bytes += std::ssize(file.second) + block_bytes;

  int64_t pieces = std::ssize(weights.tensors);
  for (int unit = 0; unit < layout.unit_count(); ++unit) {
    for (size_t segment = 0; segment < (layout.saves_frozen() ? sharding.segment_count(unit) : 1);
         ++segment) {
      const int64_t elements = sharding.partition(unit, segment).elements;
      pieces += std::min<int64_t>(sharding.ranks, elements / grain_elements) + (elements / extent_elements);
    }
  }
  int64_t field_bytes = pieces * piece_bytes;
  if (weights_only) return {model_bytes, model_bytes + field_bytes + block_bytes};
  for (const Parameter& parameter : layout.parameters()) {
    field_bytes += stored_bytes(sharding.options.state_type, parameter.elements.size());
  }
  return {model_bytes,
          model_bytes + (sharding.state_vectors() * field_bytes) + ((sharding.ranks + 1) * block_bytes)};
}

CheckpointStore::CheckpointStore(Path folder, JobControl& job, FileSystem& files, Notify notify)
    : job_(job),
      files_(files),
      notify_(std::move(notify)),
      folder_(files, std::move(folder)),
      pruner_(files, folder_, notify_) {}

void CheckpointStore::claim() {
  on_first_rank(job_, [&] {
    folder_.claim(notify_);
    folder_.recover();
  });
}

void CheckpointStore::check_file_system() {
  std::optional<Error> failure;
  try {
    try_a_save(folder_, files_, job_);
  } catch (const SharedError& error) {
    failure = error;
  }
  on_first_rank(job_, [&] { folder_.discard_staging(); });
  if (!failure) return;
  const bool has_advice = failure->status() == ExitStatus::bad_input;
  throw SharedError(ExitStatus::bad_input,
                    (has_advice ? "" : "output_dir is not usable: ") + std::string(failure->what()));
}

std::vector<int64_t> CheckpointStore::list() const {
  return Json::parse(text_from_first_rank(job_, [&] { return Json(folder_.checkpoint_steps()).dump(); }));
}

std::unique_ptr<SavedState> CheckpointStore::open_newest(
    const std::vector<int64_t>& steps, Feedback& feedback,
    const std::function<void(SavedState&)>& accept) const {
  for (const int64_t step : std::views::reverse(steps)) {
    const Path path = folder_.checkpoint(step);
    try {
      auto checkpoint = open_verified(path, Verification::Scope::all, Damage::Place::header, job_, feedback);
      on_every_rank(job_, [&] { accept(*checkpoint); });
      return checkpoint;
    } catch (const SharedError& error) {
      if (error.status() != ExitStatus::bad_input) throw;
      notify_(warning("skipping {}: {}", path.string(), error.what()));
    }
  }
  return nullptr;
}

SaveOrder CheckpointStore::make_order(Session& session, CheckpointRequest request) {
  expect(!save_, "one save at a time");
  return {.request = std::move(request),
          .step = session.steps(),
          .model = &model_files_.emplace(session.layout().tensors(),
                                         session.engine().sharding().options.weight_type),
          .state = session.state_view(),
          .trace = session.engine().streams().trace};
}

void CheckpointStore::begin_save(Session& session, CheckpointRequest request) {
  SaveOrder order = make_order(session, std::move(request));
  if (order.request.may_have_edits) order.state = with_edits_in_master(std::move(order.state));
  order.manifest.emplace(session.describe_state()).MergeFrom(order.request.facts);
  if (copy_) order.copy = &*copy_;
  save_.emplace(job_, files_, folder_, std::move(order));
}

void CheckpointStore::release_state() const {
  if (save_) save_->await_release();
}

std::optional<SaveReport> CheckpointStore::wait(bool block) {
  if (!save_) return std::nullopt;
  try {
    if (!save_->advance(block)) return std::nullopt;
  } catch (const SharedError&) {
    save_.reset();
    throw;
  }
  SaveReport report = save_->report();
  save_.reset();
  return report;
}

std::optional<Path> CheckpointStore::save_model(Session& session, SmallFiles small_files,
                                                const std::string& run_id, EarlierModel earlier) {
  SaveOrder order = make_order(session, {.small_files = std::move(small_files)});
  order.run_id = run_id;
  order.earlier_model = earlier;
  FolderSave save(job_, files_, folder_, std::move(order));
  save.advance(true);
  return save.report().set_aside_in;
}

void CheckpointStore::offer(int64_t step, bool is_rolling) const {
  const Path checkpoint = folder_.checkpoint(step);
  for (RemoteTarget* target : targets_) {
    if ((!is_rolling || target->takes_rolling()) && files_.exists(checkpoint / manifest_name)) {
      target->offer(checkpoint);
    }
  }
}

void CheckpointStore::prune(Retention retention) {
  if (job_.rank() != 0) return;
  pruner_.begin(std::move(retention), [this](const Path& checkpoint) {
    return std::ranges::any_of(targets_,
                               [&](const RemoteTarget* target) { return target->needs(checkpoint); });
  });
}

}  // namespace zrun
