#include <zrun/upload.h>

#include <charconv>

#include "cli/console.h"
#include "cli/transfer_command.h"
#include "hub_upload/self_test/self_test.h"
#include "hub_upload/upload.h"

namespace zrun {
namespace {

constexpr const char* examples = R"(Examples:
  zupload ./ckpt org/repo                          upload a folder to a private repository
  zupload ./ckpt org/repo step-100                 upload it to the folder step-100 there
  zupload ./ckpt org/repo --exclude '*optim*'      leave out the optimizer state
  zupload ./ckpt org/repo --delete '*' --dry-run   preview making the repository mirror ./ckpt
  zupload --self-test org/new-repo                 check that uploads to the Hub work

The token comes from HF_TOKEN or 'hf auth login'.
To resume an interrupted upload, run the same command again.

Exit status: 0 success; 2 invalid usage, input or token; 75 temporary failure, so try again;
128 + N stopped by signal N; 1 any other failure.
)";

constexpr std::array<std::string_view, 5> action_names{"added", "updated", "unchanged", "deleted", "ignored"};

std::string_view name_of(FileAction action) { return action_names.at(static_cast<size_t>(action)); }

// Returns bytes per second, from a rate such as 500k, 12MB/s or 1.5MiB.
double parse_rate(const std::string& text) {
  const std::map<std::string, double> units{{"", 1},      {"k", 1e3},   {"m", 1e6},  {"g", 1e9},
                                            {"ki", kibi}, {"mi", mebi}, {"gi", gibi}};
  double number = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  std::string_view unit = trim(end);
  if (unit.ends_with("/s")) unit.remove_suffix(2);
  if (unit.ends_with('B')) unit.remove_suffix(1);  // A small b could mean bits.
  const auto factor = units.find(to_lower_ascii(unit));
  const double rate = error == std::errc() && factor != units.end() ? number * factor->second : 0;
  if (rate >= hub::min_rate_limit && rate <= hub::max_rate_limit) return rate;
  throw InputError("--limit-rate must be at least 1k bytes per second, such as 500k, 12M or 1.5GiB, not {}",
                   in_quotes(text));
}

std::string as_json(const UploadResult& result, const UploadOptions& options, double seconds) {
  OrderedJson files = Json::array();
  for (const FileOutcome& file : result.files) {
    files.push_back({{"path", file.path}, {"size", file.size_bytes}, {"action", name_of(file.action)}});
  }
  return json_line({{"url", result.url},
                    {"commit", result.commit.empty() ? Json() : Json(result.commit)},
                    {"committed", result.committed},
                    {"dry_run", options.dry_run},
                    {"sent_bytes", result.sent_bytes},
                    {"kept_bytes", result.kept_bytes},
                    {"retries", result.retries},
                    {"seconds", seconds},
                    {"files", files}});
}

std::string count_actions(const UploadResult& result) {
  std::map<FileAction, int64_t> counts;
  for (const FileOutcome& file : result.files) ++counts[file.action];
  std::string text;
  for (const auto& [action, count] : counts) {
    text += text.empty() ? format_count(count, "file") : ", " + format_count(count);
    text += fmt::format(" {}", name_of(action));
  }
  return text.empty() ? "no files" : text;
}

std::string summary(const UploadResult& result, const UploadOptions& options, double seconds) {
  if (options.dry_run) {
    return fmt::format("dry run, so nothing was changed; a real run would give {}", count_actions(result));
  }
  if (!result.committed) return "nothing to commit: the files are already at " + printable_line(result.url);
  return fmt::format(
      "committed in {}: {}{}", format_duration(seconds), count_actions(result),
      result.sent_bytes > 0 ? fmt::format("; sent {} of large files", format_bytes(result.sent_bytes)) : "");
}

std::string list_files(const UploadResult& result) {
  std::string text;
  for (const FileOutcome& file : result.files) {
    text += fmt::format("{:<9}  {:>10}  {}\n", name_of(file.action), format_bytes(file.size_bytes),
                        printable_line(file.path));
  }
  return text;
}

int run_self_test(const std::string& program, const hub::RepoId& repo, const TransferFlags& flags) {
  constexpr std::array<std::string_view, 3> verdict_names{"ok", "note", "failed"};
  const auto work = [&](Feedback& feedback, const Interruption& interruption) {
    const hub::Observer observer{.notify = flags.filtered(feedback.notify), .stop = interruption.stop()};
    CommandResult result;
    OrderedJson checks = Json::array();
    for (const hub::Finding& finding : hub::self_test(flags.settings(), repo, observer)) {
      const std::string_view verdict = verdict_names.at(static_cast<size_t>(finding.verdict));
      checks.push_back({{"name", finding.name}, {"verdict", verdict}, {"text", finding.text}});
      result.text += fmt::format("{:<6}  {:<25}  {}\n", verdict, finding.name, printable_line(finding.text));
      result.passed &= finding.verdict != hub::Finding::Verdict::failed;
    }
    if (flags.json) result.text = json_line({{"passed", result.passed}, {"checks", checks}});
    return result;
  };
  return run_command(program, fmt::format("interrupted; check that {} is gone", repo.name), flags.json, work);
}

int run(int argc, char** argv) {
  UploadOptions options;
  TransferFlags flags;
  std::string source;
  std::string repo;
  std::string transport = "auto";
  std::optional<std::string> rate;
  std::optional<std::string> self_test_repo;
  const std::map<std::string, Transport> transports{
      {"auto", Transport::automatic}, {"xet", Transport::xet}, {"lfs", Transport::lfs}};

  CLI::App app("Upload a folder or a file to the Hugging Face Hub", "zupload");
  describe_command(app, "DIR_OR_FILE REPO", examples);
  CLI::Option* const source_option = app.add_option("DIR_OR_FILE", source, "The folder or file to upload");
  CLI::Option* const repo_option =
      app.add_option("REPO", repo, "The repository, such as org/repo; it is created if needed");
  app.add_option("PATH_IN_REPO", options.path_in_repo, "An optional destination inside the repository");
  app.add_flag("--public", options.make_public, "Make a new repository public instead of private");
  app.add_flag("--private", options.insists_on_private, "Refuse to upload to a public repository");
  add_value(app, "--commit-message MSG", options.commit_message, "Message for the commit");
  app.add_flag("--create-pr", options.create_pull_request,
               "Open a pull request instead of changing the branch");
  add_repeated(app, "--delete PATTERN", options.delete_patterns,
               "Delete matching remote files that are not in this upload; can be repeated");
  app.add_flag("--dry-run", options.dry_run, "List the changes without making them");
  add_value(app, "--transport NAME", transport, "Protocol for large files: auto, xet or lfs (default: auto)")
      ->check(CLI::IsMember(transports));
  add_value(app, "--limit-rate RATE", rate, "Maximum bytes per second, such as 20M");
  flags.add_to(app, options.repo_type, options.revision, options.include, options.exclude);
  add_value(app, "--self-test REPO", self_test_repo,
            "Test uploads in this new private repository, then delete it");
  app.callback([&] {
    const std::set<std::string> for_self_test{"--self-test", "--repo-type", "--timeout",
                                              "--retry-for", "--json",      "--quiet"};
    for (const CLI::Option* option : app.get_options()) {
      const bool is_given = option->count() > 0;
      if (self_test_repo && is_given && !for_self_test.contains(option->get_name())) {
        throw CLI::ExcludesError("--self-test", option->get_name());
      }
      if (!self_test_repo && !is_given && (option == source_option || option == repo_option)) {
        throw CLI::RequiredError(option->get_name());
      }
    }
  });
  if (const std::optional<int> status = parse_command_line(app, argc, argv)) return *status;
  if (self_test_repo) return run_self_test(app.get_name(), {*self_test_repo, options.repo_type}, flags);
  options.transport = transports.at(transport);
  options.connections = flags.connections;
  options.retry_for = std::chrono::duration<double>(flags.retry_for_s);
  if (flags.timeout_s) options.timeout = std::chrono::duration<double>(*flags.timeout_s);

  return run_transfer(app.get_name(), flags, [&](const hub::Observer& observer) {
    if (rate) options.limit_bytes_per_s = parse_rate(*rate);
    options.progress = observer.progress;
    options.stop = observer.stop;
    const double started_s = hub::now_s();
    const UploadResult result = hub::upload(source, repo, options, observer.notify);
    const double seconds = hub::now_s() - started_s;
    observer.notify(summary(result, options, seconds));
    if (flags.json) return as_json(result, options, seconds);
    return options.dry_run ? list_files(result) : printable_line(result.url) + "\n";
  });
}

}  // namespace
}  // namespace zrun

int main(int argc, char** argv) {
  zrun::reserve_standard_descriptors();
  return zrun::run(argc, argv);
}
