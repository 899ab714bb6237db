#include "cli/zckpt/zckpt_tools.h"

#include "cli/command.h"
#include "cli/zckpt/comparison.h"
#include "cli/zckpt/inspection.h"
#include "cli/zckpt/verification.h"
#include "core/stopwatch.h"

namespace zrun {
namespace {

constexpr const char* inspect_footer =
    R"(It reads no values, and so does not show that they are intact; 'zckpt verify' does.
--json also lists the files and the tensors.

Examples:
  zckpt inspect out/checkpoint-100
  zckpt inspect from-deepspeed --json
)";

constexpr const char* verify_footer =
    R"(Examples:
  zckpt verify out/checkpoint-100 && zupload out/checkpoint-100 org/repo

Exit status: 0 intact; 1 damaged; 2 wrong usage, or not a checkpoint; 128 + N after signal N.
)";

constexpr const char* diff_footer =
    R"(Values are compared, so ranks, stages, types and formats may differ. A NaN equals a NaN.

Examples:
  zckpt diff out/checkpoint-100 other/checkpoint-100

Exit status: 0 equal; 1 different; 2 wrong usage, or a damaged checkpoint; 128 + N after signal N.
)";

constexpr const char* export_footer = R"(Formats:
  hf          a folder that from_pretrained loads
  deepspeed   a folder that DeepSpeed resumes from
  state       OUT/state.safetensors, in fp32: NAME, exp_avg.NAME and exp_avg_sq.NAME

Examples:
  zckpt export out/checkpoint-100 model --format hf --dtype fp32
  zckpt export out/checkpoint-100 for-deepspeed --format deepspeed --ranks 8 --stage 3
  zckpt export from-deepspeed model --format hf --model base-model

OUT appears whole or not at all.

Exit status: 0 done; 2 wrong usage, or a damaged checkpoint; 128 + N after signal N; else 1.
)";

constexpr int most_ranks = 65'536;

// A bar for the present activity, with its rate and the time that it still needs.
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

}  // namespace

ToolCommands::ToolCommands(CLI::App& app) : app_(app) {
  CLI::App& inspect = add_command("inspect", "CKPT", "Show a checkpoint's step, sharding, types and settings",
                                  inspect_footer);
  CLI::App& verify =
      add_command("verify", "CKPT", "Read every byte, and name each damaged file", verify_footer);
  CLI::App& diff = add_command("diff", "CKPT OTHER",
                               "Compare the weights and optimizer state of two checkpoints", diff_footer);
  diff.add_option("OTHER", other_folder_, "The checkpoint to compare it with")->required()->option_text(" ");
  for (CLI::App* command : {&inspect, &verify, &diff}) {
    command->add_flag("--json", json_, "Print the result as one JSON object");
  }
  add_export();
}

CLI::App& ToolCommands::add_command(const std::string& name, const std::string& arguments,
                                    const std::string& description, const std::string& footer) {
  CLI::App& command = *app_.add_subcommand(name, description);
  command.usage(fmt::format("Usage: zckpt {} {} [OPTIONS]", name, arguments))->footer(footer);
  command.add_option("CKPT", checkpoint_, "A checkpoint folder of zrun or DeepSpeed")
      ->required()
      ->option_text(" ");
  return command;
}

void ToolCommands::add_export() {
  CLI::App& command =
      add_command("export", "CKPT OUT --format FORMAT",
                  "Convert a checkpoint for transformers, DeepSpeed or a script", export_footer);
  command.add_option("OUT", other_folder_, "A new or empty folder")->required()->option_text(" ");
  command.add_option("--format", format_, "hf, deepspeed or state")
      ->required()
      ->option_text("FORMAT")
      ->check(CLI::IsMember({"hf", "deepspeed", "state"}));
  command.add_option("--dtype", weight_type_, "hf: bf16 or fp32, if not the saved type")
      ->option_text("TYPE")
      ->check(CLI::IsMember({"bf16", "fp32"}));
  command.add_option("--ranks", ranks_, "deepspeed: how many ranks will resume, if not as saved")
      ->option_text("N")
      ->check(CLI::Range(1, most_ranks));
  command.add_option("--stage", stage_, "deepspeed: 1, 2 or 3, if not as saved")
      ->option_text("S")
      ->check(CLI::Range(1, 3));
  command.add_flag("--single-group", single_group_, "deepspeed: for an optimizer with one parameter group");
  command
      .add_option("--sub-group-size", sub_group_size_,
                  "deepspeed: that of ds_config.json in stage 3, if not 1000000000")
      ->option_text("N")
      ->check(CLI::NonNegativeNumber);
  command.add_option("--model", model_, "hf, deepspeed: take config.json and the tokenizer from here")
      ->option_text("DIR");
}

tools::ExportRequest ToolCommands::export_request() const {
  const auto refuse = [&](bool misplaced, std::string_view option) {
    if (misplaced) throw InputError("{} does not apply to --format {}; leave it out", option, format_);
  };
  refuse(weight_type_ && format_ != "hf", "--dtype");
  refuse(ranks_ && format_ != "deepspeed", "--ranks");
  refuse(stage_ && format_ != "deepspeed", "--stage");
  refuse(single_group_ && format_ != "deepspeed", "--single-group");
  refuse(sub_group_size_ && format_ != "deepspeed", "--sub-group-size");
  refuse(model_ && format_ == "state", "--model");

  tools::ExportRequest request{.checkpoint = checkpoint_,
                               .target = other_folder_,
                               .ranks = ranks_,
                               .stage = stage_,
                               .single_group = single_group_,
                               .sub_group_size = sub_group_size_,
                               .model = model_};
  if (format_ == "deepspeed") request.format = tools::ExportFormat::deepspeed;
  if (format_ == "state") request.format = tools::ExportFormat::state;
  if (weight_type_) request.weight_type = weight_type_ == "bf16" ? DType::bf16 : DType::f32;
  return request;
}

tools::Report ToolCommands::answer(const tools::Observer& observer) const {
  FileSystem& files = local_files();
  if (app_.got_subcommand("inspect")) return tools::inspect(files, checkpoint_);
  if (app_.got_subcommand("diff")) return tools::compare(files, checkpoint_, other_folder_, observer);
  if (app_.got_subcommand("verify")) {
    return tools::verify(files, checkpoint_, static_cast<int>(std::thread::hardware_concurrency()), observer);
  }
  tools::export_checkpoint(files, export_request(), observer);
  return {.text = printable_line(other_folder_) + "\n"};
}

int ToolCommands::run() const {
  const auto work = [&](Feedback& feedback, const Interruption& interruption) {
    ByteMeter meter(feedback);
    const tools::Observer observer{
        .notify = feedback.notify,
        .progress = [&](std::string_view activity, int64_t done_bytes, int64_t total_bytes) {
          if (interruption.signal() != 0) throw SystemError("interrupted");
          meter.show(activity, done_bytes, total_bytes);
        }};
    const tools::Report report = answer(observer);
    return CommandResult{json_ ? json_line(report.json) : report.text, report.passed};
  };
  return run_command(app_.get_name(), "interrupted", json_, work);
}

}  // namespace zrun
