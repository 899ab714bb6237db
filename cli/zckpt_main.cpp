#include "cli/console.h"
#include "cli/transfer_command.h"
#include "cli/zckpt/tools.h"
#include "core/control_groups.h"
#include "core/stopwatch.h"
#include "hub_upload/pull.h"

namespace zrun {
namespace {

constexpr const char* overview_footer = R"(Examples:
  zckpt verify out/checkpoint-100
  zckpt diff out/checkpoint-100 other/checkpoint-100
  zckpt export out/checkpoint-100 ./model --format hf
  zckpt pull org/repo ./ckpt
  zckpt export --help

zckpt reads zrun's checkpoints, and DeepSpeed's from ZeRO stage 1, 2 or 3.
)";

constexpr const char* inspect_footer = R"(Examples:
  zckpt inspect out/checkpoint-100
  zckpt inspect ./deepspeed-ckpt --json  also list the files and the tensors

This command does not read the tensors. To check that they are intact, use 'zckpt verify'.
)";

constexpr const char* verify_footer = R"(Examples:
  zckpt verify out/checkpoint-100 && zupload out/checkpoint-100 org/repo

Exit status: 0 intact; 1 damaged; 2 invalid usage, or not a checkpoint; 128 + N stopped by signal N.
)";

constexpr const char* diff_footer = R"(Examples:
  zckpt diff out/checkpoint-100 other/checkpoint-100

Only the values are compared, so the rank count, ZeRO stage, data type and format may differ.
Two NaNs count as equal.

Exit status: 0 equal; 1 different; 2 invalid usage, or a damaged checkpoint;
128 + N stopped by signal N.
)";

constexpr const char* export_footer = R"(Formats:
  hf          A folder that from_pretrained can load
  deepspeed   A checkpoint that DeepSpeed can resume from
  state       One safetensors file with the weights and both Adam moments in fp32

Examples:
  zckpt export out/checkpoint-100 ./model --format hf --dtype fp32
  zckpt export out/checkpoint-100 for-deepspeed --format deepspeed --ranks 8 --stage 3
  zckpt export ./deepspeed-ckpt ./model --format hf --model ./base-model

An export that fails leaves no partial result in OUT.

Exit status: 0 success; 2 invalid usage, or a damaged checkpoint; 128 + N stopped by signal N;
1 any other failure.
)";

constexpr const char* pull_footer = R"(Examples:
  zckpt pull org/repo ./ckpt                         download every file
  zckpt pull org/repo ./ckpt --include 'step-100/'   download one folder

To resume an interrupted download, run the same command again.

Exit status: 0 success; 2 invalid usage, input or token; 75 temporary failure, so try again;
128 + N stopped by signal N; 1 any other failure.
)";

// A progress bar for the current activity, with its rate and the remaining time.
class ByteMeter {
 public:
  explicit ByteMeter(Feedback& feedback) : feedback_(feedback) {}

  void show(std::string_view activity, int64_t done_bytes, int64_t total_bytes) {
    if (activity != activity_ || done_bytes < done_bytes_) {
      activity_ = activity;
      watch_ = {};
    }
    done_bytes_ = done_bytes;
    const auto done = static_cast<double>(done_bytes);
    const auto total = static_cast<double>(std::max<int64_t>(total_bytes, 1));
    Progress progress{
        activity_, done / total, {format_bytes(done_bytes) + " of " + format_bytes(total_bytes)}};
    const double seconds = watch_.seconds();
    if (seconds >= 1 && done_bytes > 0) {
      progress.details.push_back(format_bytes(static_cast<int64_t>(done / seconds)) + "/s");
      progress.details.push_back(format_duration(std::max(total - done, 0.0) * seconds / done) + " left");
    }
    feedback_.progress.show(progress);
  }

 private:
  Feedback& feedback_;
  std::string activity_;
  int64_t done_bytes_ = 0;
  Stopwatch watch_;
};

// Runs one of the commands that work on local checkpoints, and returns the exit status.
int run_tool(bool as_json, const std::function<tools::Report(const tools::Observer&)>& tool) {
  return run_command(
      "zckpt", "interrupted", as_json, [&](Feedback& feedback, const Interruption& interruption) {
        ByteMeter meter(feedback);
        const auto show = [&](std::string_view activity, int64_t done_bytes, int64_t total_bytes) {
          if (interruption.signal() != 0) throw SystemError("interrupted");
          meter.show(activity, done_bytes, total_bytes);
        };
        const tools::Report report = tool({.notify = feedback.notify, .progress = show});
        return CommandResult{as_json ? json_line(report.json) : report.text, report.passed};
      });
}

