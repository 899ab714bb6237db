#include "cli/transfer_command.h"

#include "hub_upload/transfer_display.h"

namespace zrun {

void TransferFlags::add_to(CLI::App& app, std::string& repo_type, std::string& revision,
                           std::vector<std::string>& include, std::vector<std::string>& exclude) {
  add_value(app, "--repo-type TYPE", repo_type, "Repository type: model, dataset or space (default: model)");
  add_value(app, "--revision NAME", revision, "Branch to upload to (default: main)");
  add_repeated(app, "--include PATTERN", include, "Transfer only files that match; can be repeated");
  add_repeated(app, "--exclude PATTERN", exclude, "Skip files that match; can be repeated");
  add_value(app, "--connections N", connections,
            fmt::format("Maximum number of connections (default: {})", connections))
      ->check(in_range<int>(1, hub::connections_limit));
  add_value(app, "--timeout SECONDS", timeout_s,
            fmt::format("Reconnect after this long without a response (default: {})",
                        hub::NetworkOptions().idle_timeout_s))
      ->check(in_range<double>(hub::min_timeout_s, hub::max_wait_s));
  add_value(app, "--retry-for SECONDS", retry_for_s,
            fmt::format("Give up after this long without progress (default: {})", retry_for_s))
      ->check(in_range<double>(0, hub::max_wait_s));
  app.add_flag("--json", json, "Print the result as one JSON object");
  app.add_flag("--quiet", quiet, "Print only warnings, errors and the result");
}

hub::HubSettings TransferFlags::settings() const {
  hub::HubSettings settings = hub::HubSettings::from_environment();
  settings.max_connections = connections;
  if (timeout_s) settings.download_idle_timeout_s = settings.network.idle_timeout_s = *timeout_s;
  settings.retry_for_s = retry_for_s;
  return settings;
}

Notify TransferFlags::filtered(const Notify& notify) const {
  return [this, notify](const Message& message) {
    if (!quiet || message.level == Level::warning) notify(message);
  };
}

int run_transfer(const std::string& program, const TransferFlags& flags,
                 const std::function<std::string(const hub::Observer&)>& transfer) {
  constexpr std::string_view resume_hint = "the same command resumes the transfer";
  bool has_progressed = false;
  const auto work = [&](Feedback& feedback, const Interruption& interruption) {
    const hub::Observer shown = hub::display_observer(feedback);
    const bool shows_progress = !flags.quiet && !hub::is_switched_on("HF_HUB_DISABLE_PROGRESS_BARS");
    const auto show = [&](const TransferProgress& progress) {
      has_progressed |= progress.total.done_bytes > 0;
      if (shows_progress) shown.progress(progress);
    };
    hub::Observer observer{.progress = show, .stop = interruption.stop()};
    observer.notify = flags.filtered(shown.notify);
    return CommandResult{transfer(observer)};
  };
  return run_command(program, fmt::format("interrupted; {}", resume_hint), flags.json, work, [&] {
    if (has_progressed) std::fputs(fmt::format("{}: {}\n", program, resume_hint).c_str(), stderr);
  });
}

}  // namespace zrun
