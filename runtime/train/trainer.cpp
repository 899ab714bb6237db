#include "runtime/train/trainer.h"

#include "comm/every_rank.h"
#include "runtime/train/divergence.h"
#include "runtime/train/reporting/reporter.h"
#include "runtime/train/reporting/tensorboard.h"
#include "runtime/train/run_ending.h"
#include "runtime/train/saver.h"
#include "runtime/train/setup/launched_rank.h"
#include "runtime/train/setup/resume.h"
#include "runtime/train/setup/run_facts.h"
#include "runtime/train/training_step.h"

namespace zrun {
namespace {

// Null on all ranks but the first.
std::unique_ptr<Publisher> start_publisher(const Config& config, Communicator& communicator) {
  std::unique_ptr<Publisher> publisher;
  on_first_rank(communicator, [&] {
    if (!config.publishing.hub_model_id.empty()) publisher = make_publisher(config);
  });
  return publisher;
}

class Trainer {
 public:
  Trainer(const Config& config, LaunchedRank& rank, StopRequest stop, FileSystem& files,
          HubCheckpoints on_hub)
      : communicator_(rank.job()),
        feedback_(rank.feedback()),
        stop_(std::move(stop)),
        files_(files),
        notify_(feedback_.notify),
        gpu_(choose_gpu(config.hardware.device, communicator_, notify_)),
        claim_(config, communicator_, files, notify_),
        publisher_(start_publisher(config, communicator_)),
        setup_(config, choose_checkpoint(config, on_hub, claim_, communicator_, feedback_), gpu_, rank),
        reporter_(feedback_, setup_),
        flops_(setup_.model.parameters),
        log_(setup_.plan, setup_.model.parameters.model_parameter_count(), communicator_.ranks()) {}

  int run() {
    start();
    const bool validates = setup_.order.validation_rows() > 0;
    if (validates && log_.progress().step() == 0) evaluate();
    stop_if_diverged();
    stop_.begin_listening();
    for (int64_t step = log_.progress().step() + 1; step <= setup_.plan.total_steps(); ++step) {
      const Stopwatch watch;
      take_step(step);
      count_timed_step();
      stop_if_diverged();
      if (validates && setup_.plan.evaluates_after(step)) evaluate();
      saver_->step_done();
      relay_news(publisher_.get(), feedback_);
      // The ranks' clocks differ, so they agree on this too. One exchange carries both, and a signal wins.
      const bool is_overdue = saver_->is_overdue(watch.seconds());
      const int64_t wanted = largest_of_all_ranks(communicator_, (2 * stop_.signal()) + (is_overdue ? 1 : 0));
      if (step == setup_.plan.total_steps()) break;
      if (const auto signal = static_cast<int>(wanted / 2); signal != 0) {
        ending().stop_early(signal, step);
        return signal;
      }
      if (wanted > 0) saver_->begin_rolling_checkpoint();
    }
    reporter_.run_done(log_.progress());
    ending().finish(stop_);
    return 0;
  }

  // After a failure of a job's only rank, the checkpoint that is under way may still be sound.
  void rescue_checkpoint() {
    if (saver_) saver_->finish();
  }

 private:
  Trace* trace() { return trace_ ? &*trace_ : nullptr; }

  void start() {
    const Config& config = setup_.config;
    require_ranks_to_agree(setup_, communicator_);
    fetch_awaited_checkpoint(setup_, claim_, communicator_, feedback_);
    if (config.logging.profile) trace_.emplace();  // The ranks have just met, so their clocks start together.
    const Hardware& hardware = setup_.hardware;
    const ReplicaOptions sizes = setup_.shape().replica_options();
    on_every_rank(communicator_, [&] {
      if (SavedState* const checkpoint = setup_.source.checkpoint.get()) {
        const bool has_other_settings = compare_with_checkpoint(setup_, *checkpoint, feedback_);
        log_.restore(*checkpoint, notify_);
        if (has_other_settings) log_.forget_bad_steps();
      }
      hardware.check_matmuls(setup_.model.spec, setup_.model.parameters, sizes.decoder);
      // Only rank 0's log is kept.
      const double matmul_flops =
          communicator_.rank() == 0 ? hardware.matmul_flops(config, setup_.model.spec) : 1;
      replica_ = std::make_unique<Replica>(setup_.model.spec, setup_.model.parameters, sizes,
                                           hardware.device(), hardware.communicator(), trace());
      reporter_.describe_run(hardware.device(), replica_->engine.sharding(), replica_->arena.taken());
      log_.describe_device({replica_->arena.taken().total_bytes(), matmul_flops,
                            [this] { return measured_peak_bytes(gpu_); }});
      fill_replica(*replica_, setup_);
    });
    if (!config.publishing.hub_model_id.empty()) on_first_rank(communicator_, [&] { begin_publishing(); });
    saver_ =
        std::make_unique<Saver>(Saver::Parts{setup_, log_, replica_->engine, hardware.device(), communicator_,
                                             files_, claim_, publisher_.get(), notify_, trace()});
    if (config.logging.use_tensorboard && communicator_.rank() == 0) {
      board_.emplace(files_, config.saving.output_dir, notify_);
    }
    claim_.make_way(log_.progress().step() < setup_.plan.total_steps());
    saver_->offer_to_hub();  // The run that wrote it may have ended before it could send it.
    replica_->engine.publish_weights();
    relay_news(publisher_.get(), feedback_);
  }

