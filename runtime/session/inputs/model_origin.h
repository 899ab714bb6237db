#pragma once

#include <optional>

#include "comm/job_control.h"
#include "core/feedback.h"
#include "hub_upload/repo_cache.h"

namespace zrun {

// Where base_model's files are: in a folder, or on the Hub and then in the Hugging Face cache.
class ModelOrigin {
 public:
  // Both leave the config and the tokenizer in folder(). The second is collective.
  static ModelOrigin find(const Path& base_model, Feedback& feedback);
  static ModelOrigin find(const Path& base_model, JobControl& job, Feedback& feedback);

  // False if a local folder has that name.
  static bool is_hub_id(const Path& base_model);

  const Path& folder() const { return folder_; }
  bool is_on_hub() const { return cached_.has_value(); }

  // Collective. This is a separate step, so that a model that zrun cannot train is refused before the
  // download.
  void fetch_weights(JobControl& job, Feedback& feedback) const;

 private:
  explicit ModelOrigin(Path folder) : folder_(std::move(folder)) {}
  explicit ModelOrigin(const hub::CachedRepo& cached) : folder_(cached.folder()), cached_(cached) {}

  void fetch(const std::vector<std::string>& names, Feedback& feedback) const;
  void fetch_description(Feedback& feedback) const;

  Path folder_;
  std::optional<hub::CachedRepo> cached_;
};

}  // namespace zrun
