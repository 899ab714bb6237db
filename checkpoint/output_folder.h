#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/folder_claim.h"

namespace zrun {

// Parses the step out of "checkpoint-STEP".
std::optional<int64_t> step_in_name(std::string_view folder);

// Describes the final model that zrun has saved at the top level of a folder.
struct ModelRecord {
  std::string run_id;
  int64_t step = 0;
  std::map<std::string, std::string> stamps;  // Each file's file_stamp(), by name.
};

// What to do with an earlier model's files that are unchanged since zrun wrote them.
enum class EarlierModel { set_aside, replaced };

// A run's output_dir. Results are written into a staging folder and then renamed, so an incomplete result
// never looks complete. Only files that zrun wrote are ever deleted. Call this from one rank only.
class OutputFolder {
 public:
  OutputFolder(FileSystem& files, Path folder) : files_(files), folder_(std::move(folder)) {}

  const Path& path() const { return folder_; }
  Path checkpoint(int64_t step) const;

  // Creates and claims the folder. Returns false if another job has claimed it. Afterwards, every call that
  // changes the folder throws a SystemError if the claim has been lost.
  bool try_to_claim(const Notify& notify = {});
  // Like try_to_claim(), but throws an InputError if another job has claimed the folder.
  void claim(const Notify& notify = {});
  bool holds_claim() const { return claim_ && claim_->is_held(); }
  // Releases the claim and switches to another folder.
  void change_to(Path folder);

  // The steps of all checkpoint-N folders in ascending order, including those that other trainers wrote.
  std::vector<int64_t> checkpoint_steps() const;
  // The steps of the checkpoints that zrun wrote. No others are ever deleted.
  std::vector<int64_t> own_checkpoint_steps() const;
  // A rolling checkpoint is saved only for max_unsaved_minutes, and is deleted once a newer checkpoint
  // exists.
  bool is_rolling(int64_t step) const;

  // Finishes or undoes what a killed run left half done.
  void recover();

  Path staging(std::string_view name) const;
  // Creates a staging folder and returns its name. Names are never reused, because an NFS client caches the
  // folder behind a name and would keep writing into it after a rename.
  std::string begin_staging(int64_t step);
  void discard_staging();  // Removes every staging folder.
  void publish_checkpoint(const Path& staged, int64_t step);

  // Moves these entries into a new subfolder, and returns that.
  Path set_aside(const std::vector<std::string>& names);
  Path set_aside(std::span<const int64_t> steps);
  // Call this before writing a report. An existing file of that name is set aside unless it begins with
  // `start`, which marks it as an earlier report.
  void make_way_for(const std::string& name, std::string_view start);
  // Deletes the checkpoints in such a subfolder, and the subfolder if that empties it.
  void remove_set_aside(const Path& subfolder);
  // Deletes a checkpoint. Files that the user added or changed are moved under kept/, and their new folder is
  // returned.
  std::optional<Path> remove_checkpoint(const Path& checkpoint_folder);

  // The remaining methods concern the final model at the top level of the folder.

  // The files in the folder whose names are those of model files.
  std::vector<std::string> model_files() const;
  std::optional<ModelRecord> model_record() const;
  // Moves a staged model into the folder. If earlier files had to be set aside, returns their subfolder.
  std::optional<Path> publish_model(const Path& staged, ModelRecord record, EarlierModel earlier);
  // Finishes a publish_model() that was cut short.
  std::optional<Path> move_model_in();
  // An earlier model is outdated from the start of training until the run publishes its own. Pass `is_ahead`
  // if that model is from a later step than the one at which the run started. The flag survives restarts.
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
