#include "runtime/train/publishing/publisher.h"

#include "checkpoint/output_folder.h"
#include "core/text.h"
#include "runtime/session/inputs/model_origin.h"
#include "runtime/train/publishing/run_repository.h"
#include "runtime/train/publishing/upload_queue.h"

namespace zrun {
namespace {

constexpr double timeout_at_start_s = 3;
constexpr double timeout_before_resume_s = 60;
// Xet holds 8 MiB for each, and for two more.
constexpr int connections_beside_training = 8;

// Ends a call to the Hub that takes longer.
hub::Observer observer_with_deadline(double seconds, const std::string& endpoint, Notify notify) {
  return {.notify = std::move(notify),
          .progress = [deadline_s = hub::now_s() + seconds, endpoint](const TransferProgress& progress) {
            if (hub::now_s() < deadline_s) return;
            throw Error(ExitStatus::try_again,
                        progress.trouble.empty() ? endpoint + " has not answered" : progress.trouble);
          }};
}

class HubPublisher final : public Publisher {
 public:
  explicit HubPublisher(const Config& config)
      : config_(config), settings_(hub::HubSettings::from_environment()) {
    target_.repo_name = config.publishing.hub_model_id;
    target_.make_public = config.publishing.hub_private_repo == false;
    target_.insists_on_private = config.publishing.hub_private_repo == true;
    target_.needs_every_file = true;
    target_.public_switch = "hub_private_repo: false";
    if (publishes_to_base(config) && !config.publishing.hub_overwrite) {
      throw InputError(
          "hub_model_id is base_model; choose another, or publish over it with --hub_overwrite=true");
    }
    ask_at_start([&](const Access& access) {
      hub::prepare_repository(access.settings, access.target, access.observer);
    });
  }

  std::optional<std::string> begin(PublishedRun run) override {
    repository_ = std::make_unique<RunRepository>(config_, std::move(run));
    std::optional<std::string> forecast;
    if (has_answered_) ask_at_start([&](const Access& access) { forecast = repository_->check(access); });
    if (!forecast || !config_.resumes_from_hub() || !config_.saving.keeps_rolling_checkpoint()) {
      return forecast;
    }
    takes_rolling_ = config_.publishing.hub_total_limit || repository_->knows_limit();
    return *forecast + (takes_rolling_
                            ? "; rolling checkpoints are uploaded too, as far as they fit"
                            : "; without that or hub_total_limit, rolling checkpoints stay on the disk");
  }

  bool takes_rolling() const override { return takes_rolling_; }

  void offer(const Path& checkpoint) override {
    const Path folder = checkpoint.has_filename() ? checkpoint : checkpoint.parent_path();
    const auto send = [this, folder](Access access) {
      access.settings.max_connections = connections_beside_training;
      std::string address = repository_->send_save(access, folder, is_ending_);
      was_left_out_ = address.empty();
      return address;
    };
    const std::scoped_lock lock(mutex_);
    newest_ = folder;
    checkpoints_.offer(make_job(folder, folder.filename(), send));
  }

  bool needs(const Path& checkpoint) const override { return checkpoints_.holds(checkpoint); }

  std::vector<Message> take_messages() override { return checkpoints_.take_messages(); }

  void finish_checkpoints(Feedback& feedback, const std::function<bool()>& cancelled) override {
    std::optional<Error> error = checkpoints_.drain(feedback, cancelled, timeout_s());
    if (!error && was_left_out_) {
      is_ending_ = true;  // No later save is left to wait for.
      offer(Path(newest_));
      error = checkpoints_.drain(feedback, cancelled, timeout_s());
      if (!error && was_left_out_ && config_.publishes_checkpoints()) {
        feedback.notify(note("the Hub has no room for {}, so it is only on this disk", newest_.string()));
      }
    }
    if (!error) return;
    const std::scoped_lock lock(mutex_);
    const std::string folder = shell_word(newest_);
    std::string message = fmt::format("{} is not on the Hub: {}\nTo send it: zckpt verify {} && {} {}",
                                      newest_.filename().string(), error->what(), folder,
                                      zupload_command(newest_, *error), shell_word(newest_.filename()));
    // A damaged checkpoint, or one that is too large for the quota, must not cost the model.
    if (error->status() != ExitStatus::try_again) {
      feedback.notify(warning("{}", printable(message)));
      lost_checkpoint_ = Error(error->status(), message);
      return;
    }
    const OutputFolder output(local_files(), config_.saving.output_dir);
    if (output.model_record() && !output.is_model_outdated()) message += how_to_send_model(*error);
    throw Error(error->status(), message);
  }

