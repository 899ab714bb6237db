#include "runtime/trainer.h"

#include "runtime/hardware/hardware.h"
#include "runtime/inputs/run_facts.h"
#include "runtime/job.h"
#include "runtime/largest.h"
#include "runtime/library/state.h"
#include "runtime/lone_failure.h"
#include "runtime/merging/merge.h"
#include "runtime/publishing/model_card.h"
#include "runtime/reporting/profile.h"
#include "runtime/reporting/reporter.h"
#include "runtime/reporting/tensorboard.h"
#include "runtime/saving/resume.h"
#include "runtime/saving/saver.h"
#include "runtime/training_step.h"

namespace zrun {
namespace {

// Null on all ranks but the first.
std::unique_ptr<Publisher> start_publisher(const Config& config, Communicator& communicator) {
  std::unique_ptr<Publisher> publisher;
  on_first_rank(communicator, [&] {
    if (!config.hub_model_id.empty()) publisher = make_publisher(config);
  });
  return publisher;
}

class Trainer {
 public:
  Trainer(const Config& config, Communicator& communicator, ProgressDisplay& display, StopRequest stop,
          FileSystem& files)
      : communicator_(communicator),
        display_(display),
        stop_(std::move(stop)),
        files_(files),
        notify_([&display](const std::string& text) { display.say(text); }),
        gpu_(choose_gpu(config.device, communicator, notify_)),
        claim_(config, communicator, files),
        publisher_(start_publisher(config, communicator)),
        setup_(config, choose_checkpoint(config, claim_, communicator, display), gpu_, communicator, display),
        reporter_(display, setup_),
        flops_(setup_.model.spec, setup_.model.parameters),
        log_(setup_.plan, setup_.model.parameters.model_layout().parameter_count(), communicator.ranks()) {}

  int run() {
    start();
    const bool validates = setup_.order.validation_rows() > 0;
    if (validates && log_.progress().step() == 0) evaluate();
    stop_.begin_listening();
    for (int64_t step = log_.progress().step() + 1; step <= setup_.plan.total_steps(); ++step) {
      take_step(step);
      if (has_diverged(step)) stop_diverged(step);
      if (validates && setup_.plan.evaluates_after(step)) evaluate();
      saver_->step_done(skips_in_a_row_ == 0);
      relay_news();
      const auto signal = static_cast<int>(largest_of_all_ranks(communicator_, stop_.signal()));
      if (signal != 0 && step < setup_.plan.total_steps()) {
        stop_early(signal);
        return signal;
      }
    }
    finish();
    return 0;
  }

  // After a failure of a job's only rank, the checkpoint that is under way may still be sound.
  void rescue_checkpoint() {
    if (saver_) saver_->finish();
  }

  void abort(int exit_status) const {
    (hardware_ ? hardware_->communicator() : communicator_).abort(exit_status);
  }

 private:
  Trace* trace() { return trace_ ? &*trace_ : nullptr; }

  void start() {
    const Config& config = setup_.config;
    require_ranks_to_agree(setup_, communicator_);
    if (config.profile) trace_.emplace();  // The ranks have just met, so their clocks start together.
    hardware_ = std::make_unique<Hardware>(HardwareOptions::of(config, setup_.model.spec), gpu_,
                                           communicator_, notify_);
    on_every_rank(communicator_, [&] {
      if (setup_.source.checkpoint) {
        compare_with_checkpoint(setup_, setup_.source.checkpoint->manifest(), display_);
      }
      const double matmul_flops = hardware_->matmul_flops(config, setup_.model.spec);
      replica_ = std::make_unique<Replica>(setup_.model.spec, setup_.model.parameters,
                                           setup_.shape().replica_options(), hardware_->device(),
                                           hardware_->communicator(), trace());
      reporter_.describe_run(hardware_->device(), replica_->engine.sharding(), replica_->arena.taken());
      log_.describe_device({replica_->arena.taken().total_bytes(), matmul_flops,
                            [this] { return measured_peak_bytes(gpu_); }});
      if (setup_.source.checkpoint) log_.restore(*setup_.source.checkpoint, notify_);
      fill_replica(*replica_, setup_);
    });
    saver_ = std::make_unique<Saver>(Saver::Parts{setup_, log_, replica_->engine, hardware_->device(),
                                                  communicator_, files_, publisher_.get(), notify_, trace()});
    if (config.use_tensorboard && communicator_.rank() == 0) {
      board_.emplace(files_, config.output_dir, notify_);
    }
    claim_.make_way(notify_);
    saver_->offer_to_hub();  // The run that wrote it may have ended before it could send it.
    replica_->engine.publish_weights();
    optimizer_ = std::make_unique<Optimizer>(std::make_unique<detail::OptimizerState>(replica_->engine));
    relay_news();
  }

  void relay_news() const {
    if (!publisher_) return;
    for (const std::string& news : publisher_->take_news()) display_.say(news);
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
      const AdamWSettings& adamw = setup_.config.adamw;
      optimizer_->step(adamw.by_parameter(setup_.model.parameters.layout, learning_rate), adamw.norm_limit());
    }
    skips_in_a_row_ = result.finite() ? 0 : skips_in_a_row_ + 1;
    const StepRecord record{.step = step,
                            .loss = gradients.loss(),
                            .gradient_norm = result.gradient_norm,
                            .learning_rate = learning_rate,
                            .skipped = !result.finite(),
                            .tokens = gradients.tokens,
                            .seconds = watch.seconds(),
                            .flops = batch.flops(flops_, gradients.tokens)};
    const std::optional<double> logged_loss = log_.add_step(record);
    if (board_ && logged_loss) board_->add(log_.last_entry());
    reporter_.step_done(record, logged_loss);
  }

