#include "runtime/train/trainer.h"

#include "comm/every_rank.h"
#include "comm/rendezvous.h"
#include "runtime/train/divergence.h"
#include "runtime/train/evaluation/best_model.h"
#include "runtime/train/evaluation/sample_generator.h"
#include "runtime/train/objectives/cross_entropy.h"
#include "runtime/train/reporting/reporter.h"
#include "runtime/train/reporting/tensorboard.h"
#include "runtime/train/reporting/trackers.h"
#include "runtime/train/run_ending.h"
#include "runtime/train/setup/resume.h"
#include "runtime/train/setup/run_facts.h"

namespace zrun {
namespace {

// The training loop, for a run whose inputs have been read and checked.
class Trainer {
 public:
  // `publisher` is null without hub_model_id, and on all ranks but the first.
  Trainer(const RunSetup& setup, LaunchedRank& rank, CheckpointStore& store, OutputClaim& claim,
          Publisher* publisher)
      : setup_(setup),
        plan_(setup.plan()),
        job_(rank.job()),
        feedback_(rank.feedback()),
        store_(store),
        claim_(claim),
        publisher_(publisher),
        reporter_(feedback_, setup),
        log_(plan_, setup.model.parameters.model_parameter_count(), job_.ranks()) {}

  // The store outlives the session, whose memory a save may still be reading.
  ~Trainer() { store_.abandon_save(); }

  int run(const StopRequest& stop, std::optional<int> gpu) {
    open_session(gpu);
    begin_saving();
    begin_tracking();
    const bool validates = setup_.config.evaluates();
    if (validates && session_->steps() == 0) evaluate();
    stop_if_diverged();
    stop.begin_listening();
    for (int64_t step = session_->steps() + 1; has_steps_left(); ++step) {
      const Stopwatch watch;
      take_step(step);
      count_timed_step();
      stop_if_diverged();
      if (validates && plan_.evaluates_after(step)) evaluate();
      saver_->step_done(!has_steps_left());
      if (trackers_) trackers_->send_new_entries();
      relay_messages(publisher_, feedback_);
      // The ranks' clocks differ, so they agree on this too. One exchange carries both, and a signal wins.
      const bool is_overdue = saver_->is_overdue(watch.seconds());
      const int64_t wanted = largest_of_all_ranks(job_, (2 * stop.signal()) + (is_overdue ? 1 : 0));
      if (!has_steps_left()) break;
      if (const auto signal = static_cast<int>(wanted / 2); signal != 0) {
        ending().stop_on_signal(signal);
        finish_tracking(TrackedEnding::stopped, stop);
        return signal;
      }
      if (wanted > 0) saver_->begin_rolling_checkpoint();
    }
    reporter_.run_done(log_);
    report_best();
    ending().finish(stop);
    fail_if_best_is_lost();
    finish_tracking(TrackedEnding::finished, stop);
    return 0;
  }

  // After a failure of a job's only rank, the checkpoint that is under way may still be sound.
  void rescue_checkpoint() {
    if (saver_) saver_->finish();
  }

 private:
  const proto::BestEvaluation& best() const { return log_.progress().best(); }

  bool has_steps_left() const {
    return session_->steps() < plan_.total_steps() && !is_out_of_patience(setup_.config.evaluation, best());
  }

  void open_session(std::optional<int> gpu) {
    // The ranks have just met, so their clocks start together.
    if (setup_.config.logging.profile) trace_ = std::make_unique<Trace>();
    const Hardware& hardware = setup_.hardware;
    const ReplicaOptions options = setup_.shape().replica_options();
    on_every_rank(job_, [&] {
      if (SavedState* const checkpoint = setup_.source.checkpoint.get()) {
        const bool has_other_settings = compare_with_checkpoint(setup_, *checkpoint, feedback_);
        log_.restore(*checkpoint, feedback_.notify);
        if (has_other_settings) log_.forget_bad_steps();
        if (setup_.stream) setup_.stream->resume(log_.progress(), setup_.source.resumes_automatically);
        if (!continues_comparison(setup_, checkpoint->manifest())) forget_best();
      }
      if (setup_.config.generation.enabled) generator_.emplace(setup_, job_.rank() == 0, feedback_.notify);
      // Only rank 0's log is kept.
      const double matmul_flops =
          job_.rank() == 0 ? hardware.matmul_flops(setup_.model.spec, options.decoder) : 1;
      session_ = std::make_unique<Session>(hardware, setup_.model, options, trace_.get());
      const MemoryPlan memory = session_->arena().taken();
      reporter_.describe_run(hardware.device(), session_->engine().sharding(), memory);
      log_.describe_device(
          {memory.total_bytes(), matmul_flops, [=] { return measured_peak_bytes(gpu, memory); }});
    });
    session_->open(setup_.source);
  }

