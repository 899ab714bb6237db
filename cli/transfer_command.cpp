#include "cli/transfer_command.h"

#include "hub_upload/transfer_display.h"

namespace zrun {
namespace {

constexpr std::string_view resume_hint = "the same command resumes the transfer";

}  // namespace

void add_patterns(CLI::App& app, const std::string& name, std::vector<std::string>& patterns,
                  const std::string& description) {
  // If the option were bound to the vector, CLI11 would read a pattern in brackets as a list.
  app.add_option_function<std::string>(
         name, [&patterns](const std::string& pattern) { patterns.push_back(pattern); }, description)
      ->option_text("PATTERN")
      ->trigger_on_parse();
}

void TransferFlags::add_to(CLI::App& app, std::string& repo_type, std::string& revision,
                           std::vector<std::string>& include, std::vector<std::string>& exclude) {
  app.add_option("--repo-type", repo_type, "Repository type: model, dataset or space (default: model)")
      ->option_text("TYPE");
  app.add_option("--revision", revision, "Branch to upload to (default: main)")->option_text("NAME");
  add_patterns(app, "--include", include, "Transfer only files that match; can be repeated");
  add_patterns(app, "--exclude", exclude, "Skip files that match; can be repeated");
  app.add_option("--connections", connections,
                 fmt::format("Maximum number of connections (default: {})", connections))
      ->option_text("N")
      ->check(in_range<int>(1, hub::connections_limit));
  app.add_option("--timeout", timeout_s,
                 fmt::format("Reconnect after this long without a response (default: {})",
                             hub::NetworkOptions().idle_timeout_s))
      ->option_text("SECONDS")
      ->check(in_range<double>(hub::min_timeout_s, hub::max_wait_s));
  app.add_option("--retry-for", retry_for_s,
                 fmt::format("Give up after this long without progress (default: {})", retry_for_s))
      ->option_text("SECONDS")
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

int run_transfer(const std::string& program, const TransferFlags& flags,
                 const std::function<std::string(const hub::Observer&)>& transfer) {
  bool has_progressed = false;
  const auto work = [&](Feedback& feedback, const Interruption& interruption) {
    const hub::Observer shown = hub::display_observer(feedback);
    const bool shows_progress = !flags.quiet && !hub::is_switched_on("HF_HUB_DISABLE_PROGRESS_BARS");
    const hub::Observer observer{.notify =
                                     [&](const Message& message) {
                                       if (!flags.quiet || message.level == Level::warning) {
                                         shown.notify(message);
                                       }
                                     },
                                 .progress =
                                     [&](const TransferProgress& progress) {
                                       has_progressed |= progress.total.done_bytes > 0;
                                       if (shows_progress) shown.progress(progress);
                                     },
                                 .stop = interruption.stop()};
    return CommandResult{transfer(observer)};
  };
  return run_command(program, fmt::format("interrupted; {}", resume_hint), flags.json, work, [&] {
    if (has_progressed) std::fputs(fmt::format("{}: {}\n", program, resume_hint).c_str(), stderr);
  });
}

}  // namespace zrun