struct ExportFlags {
  void add_to(CLI::App& command) {
    constexpr int max_export_ranks = 65'536;
    add_value(command, "--format NAME", format, "Required: hf, deepspeed or state")
        ->required()
        ->check(CLI::IsMember({"hf", "deepspeed", "state"}));
    add_value(command, "--model DIR", model, "Take config.json and the tokenizer from this model folder");
    add_value(command, "--dtype TYPE", weight_type, "For hf: bf16 or fp32 (default: as saved)")
        ->check(CLI::IsMember({"bf16", "fp32"}));
    add_value(command, "--ranks N", request.ranks,
              "For deepspeed: number of ranks that will resume (default: as saved)")
        ->check(in_range(1, max_export_ranks));
    add_value(command, "--stage N", request.stage, "For deepspeed: ZeRO stage 1, 2 or 3 (default: as saved)")
        ->check(in_range(1, 3));
    command.add_flag("--single-group", request.single_group,
                     "For deepspeed: put all parameters in one optimizer group");
    add_value(command, "--sub-group-size N", request.sub_group_size,
              "For deepspeed: sub_group_size in your ds_config.json (default: 1000000000)")
        ->check(in_range<int64_t>(0, std::numeric_limits<int64_t>::max()));
  }

  tools::ExportRequest to_request(const Path& checkpoint, const Path& target) {
    const auto refuse = [&](bool misplaced, std::string_view option) {
      if (misplaced) throw InputError("{} does not apply to --format {}; leave it out", option, format);
    };
    refuse(weight_type && format != "hf", "--dtype");
    refuse(request.ranks && format != "deepspeed", "--ranks");
    refuse(request.stage && format != "deepspeed", "--stage");
    refuse(request.single_group && format != "deepspeed", "--single-group");
    refuse(request.sub_group_size && format != "deepspeed", "--sub-group-size");
    refuse(model && format == "state", "--model");
    request.checkpoint = checkpoint;
    request.target = target;
    request.model = model;
    if (format == "deepspeed") request.format = tools::ExportFormat::deepspeed;
    if (format == "state") request.format = tools::ExportFormat::state;
    if (weight_type) request.weight_type = weight_type == "bf16" ? DType::bf16 : DType::f32;
    return request;
  }

  tools::ExportRequest request;
  std::string format;
  std::optional<std::string> weight_type;
  std::optional<std::string> model;
};

std::string pull(const hub::PullOptions& options, const TransferFlags& flags, const hub::Observer& observer) {
  if (options.folder.empty()) {
    throw InputError("the folder to download into has an empty name; use '.' for the current folder");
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
  std::string checkpoint;
  std::string folder;
  ExportFlags export_flags;
  hub::PullOptions options;
  TransferFlags flags;

  CLI::App app("Inspect, verify, compare, convert and download checkpoints", "zckpt");
  describe_command(app, "COMMAND", overview_footer).require_subcommand(1);
  const auto add_tool = [&](const char* name, const char* arguments, const char* description,
                            const char* footer) {
    CLI::App* command = &describe_command(*app.add_subcommand(name, description), arguments, footer);
    command->add_option("CKPT", checkpoint, "A checkpoint folder of zrun or DeepSpeed")->required();
    return command;
  };
  CLI::App* inspect =
      add_tool("inspect", "CKPT", "Show a checkpoint's step, sharding, dtypes and settings", inspect_footer);
  CLI::App* verify = add_tool("verify", "CKPT", "Check every byte of a checkpoint and list its damaged files",
                              verify_footer);
  CLI::App* diff = add_tool("diff", "CKPT OTHER",
                            "Compare the weights and optimizer state of two checkpoints", diff_footer);
  diff->add_option("OTHER", folder, "The checkpoint to compare it with")->required();
  for (CLI::App* command : {inspect, verify, diff}) {
    command->add_flag("--json", flags.json, "Print the result as one JSON object");
  }
  CLI::App* convert =
      add_tool("export", "CKPT OUT --format NAME",
               "Convert a checkpoint for transformers, DeepSpeed or your own script", export_footer);
  convert->add_option("OUT", folder, "A new or empty folder for the result")->required();
  export_flags.add_to(*convert);

  CLI::App& download =
      describe_command(*app.add_subcommand("pull", "Download a repository from the Hugging Face Hub"),
                       "REPO DIR", pull_footer);
  download.add_option("REPO", options.repo.name, "The repository, such as org/repo")->required();
  download.add_option("DIR", folder, "The folder to download into")->required();
  flags.add_to(download, options.repo.type, options.revision, options.filter.include, options.filter.exclude);
  download.add_flag("--overwrite", options.overwrite,
                    "Replace conflicting local files, even if you edited them");
  download.get_option("--revision")->description("Branch, tag or commit to download (default: main)");

  if (const std::optional<int> status = parse_command_line(app, argc, argv)) return *status;
  if (download.parsed()) {
    options.folder = folder;
    return run_transfer(app.get_name(), flags,
                        [&](const hub::Observer& observer) { return pull(options, flags, observer); });
  }
  return run_tool(flags.json, [&](const tools::Observer& observer) {
    FileSystem& files = local_files();
    if (inspect->parsed()) return tools::inspect(files, checkpoint);
    if (diff->parsed()) return tools::compare(files, checkpoint, folder, observer);
    if (verify->parsed()) return tools::verify(files, checkpoint, usable_cores(), observer);
    tools::export_checkpoint(files, export_flags.to_request(checkpoint, folder), observer);
    return tools::Report{.text = printable_line(folder) + "\n"};
  });
}

}  // namespace
}  // namespace zrun

int main(int argc, char** argv) {
  zrun::reserve_standard_descriptors();
  return zrun::run(argc, argv);
}