  void evaluate() {
    const TracedScope traced(trace(), {Lane::host, "evaluation at step", log_.progress().step()});
    const Stopwatch watch;
    const int64_t rows = setup_.order.validation_rows();
    const int64_t micro_batch_size = setup_.config.micro_batch_size;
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

  void finish() {
    reporter_.run_done(log_.progress());
    replica_->engine.finish();
    // A signal that has only asked for the save is no reason to give it up.
    const bool was_asked = stop_.signal() != 0;
    const auto cancelled = [&] { return !was_asked && stop_.signal() != 0; };
    try {
      saver_->save_model(cancelled);
    } catch (const SharedError&) {
      publish_before_failing();
      throw;
    }
    claim_.finish(notify_);
    if (communicator_.rank() == 0) update_what_describes_the_result();
    save_profile();
    publish(true, cancelled);
  }

  void update_what_describes_the_result() {
    const Config& config = setup_.config;
    // zrun's picture of the loss shows that an earlier run has left a card.
    if (!publisher_ && (config.trains_lora || files_.exists(config.output_dir / loss_curve_name))) {
      write_model_card(config, display_);
    }
    if (const Path merged = config.output_dir / merged_folder_name; files_.exists(merged / config_name)) {
      notify_(fmt::format(
          "note: {} is from an earlier run; 'zrun merge' with --overwrite_output_dir=true replaces it",
          merged.string()));
    }
  }

  void save_profile() {
    if (trace_) write_profile(*trace_, setup_.config.output_dir, files_, communicator_, notify_);
  }

  void stop_early(int signal) {
    const int64_t step = log_.progress().step();
    display_.clear();
    display_.say(fmt::format("signal {} asks the run to stop, so it saves step {}", signal, step));
    replica_->engine.finish();
    if (!saver_->save_now()) {
      publish_before_failing();
      throw SharedError(ExitStatus::failed,
                        fmt::format("stopped by signal {}, but step {} could not be saved; a resume "
                                    "goes on from the checkpoint before it",
                                    signal, step));
    }
    save_profile();
    display_.say(setup_.config.save_only_model
                     ? "stopped; with save_only_model, the checkpoint has the weights alone"
                     : "stopped; go on with --auto_resume_from_checkpoints=true");
    publish(false, [] { return false; });
  }

  void publish(bool with_model, const std::function<bool()>& cancelled) {
    on_first_rank(communicator_, [&] {
      std::exception_ptr failure;
      try {
        relay_news();
        if (publisher_) publisher_->finish_checkpoints(display_, cancelled);
        if (publisher_ && with_model) publisher_->send_model(display_, cancelled);
      } catch (const Error&) {
        failure = std::current_exception();
      }
      relay_news();
      saver_->tidy_up();
      if (failure) std::rethrow_exception(failure);
    });
  }

  // The run has a worse failure to report.
  void publish_before_failing() {
    try {
      publish(false, [] { return false; });
    } catch (const SharedError& error) {
      display_.say(fmt::format("warning: {}", error.what()));
    }
  }

  // One bad batch passes. Weights that have gone bad never recover, and must not end as "the model".
  bool has_diverged(int64_t step) const {
    constexpr int64_t most_skips = 20;
    return skips_in_a_row_ >= (step < setup_.plan.total_steps() ? most_skips : std::min<int64_t>(step, 2));
  }

  [[noreturn]] void stop_diverged(int64_t step) {
    replica_->engine.finish();
    saver_->save_now();  // In case the data is at fault, and the weights are sound.
    publish_before_failing();
    throw SharedError(
        ExitStatus::failed,
        fmt::format("every step from {} on had a loss or gradient that is not finite; check the weights and "
                    "the data, or resume from an earlier checkpoint with a lower learning_rate",
                    step - skips_in_a_row_ + 1));
  }

  Communicator& communicator_;
  ProgressDisplay& display_;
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
  std::unique_ptr<Hardware> hardware_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Optimizer> optimizer_;
  std::unique_ptr<Saver> saver_;
  int64_t skips_in_a_row_ = 0;
};

}  // namespace

int train(const Config& config, Communicator& communicator, const Console& console, const StopRequest& stop,
          FileSystem& files) {
  ProgressDisplay display(communicator.rank() == 0 ? console : Console{});
  communicator.set_patience({config.peer_timeout, config.ddp_timeout});
  for (const std::string& notice : config.notices) display.say("note: " + notice);
  std::optional<Trainer> trainer;
  int signal = 0;
  const auto run = [&] {
    try {
      signal = trainer.emplace(config, communicator, display, stop, files).run();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception&) {
      if (trainer && communicator.ranks() == 1) trainer->rescue_checkpoint();
      throw;
    }
  };
  ending_job_on_lone_failure(communicator, console, display, run, [&](int status) {
    trainer ? trainer->abort(status) : communicator.abort(status);
  });
  return signal;
}

}  // namespace zrun