  void send_model(Feedback& feedback, const std::function<bool()>& cancelled) override {
    const std::optional<ModelCard> card = write_model_card(config_, feedback);
    UploadQueue queue(UploadQueue::Priority::normal);
    queue.offer(make_job(config_.saving.output_dir, "the model",
                         [&](const Access& access) { return repository_->send_model(access, card); }));
    if (const std::optional<Error> error = queue.drain(feedback, cancelled, timeout_s())) {
      throw Error(error->status(),
                  fmt::format("the model is saved in {}, but its upload is not finished: {}{}",
                              config_.saving.output_dir.string(), error->what(), how_to_send_model(*error)));
    }
    if (lost_checkpoint_) throw Error(lost_checkpoint_->status(), lost_checkpoint_->what());
  }

 private:
  using Access = RunRepository::Access;
  using Send = std::function<std::string(const Access&)>;

  void ask_at_start(const std::function<void(const Access&)>& ask) {
    const bool needs_answer = config_.resumes_from_hub();
    const double seconds = needs_answer ? std::clamp(timeout_s(), timeout_at_start_s, timeout_before_resume_s)
                                        : timeout_at_start_s;
    const auto pass_on = [&](const Message& message) { checkpoints_.pass_on(message); };
    try {
      // Once the Hub has answered, it is worth the wait for several calls.
      ask({settings_, target_,
           observer_with_deadline(has_answered_ ? timeout_before_resume_s : seconds, settings_.endpoint,
                                  pass_on)});
      has_answered_ = true;
    } catch (const Error& error) {
      if (error.status() != ExitStatus::try_again) throw InputError("hub_model_id: {}", error.what());
      if (needs_answer) {
        throw Error(error.status(),
                    fmt::format("cannot tell whether {} has a newer checkpoint: {}; try again, or run "
                                "without the Hub by adding --hub_model_id=",
                                config_.publishing.hub_model_id, error.what()));
      }
      checkpoints_.report_failure(error.what());
    }
  }

  // To the next attempt, a repository that the Hub made public would look like one that its owner did.
  UploadJob make_job(const Path& folder, std::string name, const Send& send) {
    return {folder, std::move(name), [this, send](const hub::Observer& observer) {
              hub::UploadRequest options = target_;
              options.insists_on_private = options.insists_on_private || was_made_public_;
              try {
                return send({settings_, options, observer});
              } catch (const hub::NotPrivate&) {
                was_made_public_ = true;
                throw;
              }
            }};
  }

  double timeout_s() const {
    return std::min(settings_.retry_for_s, static_cast<double>(config_.saving.final_save_timeout.count()));
  }

  // zupload would write over what this run was refused for.
  std::string zupload_command(const Path& folder, const Error& error) const {
    return fmt::format("zupload {}{} {}", target_.make_public ? "--public " : "", shell_word(folder),
                       error.status() == ExitStatus::try_again ? target_.repo_name : "ORG/REPO");
  }

  std::string how_to_send_model(const Error& error) const {
    const PublishedFiles files = PublishedFiles::of_model(config_.saving.output_dir);
    std::string command = zupload_command(config_.saving.output_dir, error);
    for (const std::string& name : files.names) {
      if (!name.starts_with("model-")) command += " --include " + shell_word(name);
    }
    command += " --include 'model*.safetensors' --exclude '*/'";
    if (!config_.adapter.enabled) {
      for (const std::string& pattern : weight_file_patterns()) command += " --delete " + shell_word(pattern);
    }
    if (files.edited.empty()) return "\nTo send the model: " + command;
    return fmt::format(
        "\nzupload would publish the local path in {}. Take that out, or run zrun again with "
        "--auto_resume_from_checkpoints=true\nTo send the model: {}",
        files.edited.begin()->first, command);
  }

  Config config_;
  hub::HubSettings settings_;
  hub::UploadRequest target_;
  std::unique_ptr<RunRepository> repository_;
  bool has_answered_ = false;
  bool takes_rolling_ = false;
  std::atomic<bool> was_made_public_ = false;
  std::atomic<bool> was_left_out_ = false;  // The save whose turn was last.
  std::atomic<bool> is_ending_ = false;
  std::mutex mutex_;
  Path newest_;
  std::optional<Error> lost_checkpoint_;
  UploadQueue checkpoints_{UploadQueue::Priority::low};  // Last, because its thread uses the others.
};

}  // namespace

bool publishes_to_base(const Config& config) {
  return ModelOrigin::is_hub_id(config.model.base_model) &&
         to_lower_ascii(config.model.base_model.string()) == to_lower_ascii(config.publishing.hub_model_id);
}

std::optional<int64_t> ask_for_room_on_hub(const Config& config) {
  const hub::HubSettings settings = hub::HubSettings::from_environment();
  hub::Storage storage;
  try {
    if (!settings.token.empty()) {
      storage = hub::ask_for_storage(
          settings, {config.publishing.hub_model_id}, config.publishing.hub_private_repo != false,
          observer_with_deadline(timeout_at_start_s, settings.endpoint, hub::Observer().notify));
    }
  } catch (const Error&) {
    return std::nullopt;
  }
  return room_on_hub(config, storage);
}

std::unique_ptr<Publisher> make_publisher(const Config& config) {
  return std::make_unique<HubPublisher>(config);
}

}  // namespace zrun
