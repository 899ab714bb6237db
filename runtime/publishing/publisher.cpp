#include "runtime/publishing/publisher.h"

#include "checkpoint/model_files.h"
#include "runtime/publishing/checkpoint_upload.h"
#include "runtime/publishing/model_upload.h"
#include "runtime/publishing/upload_queue.h"

namespace zrun {
namespace {

constexpr double patience_at_start_s = 3;
// Xet holds 8 MiB for each, and for two more.
constexpr int connections_beside_training = 8;

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

class HubPublisher final : public Publisher {
 public:
  explicit HubPublisher(const Config& config)
      : config_(config), settings_(hub::HubSettings::from_environment()) {
    target_.repo_name = config.hub_model_id;
    target_.make_public = config.hub_private_repo == false;
    target_.insists_on_private = config.hub_private_repo == true;
    target_.needs_every_file = true;
    target_.public_switch = "hub_private_repo: false";
    check_access();
  }

  void offer(const Path& checkpoint) override {
    const Path folder = checkpoint.has_filename() ? checkpoint : checkpoint.parent_path();
    hub::HubSettings settings = settings_;
    settings.most_connections = connections_beside_training;
    const auto send = [settings, folder](const hub::UploadRequest& options, const hub::Observer& observer) {
      return upload_checkpoint(settings, options, folder, observer);
    };
    const std::scoped_lock lock(mutex_);
    newest_ = folder;
    checkpoints_.offer(parcel(folder, folder.filename(), send));
  }

  bool needs(const Path& checkpoint) const override { return checkpoints_.holds(checkpoint); }

  std::vector<std::string> take_news() override { return checkpoints_.take_news(); }

  void finish_checkpoints(ProgressDisplay& display, const std::function<bool()>& cancelled) override {
    const std::optional<Error> obstacle = checkpoints_.drain(display, cancelled, patience_s());
    if (!obstacle) return;
    const std::scoped_lock lock(mutex_);
    const std::string folder = shell_word(newest_);
    std::string message = fmt::format("{} is not on the Hub: {}\nTo send it: zckpt verify {} && {} {}",
                                      newest_.filename().string(), obstacle->what(), folder,
                                      zupload_command(newest_), shell_word(newest_.filename()));
    // A damaged checkpoint, or one that is too large for the quota, must not cost the model.
    if (obstacle->status() != ExitStatus::try_again) {
      display.say("warning: " + printable(message));
      lost_checkpoint_ = Error(obstacle->status(), message);
      return;
    }
    if (std::ranges::any_of(local_files().list(config_.output_dir), is_config_file)) {
      message += how_to_send_model();
    }
    throw Error(obstacle->status(), message);
  }

  void send_model(ProgressDisplay& display, const std::function<bool()>& cancelled) override {
    const std::optional<ModelCard> card = write_model_card(config_, display);
    UploadQueue queue(UploadQueue::Priority::normal);
    queue.offer(parcel(config_.output_dir, "the model",
                       [&](const hub::UploadRequest& options, const hub::Observer& observer) {
                         return upload_model(settings_, with_model(options, config_.output_dir), card,
                                             observer);
                       }));
    if (const std::optional<Error> obstacle = queue.drain(display, cancelled, patience_s())) {
      throw Error(obstacle->status(),
                  fmt::format("the model is saved in {}, but its upload is not finished: {}{}",
                              config_.output_dir.string(), obstacle->what(), how_to_send_model()));
    }
    if (lost_checkpoint_) throw Error(lost_checkpoint_->status(), lost_checkpoint_->what());
  }

 private:
  using Send = std::function<std::string(const hub::UploadRequest&, const hub::Observer&)>;

  void check_access() {
    const double deadline_s = hub::now_s() + patience_at_start_s;
    const hub::Observer observer{.notify = [&](const std::string& message) { checkpoints_.pass_on(message); },
                                 .progress =
                                     [&](const TransferProgress& progress) {
                                       if (hub::now_s() < deadline_s) return;
                                       throw Error(ExitStatus::try_again,
                                                   progress.trouble.empty()
                                                       ? settings_.endpoint + " has not answered"
                                                       : progress.trouble);
                                     }};
    try {
      hub::prepare_repository(settings_, target_, observer);
    } catch (const Error& error) {
      if (error.status() != ExitStatus::try_again) throw InputError("hub_model_id: {}", error.what());
      checkpoints_.report_failure(error.what());
    }
  }

  // To the next attempt, a repository that the Hub made public would look like one that its owner did.
  Parcel parcel(const Path& folder, std::string name, const Send& send) {
    return {folder, std::move(name), [this, send](const hub::Observer& observer) {
              hub::UploadRequest options = target_;
              options.insists_on_private = options.insists_on_private || was_made_public_;
              try {
                return send(options, observer);
              } catch (const hub::NotPrivate&) {
                was_made_public_ = true;
                throw;
              }
            }};
  }

  double patience_s() const {
    return std::min(settings_.retry_for_s, static_cast<double>(config_.final_save_timeout.count()));
  }

  std::string zupload_command(const Path& folder) const {
    return fmt::format("zupload {}{} {}", target_.make_public ? "--public " : "", shell_word(folder),
                       target_.repo_name);
  }

  std::string how_to_send_model() const {
    const hub::UploadRequest options = with_model(target_, config_.output_dir);
    std::string command = zupload_command(options.source);
    for (const std::string& pattern : options.include) {
      if (!pattern.ends_with(".safetensors")) command += " --include " + shell_word(pattern);
    }
    command += " --include 'model*.safetensors' --exclude '*/'";
    for (const std::string& pattern : options.delete_patterns) command += " --delete " + shell_word(pattern);
    return "\nTo send the model: " + command;
  }

  Config config_;
  hub::HubSettings settings_;
  hub::UploadRequest target_;
  std::atomic<bool> was_made_public_ = false;
  std::mutex mutex_;
  Path newest_;
  std::optional<Error> lost_checkpoint_;
  UploadQueue checkpoints_{UploadQueue::Priority::low};  // Last, because its thread uses the others.
};

}  // namespace

std::unique_ptr<Publisher> make_publisher(const Config& config) {
  return std::make_unique<HubPublisher>(config);
}

}  // namespace zrun