  void forget_best() {
    const EvaluationSection& keys = setup_.config.evaluation;
    const int64_t step = log_.progress().step();
    if (keys.loads_best() && step == plan_.total_steps()) {
      throw InputError(
          "the checkpoint is at this run's last step, and its evaluations were not compared as this config "
          "asks, so none is the best; raise max_steps or num_epochs, or name an earlier checkpoint");
    }
    if (keys.tracks_best()) {
      feedback_.notify(note("the best model is chosen only among the evaluations after step {}", step));
    }
    log_.set_best({});
  }

  void begin_saving() {
    const Config& config = setup_.config;
    if (!config.publishing.hub_model_id.empty()) on_first_rank(job_, [&] { begin_publishing(); });
    saver_ = std::make_unique<Saver>(setup_, log_, *session_, store_, claim_, feedback_.notify);
    if (config.logging.use_tensorboard && job_.rank() == 0) {
      board_.emplace(store_.files(), config.saving.output_dir, feedback_.notify);
    }
    claim_.make_way(has_steps_left());
    if (config.evaluation.loads_best()) recover_best_checkpoint(config, best(), store_, job_, feedback_);
    // The run that wrote the resumed checkpoint may have ended before it could upload it.
    store_.offer(session_->steps(), false);
    relay_messages(publisher_, feedback_);
  }

  void begin_tracking() {
    const SavedState* const resumed = setup_.source.checkpoint.get();
    // With other data or another schedule, a checkpoint is the start of a new run for the trackers too.
    if (resumed != nullptr && !differences_from_run(setup_, resumed->manifest()).empty()) {
      log_.set_tracker_id("");
    }
    if (!setup_.config.tracking.has_tracker() || job_.rank() != 0) return;
    if (log_.tracker_id().empty()) log_.set_tracker_id(random_token().substr(0, 16));
    trackers_.emplace(setup_.config.tracking, log_.tracker_id(), log_.history(), feedback_.notify);
  }

  // A signal during the wait ends it. One that came earlier only asked for a save.
  void finish_tracking(TrackedEnding ending, const StopRequest& stop) {
    const int earlier_signal = stop.signal();
    on_first_rank(job_, [&] {
      if (trackers_) trackers_->finish(ending, [&] { return stop.signal() != earlier_signal; });
    });
  }

  void begin_publishing() {
    const SavedState* const resumed = setup_.source.checkpoint.get();
    const ResultSizes sizes = result_sizes(session_->engine().sharding(), setup_.model.companion_files,
                                           setup_.config.saving.save_only_model);
    const std::optional<std::string> forecast =
        publisher_->begin({.id = describe_run(setup_).run_id(),
                           .first_step = session_->steps(),
                           .resumed_log = resumed != nullptr ? log_.trainer_state() : "",
                           .resumed_folder = resumed != nullptr ? resumed->folder() : "",
                           .total_steps = plan_.total_steps(),
                           .save_interval = plan_.save_interval(),
                           .checkpoint_bytes = sizes.checkpoint_bytes,
                           .model_bytes = sizes.model_bytes});
    if (forecast) feedback_.notify("hub      " + *forecast);
    if (setup_.config.publishing.publishes_saves()) store_.add_target(*publisher_);
  }

  // The ranks meet without a timeout, because one host may take much longer over a shard than the others.
  Batch next_streamed_batch() {
    try {
      Batch batch = make_on_every_rank(job_, [&] { return setup_.stream->next(); });
      log_.set_stream_position(setup_.stream->position());
      return batch;
    } catch (const SharedError& error) {
      ending().fail_after_saving(error);
    }
  }

  void take_step(int64_t step) {
    job_.begin_step(step);
    const TracedScope traced(trace_.get(), {Lane::host, "step", step});
    const Stopwatch watch;
    const OptimizerSection& optimizer = setup_.config.optimizer;
    const Batch batch = setup_.stream ? next_streamed_batch() : setup_.batches->for_step(step);
    const CrossEntropy objective(batch);
    const PassResult result = session_->forward_backward(objective);

    // All ranks hold the same result, so they skip together.
    const double learning_rate = plan_.learning_rate(step);
    if (result.finite()) {
      saver_->release_state();
      session_->step(optimizer.adamw.by_parameter(session_->layout(), learning_rate),
                     optimizer.adamw.norm_limit());
    } else {
      session_->skip_step();
    }

    const double loss = objective.loss(result);
    const StepRecord record{
        .step = step,
        .loss = loss,
        .gradient_norm = result.gradient_norm,
        .learning_rate = learning_rate,
        .skipped = !result.finite(),
        .has_high_loss = optimizer.loss_watchdog_threshold && loss > *optimizer.loss_watchdog_threshold,
        .tokens = objective.tokens(),
        .seconds = watch.seconds(),
        .flops = batch.flops(setup_.model.parameters, objective.tokens())};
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
    const TracedScope traced(trace_.get(), {Lane::host, "evaluation at step", session_->steps()});
    const Stopwatch watch;
    const double loss = measure_loss(validation_set(setup_), *session_, feedback_).loss;
    log_.add_evaluation(loss, watch.seconds());
    if (board_) board_->add(log_.last_entry());
    const int64_t step = session_->steps();
    // As in transformers, the untrained model does not compete.
    const bool competes = setup_.config.evaluation.tracks_best() && step > 0;
    if (competes) log_.set_best(count_evaluation(setup_.config.evaluation, best(), step, loss));
    feedback_.notify(fmt::format("evaluation at step {}: loss {:.4f}{}", step, loss,
                                 competes && best().step() == step ? ", the best so far" : ""));
    if (generator_) generator_->generate(*session_);
  }

