#include "cli/probe/probe.h"

#include "cli/probe/probe_report.h"
#include "comm/every_rank.h"
#include "core/stopwatch.h"
#include "runtime/train/objectives/cross_entropy.h"
#include "runtime/train/setup/launched_rank.h"

namespace zrun {
namespace {

constexpr int64_t timed_updates = 2;
constexpr int64_t largest_default_size = 64;

// The run is set up for size 1, so that a size which does not fit is a result and no refusal.
Config smallest_run(Config config) {
  config.batch.micro_batch_size = 1;
  config.batch.chooses_micro_batch_size = false;
  return config;
}

class Prober {
 public:
  Prober(const Config& config, std::vector<int64_t> sizes, LaunchedRank& rank)
      : configured_(config),
        sizes_(std::move(sizes)),
        job_(rank.job()),
        feedback_(rank.feedback()),
        gpu_(choose_gpu(config.hardware.device, job_, feedback_.notify)),
        prepared_(prepare_run(smallest_run(config), {}, gpu_, rank)) {}

  void run(const PrintLine& print) {
    on_first_rank(job_, [&] { local_files().make_folders(configured_.saving.output_dir); });
    const Hardware& hardware = setup_.hardware;
    ProbeReport report(setup_, hardware.device().description(), print);
    for (const int64_t size : sizes_to_try()) {
      const ProbedSize result = try_size(size, hardware);
      on_first_rank(job_, [&] {
        feedback_.progress.clear();
        report.add(result);
      });
      if (!result.fits()) break;
    }
    on_first_rank(job_, [&] { report.conclude(largest_useful_size()); });
  }

 private:
  // Beyond it, a step has too few samples to fill a micro-batch on every rank.
  int64_t largest_useful_size() const {
    const int64_t samples = setup_.plan().samples_in_first_epoch();
    return ceil_div(std::min(configured_.batch.global_batch_size.value_or(samples), samples), job_.ranks());
  }

  std::vector<int64_t> sizes_to_try() const {
    const int64_t largest =
        std::min(largest_useful_size(), max_micro_batch_tokens / configured_.data.sequence_len);
    std::vector<int64_t> sizes = sizes_;
    if (std::erase_if(sizes, [&](int64_t size) { return size > largest; }) > 0) {
      feedback_.notify(
          note("a step fills a size of {} at most, so that stands for the larger ones", largest));
      if (sizes.empty() || sizes.back() < largest) sizes.push_back(largest);
    }
    if (!sizes.empty()) return sizes;
    const int64_t last =
        std::min(largest, std::max(largest_default_size, configured_.batch.micro_batch_size));
    for (int64_t size = 1; size < last; size *= 2) sizes.push_back(size);
    sizes.push_back(last);
    return sizes;
  }

  // Why there is no session, if there is none. A host kills a process that overdraws, so the plan goes first.
  std::string allocate(const RunShape& shape, const Hardware& hardware) {
    const Fit fit = setup_.capacity.fit(shape.footprint());
    if (fit == Fit::no || (fit == Fit::tight && shape.config.batch.micro_batch_size > 1)) {
      return (fit == Fit::no ? "out of memory: " : "too little margin: ") +
             setup_.capacity.compare(shape.footprint());
    }
    std::string shortage;
    on_every_rank(job_, [&] {
      try {
        session_ = std::make_unique<Session>(hardware, setup_.model, shape.replica_options());
      } catch (const std::bad_alloc&) {
        shortage = "out of memory";
      } catch (const OutOfMemory& error) {
        shortage = error.shortage();
      }
    });
    shortage = first_reported_problem(job_, shortage);
    if (!shortage.empty()) session_.reset();
    return shortage;
  }

  // Every update is on a full step, and at the peak rate, because a warm-up's first would change nothing.
  ProbedUpdate update(const Batches& batches, int64_t number) {
    const StepPlan& plan = batches.plan();
    const int64_t full_steps = std::max<int64_t>(plan.samples_in_first_epoch() / plan.global_batch_size(), 1);
    const Batch batch = batches.for_step(1 + ((number - 1) % full_steps));
    const Engine& engine = session_->engine();

    job_.begin_step(number);
    const Stopwatch watch;
    const CrossEntropy objective(batch);
    const PassResult result = session_->forward_backward(objective);
    if (result.finite()) {
      const OptimizerSection& optimizer = configured_.optimizer;
      session_->step(optimizer.adamw.by_parameter(session_->layout(), optimizer.learning_rate),
                     optimizer.adamw.norm_limit());
    } else {
      session_->skip_step();
    }
    engine.finish();
    const int64_t peak_bytes =
        largest_of_all_ranks(job_, measured_peak_bytes(gpu_, session_->arena().taken()));
    const double seconds = watch.seconds();
    return {.finite = result.finite(),
            .seconds = seconds,
            .samples = batch.sample_count(),
            .tokens = objective.tokens().total,
            .loss = objective.loss(result),
            .gradient_norm = result.gradient_norm,
            .evidence = examine_update(engine, job_),
            .allocated_bytes = session_->arena().taken().total_bytes(),
            .peak_bytes = peak_bytes};
  }

  ProbedSize try_size(int64_t size, const Hardware& hardware) {
    RunShape shape = setup_.shape();
    shape.config.batch.micro_batch_size = size;
    shape.config.batch.global_batch_size = configured_.batch.global_batch_size;
    ProbedSize result{.micro_batch_size = size,
                      .global_batch_size = shape.config.samples_in_step(shape.ranks),
                      .planned_bytes = shape.footprint().device_bytes(),
                      .shortage = allocate(shape, hardware)};
    if (!result.fits()) return result;
    session_->open(setup_.source);
    const Batches batches(shape.config, shape.ranks, setup_.corpus, setup_.order);
    result.steps = batches.plan().total_steps();
    for (int64_t number = 1; number <= 1 + timed_updates; ++number) {
      feedback_.progress.show({fmt::format("size {}, update {} of {}", size, number, 1 + timed_updates),
                               static_cast<double>(number - 1) / (1 + timed_updates)});
      result.updates.push_back(update(batches, number));
    }
    result.change = measure_weight_change(session_->engine(), setup_, hardware.device(), job_);
    session_.reset();
    if (!std::ranges::all_of(result.updates, &ProbedUpdate::finite)) {
      feedback_.notify(warning("at size {} a loss or gradient was not finite; see capacity.json", size));
    }
    return result;
  }

  const Config& configured_;
  std::vector<int64_t> sizes_;
  JobControl& job_;
  Feedback& feedback_;
  std::optional<int> gpu_;
  std::unique_ptr<RunSetup> prepared_;
  const RunSetup& setup_ = *prepared_;
  std::unique_ptr<Session> session_;
};

}  // namespace

void probe(const Config& config, std::vector<int64_t> sizes, JobControl& job, const Console& console,
           const PrintLine& print) {
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  LaunchedRank rank(config, job, console);
  std::optional<Prober> prober;
  rank.run([&] { prober.emplace(config, sizes, rank).run(print); });
}

}  // namespace zrun
