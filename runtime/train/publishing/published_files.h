#pragma once

#include "hub_upload/upload.h"

// The files of a checkpoint or a model, as a run publishes them: without the paths of this machine.
namespace zrun {

struct PublishedFiles {
  static PublishedFiles of_checkpoint(const Path& checkpoint);
  static PublishedFiles of_model_in_checkpoint(const Path& checkpoint);
  static PublishedFiles of_model(const Path& output_dir);

  // Adds the files to a request that uploads into `folder_in_repo`, which is empty for the top level.
  void add_to(hub::UploadRequest& request, const std::string& folder_in_repo) const;

  Path folder;
  std::set<std::string> names;
  // Both maps are keyed by file name. `edited` holds contents that are uploaded instead of the local file.
  std::map<std::string, std::string> edited;
  std::map<std::string, hub::KnownDigests> digests;
};

// Whether a model or a checkpoint can have a file of this name, in the formats of other programs too.
bool is_result_file(std::string_view name);

// Every name that zrun gives a file of weights, or their index.
std::vector<std::string> weight_file_patterns();

}  // namespace zrun