  void begin_publishing() {
    const ResultSizes sizes =
        result_sizes(setup_.model, replica_->engine.sharding(), setup_.config.saving.save_only_model);
    const std::optional<std::string> forecast = publisher_->begin(
        {.id = describe_run(setup_).run_id(),
         .first_step = log_.progress().step(),
         .resumed_log = setup_.source.checkpoint ? log_.trainer_state() : "",
         .resumed_folder = setup_.source.checkpoint ? setup_.source.checkpoint->folder() : "",
         .total_steps = setup_.plan.total_steps(),
         .save_interval = setup_.plan.save_interval(),
         .checkpoint_bytes = sizes.checkpoint_bytes,
         .model_bytes = sizes.model_bytes});
    if (forecast) feedback_.notify("hub      " + *forecast);
  }

  void take_step(int64_t step) {
    communicator_.begin_step(step);
    const TracedScope traced(trace(), {Lane::host, "step", step});
    const Stopwatch watch;
    const Batch batch = setup_.batches->for_step(step);
    const StepGradients gradients = compute_gradients(*replica_, batch, setup_.config.seed, step);
    const PassResult& result = gradients.result;

    // All ranks hold the same result, so they skip together.
    const double learning_rate = setup_.plan.learning_rate(step);
    if (result.finite()) {
      saver_->release_state();
      const AdamWSettings& adamw = setup_.config.optimizer.adamw;
      replica_->engine.apply(adamw.by_parameter(setup_.model.parameters.layout, learning_rate),
                             adamw.norm_limit());
    }
    const std::optional<double> threshold = setup_.config.optimizer.loss_watchdog_threshold;
    const StepRecord record{.step = step,
                            .loss = gradients.loss(),
                            .gradient_norm = result.gradient_norm,
                            .learning_rate = learning_rate,
                            .skipped = !result.finite(),
                            .has_high_loss = threshold && gradients.loss() > *threshold,
                            .tokens = gradients.tokens,
                            .seconds = watch.seconds(),
                            .flops = batch.flops(flops_, gradients.tokens)};
    const std::optional<double> logged_loss = log_.add_step(record);
    if (board_ && logged_loss) board_->add(log_.last_entry());
    reporter_.step_done(record, logged_loss);
  }

  // The first step also loads kernels and chooses algorithms, so the timing of operations begins after it.
  void count_timed_step() {
    OperationTimes* const times = setup_.hardware.operation_times();
    if (times == nullptr) return;
    if (times->is_started()) ++timed_steps_;
    times->start();
  }

  void evaluate() {
    const TracedScope traced(trace(), {Lane::host, "evaluation at step", log_.progress().step()});
    const Stopwatch watch;
    const int64_t rows = setup_.order.validation_rows();
    const int64_t micro_batch_size = setup_.config.batch.micro_batch_size;
    const Decoder& decoder = replica_->decoder;
    double loss_sum = 0;
    int64_t targets = 0;
    for_each_chunk({0, rows}, replica_->engine.pass_capacity() * micro_batch_size, [&](Range positions) {
      if (positions.begin > 0) {
        reporter_.evaluation_progress(static_cast<double>(positions.begin) / static_cast<double>(rows));
      }
      const Batch batch = setup_.batches->for_validation(positions);
      const PassResult result =
          replica_->engine.evaluate({batch.micro_batches(), decoder.evaluation_order(), [&](Round& round) {
                                       decoder.evaluate(round, batch.micro_batch(round.micro_batch()));
                                     }});
      // One running sum, because how the micro-batches fall into passes depends on the number of ranks.
      for (const float loss : result.loss_sums) loss_sum += loss;
      targets += batch.count_tokens().targets;
    });
    const double loss = loss_sum / static_cast<double>(targets);
    log_.add_evaluation(loss, watch.seconds());
    if (board_) board_->add(log_.last_entry());
    reporter_.evaluation_done(log_.progress().step(), loss);
  }

  // Also at the start, so that a run which has diverged does not succeed when it is started again.
  void stop_if_diverged() {
    std::string cause = divergence_in_steps(setup_, log_.progress());
    if (cause.empty() && log_.progress().step() == setup_.plan.total_steps()) {
      cause = divergence_in_weights(setup_, *replica_, communicator_);
    }
    if (!cause.empty()) ending().fail_as_diverged(cause);
  }

  RunEnding ending() {
    return RunEnding({setup_.config, communicator_, feedback_, files_, replica_->engine, claim_, *saver_,
                      publisher_.get(), trace(), setup_.hardware.operation_times(), timed_steps_});
  }

  Communicator& communicator_;
  Feedback& feedback_;
  StopRequest stop_;
  FileSystem& files_;
  Notify notify_;
  std::optional<int> gpu_;
  OutputClaim claim_;
  std::unique_ptr<Publisher> publisher_;
  RunSetup setup_;
  Reporter reporter_;
  FlopCounter flops_;
  TrainingLog log_;
  std::optional<TensorBoardLog> board_;
  std::optional<Trace> trace_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Saver> saver_;
  int64_t timed_steps_ = 0;
};

}  // namespace

int train(const Config& config, Communicator& communicator, const Console& console, const StopRequest& stop,
          FileSystem& files) {
  LaunchedRank rank(config, communicator, console);
  std::optional<Trainer> trainer;
  int signal = 0;
  const auto run = [&] {
    try {
      return trainer.emplace(config, rank, stop, files, HubCheckpoints::considered).run();
    } catch (const AnotherRunOnHub&) {
      if (!config.publishing.hub_overwrite) throw;
    }
    // The run was set up for that checkpoint's batch size and weights.
    return trainer.emplace(config, rank, stop, files, HubCheckpoints::of_another_run).run();
  };
  rank.run([&] {
    try {
      signal = run();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception&) {
      if (trainer && communicator.ranks() == 1) trainer->rescue_checkpoint();
      throw;
    }
  });
  return signal;
}

}  // namespace zrun
