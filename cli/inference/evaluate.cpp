#include "cli/inference/inference.h"

#include <cmath>

#include "comm/every_rank.h"
#include "runtime/train/evaluation/sample_set.h"
#include "runtime/train/reporting/training_log.h"

namespace zrun {
namespace {

class Evaluator {
 public:
  Evaluator(const EvaluateOptions& options, LaunchedRank& rank) : options_(options), rank_(rank) {}

  void run(Config config, const PrintLine& print) {
    JobControl& job = rank_.job();
    DataSection& data = config.data;
    const bool has_validation_data = data.val_set_size > 0 || !data.test_datasets.empty();
    const bool wants_training_data = options_.includes_training_data || !has_validation_data;
    // The training data may be large, and is then not read.
    if (!wants_training_data && !data.test_datasets.empty()) {
      data.datasets = data.test_datasets;
      data.streaming = false;
    }
    if (data.datasets.empty()) {
      throw SharedError(ExitStatus::bad_input,
                        "there is no data to evaluate on; set datasets or test_datasets");
    }
    const std::optional<int> gpu = choose_gpu(config.hardware.device, job, rank_.feedback().notify);
    setup_ = prepare_run(std::move(config), {}, gpu, rank_);
    on_every_rank(job, [&] {
      session_ =
          std::make_unique<Session>(setup_->hardware, setup_->model, setup_->shape().replica_options());
    });
    session_->open(setup_->source);

    if (wants_training_data && setup_->stream && setup_->stream->shards().size() > 1) {
      rank_.feedback().notify(
          note("the data is streamed, so the training loss is that of the first of its {}",
               format_count(setup_->stream->shards().size(), "shard")));
    }
    if (wants_training_data) measure("training", "train", training_set(*setup_));
    if (has_validation_data) measure("validation", "eval", validation_set(*setup_));
    session_->engine().finish();
    on_first_rank(job, [&] {
      if (options_.as_json) lines_ = {figures_.dump()};
      for (const std::string& line : lines_) print(line);
    });
    if (!is_finite_) {
      throw SharedError(ExitStatus::failed,
                        "the loss is not finite, so the weights have diverged; try an earlier checkpoint");
    }
  }

 private:
  void measure(std::string_view name, const std::string& prefix, const SampleSet& samples) {
    const auto [loss, targets] = measure_loss(samples, *session_, rank_.feedback());
    rank_.feedback().progress.clear();
    is_finite_ = is_finite_ && std::isfinite(loss);
    figures_[prefix + "_loss"] = loss;
    figures_[prefix + "_ppl"] = perplexity(loss);
    figures_[prefix + "_samples"] = samples.size;
    figures_[prefix + "_tokens"] = targets;
    lines_.push_back(fmt::format("{} loss {:.4f}, perplexity {:.2f}, on {} of {}", name, loss, std::exp(loss),
                                 format_count(targets, "token"), format_count(samples.size, "sample")));
  }

  const EvaluateOptions& options_;
  LaunchedRank& rank_;
  std::unique_ptr<RunSetup> setup_;
  std::unique_ptr<Session> session_;
  OrderedJson figures_;
  std::vector<std::string> lines_;
  bool is_finite_ = true;
};

}  // namespace

void evaluate(const Config& config, const ModelChoice& choice, const EvaluateOptions& options,
              JobControl& job, const Console& console, const PrintLine& print) {
  LaunchedRank rank(config, job, console);
  Evaluator evaluator(options, rank);
  rank.run([&] { evaluator.run(config_for_inference(config, choice, rank), print); });
}

}  // namespace zrun
