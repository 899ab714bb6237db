#include "runtime/session/inputs/model_origin.h"

#include <fmt/ranges.h>

#include "checkpoint/model_weights.h"
#include "comm/every_rank.h"
#include "hub_upload/transfer_display.h"

namespace zrun {

bool ModelOrigin::is_hub_id(const Path& base_model) {
  return !local_files().exists(base_model) && hub::is_repo_name(base_model.string());
}

ModelOrigin ModelOrigin::find(const Path& base_model, Feedback& feedback) {
  if (!is_hub_id(base_model)) return ModelOrigin(base_model);
  const ModelOrigin origin = [&] {
    try {
      return ModelOrigin(hub::CachedRepo::resolve(hub::HubSettings::from_environment(), {base_model.string()},
                                                  "main", hub::display_observer(feedback)));
    } catch (const Error& error) {
      feedback.progress.clear();
      throw Error(error.status(),
                  fmt::format("base_model {} is not a folder, so it was looked for on the Hub: {}",
                              in_quotes(base_model.string()), error.what()));
    }
  }();
  origin.fetch_description(feedback);
  return origin;
}

// Rank 0 goes first, so that it shows the download. Other hosts then fetch what their caches lack.
ModelOrigin ModelOrigin::find(const Path& base_model, JobControl& job, Feedback& feedback) {
  const std::string commit_found = text_from_first_rank(job, [&] {
    const ModelOrigin origin = find(base_model, feedback);
    return origin.cached_ ? origin.cached_->serialize() : "";
  });
  if (commit_found.empty()) return ModelOrigin(base_model);
  return make_on_every_rank(job, [&] {
    ModelOrigin origin(hub::CachedRepo::parse(hub::HubSettings::from_environment(), commit_found));
    origin.fetch_description(feedback);
    return origin;
  });
}

void ModelOrigin::fetch(const std::vector<std::string>& names, Feedback& feedback) const {
  if (cached_) cached_->fetch(names, hub::display_observer(feedback));
  feedback.progress.clear();
}

void ModelOrigin::fetch_description(Feedback& feedback) const {
  if (cached_ && !cached_->has(std::string(config_name))) {
    cached_->require_if_in_repo(std::string(config_name));
    throw InputError("base_model {} has no {} at its top; name a repository that from_pretrained loads",
                     in_quotes(cached_->name()), config_name);
  }
  std::vector<std::string> names(companion_names.begin(), companion_names.end());
  names.emplace_back(config_name);
  const auto is_wanted = [](const std::string& path) {
    return is_remote_code(path) || path == processor_template_name ||
           Path(path).parent_path() == named_templates_folder_name;
  };
  if (cached_) std::ranges::copy_if(cached_->paths(), std::back_inserter(names), is_wanted);
  fetch(names, feedback);
}

void ModelOrigin::fetch_weights(JobControl& job, Feedback& feedback) const {
  if (!cached_) return;
  const auto fetch_all = [&] {
    for (const std::string_view each : weights_entry_names) {
      const std::string entry(each);
      if (!cached_->has(entry)) continue;
      fetch({entry}, feedback);
      if (!is_weights_index(entry)) return;
      const std::set<std::string> shards = read_weights_index(local_files(), folder_ / entry);
      for (const std::string& shard : shards) cached_->require_if_in_repo(shard);
      return fetch({shards.begin(), shards.end()}, feedback);
    }
    for (const std::string_view entry : weights_entry_names) cached_->require_if_in_repo(std::string(entry));
    throw InputError(
        "base_model {} has none of {}; choose one with such weights, or set reinit_weights: true",
        in_quotes(cached_->name()), fmt::join(weights_entry_names, ", "));
  };
  on_first_rank(job, fetch_all);
  on_every_rank(job, fetch_all);
}

}  // namespace zrun
