#include "cli/console.h"
#include "cli/transfer_command.h"
#include "cli/zckpt/zckpt_tools.h"
#include "hub_upload/pull.h"

namespace zrun {
namespace {

constexpr const char* examples = R"(Examples:
  zckpt verify out/checkpoint-100
  zckpt diff out/checkpoint-100 other/checkpoint-100
  zckpt export out/checkpoint-100 model --format hf
  zckpt pull org/repo ./ckpt

A checkpoint is a checkpoint-STEP folder of zrun, or a folder of DeepSpeed's ZeRO stage 1, 2 or 3.
'zckpt COMMAND --help' tells more.
)";

constexpr const char* pull_examples = R"(Examples:
  zckpt pull org/repo ./ckpt                          every file
  zckpt pull org/repo ./ckpt --include 'step-100/'    one folder

After any interruption, run the same command again.

Exit status: 0 done; 2 wrong usage, input or token; 75 worth running again; 128 + N after signal N; else 1.
)";

std::string pull(const hub::PullOptions& options, const TransferFlags& flags, const hub::Observer& observer) {
  if (options.folder.empty()) {
    throw InputError("the folder to download into has an empty name; '.' is this one");
  }
  const hub::PullResult result = hub::pull(flags.settings(), options, observer);
  observer.notify(fmt::format("fetched {} ({}) of commit {}{}", format_count(result.fetched_files, "file"),
                              format_bytes(result.received_bytes), result.commit,
                              result.unchanged_files > 0
                                  ? fmt::format("; {} there already", format_count(result.unchanged_files))
                                  : ""));
  if (!flags.json) return printable_line(options.folder.string()) + "\n";
  return json_line({{"folder", options.folder.string()},
                    {"commit", result.commit},
                    {"fetched_files", result.fetched_files},
                    {"unchanged_files", result.unchanged_files},
                    {"received_bytes", result.received_bytes}});
}

int run(int argc, char** argv) {
  hub::PullOptions options;
  TransferFlags flags;
  std::string folder;

  CLI::App app("Inspects, verifies, compares, converts and downloads checkpoints.", "zckpt");
  app.usage("Usage: zckpt COMMAND ARGUMENTS [OPTIONS]")->require_subcommand(1)->footer(examples);
  ToolCommands tools(app);
  CLI::App& command =
      *app.add_subcommand("pull", "Download a repository from the Hugging Face Hub, resumably");
  command.usage("Usage: zckpt pull ORG/REPO DIR [OPTIONS]")->footer(pull_examples);
  command.add_option("REPO", options.repo.name, "ORG/REPO")->required()->option_text(" ");
  command.add_option("DIR", folder, "The folder to download into")->required()->option_text(" ");
  flags.add_to(command, options.repo.type, options.revision, options.filter.include, options.filter.exclude);
  command.add_flag("--overwrite", options.overwrite, "Also replace files that differ and that no pull wrote");
  command.get_option("--revision")->description("The branch, tag or commit, if not main");
  if (const std::optional<int> status = parse_command_line(app, argc, argv)) return *status;
  if (!command.parsed()) return tools.run();
  options.folder = folder;
  return run_transfer(app.get_name(), flags,
                      [&](const hub::Observer& observer) { return pull(options, flags, observer); });
}

}  // namespace
}  // namespace zrun

int main(int argc, char** argv) {
  zrun::reserve_standard_descriptors();
  return zrun::run(argc, argv);
}
