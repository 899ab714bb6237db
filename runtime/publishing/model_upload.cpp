#include "runtime/publishing/model_upload.h"

#include "checkpoint/model_files.h"
#include "hub_upload/snapshot.h"

namespace zrun {
namespace {

// In a commit of its own: the model may take hours, in which someone can write a README.md.
void upload_card(const hub::HubSettings& settings, hub::UploadRequest options, const ModelCard& card,
                 const hub::Observer& observer) {
  const std::string readme(readme_name);
  const hub::Snapshot now = hub::take_snapshot(settings, options.repo(), options.revision, readme, observer);
  if (now.files.contains(readme) && !is_unedited_card(now.text.value_or(""))) {
    return observer.notify(fmt::format("note: {} keeps its {}, which is not zrun's or has been edited",
                                       options.repo_name, readme));
  }
  options.source.clear();
  options.delete_patterns.clear();
  options.commit_message = "Upload the model card";
  options.texts[readme] = card.readme;
  if (!card.loss_curve.empty()) options.texts[std::string(loss_curve_name)] = card.loss_curve;
  hub::upload(settings, options, observer);
}

}  // namespace

std::vector<std::string> weight_file_patterns() {
  return {std::string(single_weights_name), std::string(weights_index_name),
          R"(model-?????-of-?????.safetensors)", std::string(adapter_weights_name),
          std::string(adapter_config_name)};
}

hub::UploadRequest with_model(hub::UploadRequest options, const Path& folder) {
  options.source = folder;
  options.commit_message = "Upload the model";
  for (const std::string& name : local_files().list(folder)) {
    if (is_model_file(name)) options.include.push_back(hub::literal_pattern(name));
  }
  // Without a pattern, everything would go.
  if (options.include.empty()) throw SystemError("{} holds no model to upload", folder.string());
  options.exclude = {"*/"};
  // An adapter may join its model in a repository. A model replaces either, or transformers would apply the
  // adapter.
  if (!local_files().exists(folder / adapter_config_name)) options.delete_patterns = weight_file_patterns();
  return options;
}

std::string upload_model(const hub::HubSettings& settings, const hub::UploadRequest& options,
                         const std::optional<ModelCard>& card, const hub::Observer& observer) {
  hub::upload(settings, options, observer);
  if (card) upload_card(settings, options, *card, observer);
  return fmt::format("{}/{}", settings.endpoint, options.repo_name);
}

}  // namespace zrun