  void report_best() {
    const EvaluationSection& keys = setup_.config.evaluation;
    if (session_->steps() < plan_.total_steps()) {
      feedback_.notify(fmt::format("stopped early at step {} of {}, after {} without a new best",
                                   session_->steps(), plan_.total_steps(),
                                   format_count(best().later_evaluations(), "evaluation")));
    }
    if (best().step() == 0) return;
    feedback_.notify(fmt::format("best {}: {:.4f} at step {}{}", keys.metric_for_best_model, best().metric(),
                                 best().step(), keys.loads_best() ? ", whose weights are the result" : ""));
  }

  // The model has been saved by now, because the best that is left is still worth having.
  void fail_if_best_is_lost() const {
    if (!setup_.config.evaluation.loads_best() || best().unsaved_step() == 0) return;
    throw SharedError(
        ExitStatus::failed,
        "the saved model has the weights of step {}, because the checkpoint of the best step, {}, "
        "could not be saved; for those weights, fix the cause and train again",
        best().step(), best().unsaved_step());
  }

  // This runs at the start too, so that a run which has diverged does not succeed when it is started again.
  void stop_if_diverged() {
    std::string cause = divergence_in_steps(setup_, log_.progress());
    if (cause.empty() && session_->steps() == plan_.total_steps()) {
      cause = divergence_in_weights(*setup_.batches, *session_);
    }
    if (!cause.empty()) ending().fail_as_diverged(cause);
  }

  RunEnding ending() {
    return {setup_.config, feedback_, store_.files(), *session_, claim_, *saver_, publisher_, timed_steps_};
  }

  const RunSetup& setup_;
  const StepPlan& plan_;
  JobControl& job_;
  Feedback& feedback_;
  CheckpointStore& store_;
  OutputClaim& claim_;
  Publisher* publisher_;
  Reporter reporter_;
  TrainingLog log_;
  std::optional<TensorBoardLog> board_;
  std::optional<Trackers> trackers_;
  std::optional<SampleGenerator> generator_;
  std::unique_ptr<Trace> trace_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<Saver> saver_;
  int64_t timed_steps_ = 0;
};

// Everything that one attempt at a run owns, in the order in which it is made.
struct Run {
  int start(const Config& config, HubCheckpoints on_hub, LaunchedRank& rank, const StopRequest& stop,
            FileSystem& files) {
    JobControl& job = rank.job();
    Feedback& feedback = rank.feedback();
    const std::optional<int> gpu = choose_gpu(config.hardware.device, job, feedback.notify);
    store = std::make_unique<CheckpointStore>(config.saving.output_dir, job, files, feedback.notify);
    claim = std::make_unique<OutputClaim>(config, *store, job, feedback.notify);
    on_first_rank(job, [&] {
      if (!config.publishing.hub_model_id.empty()) publisher = make_publisher(config);
    });
    setup = prepare_run(config, choose_checkpoint(config, on_hub, *store, *claim, job, feedback), gpu, rank);
    fetch_awaited_checkpoint(*setup, *claim, job, feedback);
    trainer = std::make_unique<Trainer>(*setup, rank, *store, *claim, publisher.get());
    return trainer->run(stop, gpu);
  }

  std::unique_ptr<CheckpointStore> store;
  std::unique_ptr<OutputClaim> claim;
  std::unique_ptr<Publisher> publisher;
  std::unique_ptr<RunSetup> setup;
  std::unique_ptr<Trainer> trainer;
};

}  // namespace

int train(const Config& config, JobControl& job, const Console& console, const StopRequest& stop,
          FileSystem& files) {
  LaunchedRank rank(config, job, console);
  std::optional<Run> run;
  const auto start = [&] {
    try {
      return run.emplace().start(config, HubCheckpoints::considered, rank, stop, files);
    } catch (const AnotherRunOnHub&) {
      if (!config.publishing.hub_overwrite) throw;
    }
    // The first attempt was set up for that checkpoint's batch size and weights.
    return run.emplace().start(config, HubCheckpoints::of_another_run, rank, stop, files);
  };
  int signal = 0;
  rank.run([&] {
    try {
      signal = start();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception&) {
      if (run && run->trainer && job.ranks() == 1) run->trainer->rescue_checkpoint();
      throw;
    }
  });
  return signal;
}

}  // namespace zrun
