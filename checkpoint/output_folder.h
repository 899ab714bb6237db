#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/folder_claim.h"

namespace zrun {

// For "checkpoint-STEP".
std::optional<int64_t> step_in_name(std::string_view folder);

// What zrun knows of the model that it has put at the top of a folder.
struct ModelRecord {
  std::string run_id;
  int64_t step = 0;
  std::map<std::string, std::string> stamps;  // Each file's file_stamp(), by name.
};

// What becomes of the files of an earlier model that are still as zrun wrote them.
enum class EarlierModel { set_aside, replaced };

// A run's output_dir. Results are written into a staging folder and then renamed, so nothing there ever looks
// complete when it is not. Nothing that zrun did not write is ever deleted. One rank makes these calls.
class OutputFolder {
 public:
  OutputFolder(FileSystem& files, Path folder) : files_(files), folder_(std::move(folder)) {}

  const Path& path() const { return folder_; }
  Path checkpoint(int64_t step) const;

  // Makes the folder and claims it, unless another job has it. From then on, every call that changes the
  // folder throws a SystemError if the claim no longer holds.
  bool try_to_claim(const Notify& notify = {});
  // The same, but another job's claim is an InputError.
  void claim(const Notify& notify = {});
  bool holds_claim() const { return claim_ && claim_->is_held(); }
  // Gives up the claim, and stands for another folder from now on.
  void change_to(Path folder);

  // Ascending, and including those of other trainers.
  std::vector<int64_t> checkpoint_steps() const;
  // Those that zrun wrote, which alone it ever deletes.
  std::vector<int64_t> own_checkpoint_steps() const;
  // One that only bounds the unsaved time, and is deleted once there is a newer one.
  bool is_rolling(int64_t step) const;

  // Finishes or undoes what a killed run left half done.
  void recover();

  Path staging(std::string_view name) const;
  // Returns a name that no save has had: an NFS client remembers which folder a name stood for, and would
  // write into that one, whatever it is called by now.
  std::string begin_staging(int64_t step);
  void discard_staging();  // Of any name.
  void publish_checkpoint(const Path& staged, int64_t step);

  // Moves these entries into a new subfolder, and returns that.
  Path set_aside(const std::vector<std::string>& names);
  Path set_aside(std::span<const int64_t> steps);
  // Before a report is written: sets a file of its name aside, unless that starts as the report will.
  void make_way_for(const std::string& name, std::string_view start);
  // Deletes the checkpoints in such a subfolder, and the subfolder if that empties it.
  void remove_set_aside(const Path& subfolder);
  // Files that were added to it or changed move into kept/. Returns their folder, if there are any.
  std::optional<Path> remove_checkpoint(const Path& checkpoint_folder);

  // The rest is about the model at the top of the folder.

  // The files that a model can have.
  std::vector<std::string> model_files() const;
  std::optional<ModelRecord> model_record() const;
  // Returns the subfolder into which earlier files have moved, if any have.
  std::optional<Path> publish_model(const Path& staged, ModelRecord record, EarlierModel earlier);
  // Finishes a publish_model() that was cut short.
  std::optional<Path> move_model_in();
  // From when a run begins to train until it publishes its model, an earlier model is out of date.
  // `is_ahead` if it is of a later step than the run began at, which holds for the run's restarts too.
  void mark_model_outdated(bool is_ahead);
  bool is_model_outdated() const;
  bool is_model_ahead() const;

 private:
  void require_claim() const;
  Path unused_subfolder() const;
  std::optional<Path> empty_doomed(const std::string& name);
  std::vector<std::string> files_in_the_way(const Path& staged,
                                            const std::optional<ModelRecord>& earlier) const;
  std::optional<Path> clear_the_way(const Path& staged);

  FileSystem& files_;
  Path folder_;
  std::unique_ptr<FolderClaim> claim_;
};

}  // namespace zrun
