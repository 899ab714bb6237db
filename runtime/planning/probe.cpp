#include "runtime/planning/probe.h"

#include "core/host_name.h"
#include "core/json.h"
#include "core/stopwatch.h"
#include "runtime/hardware/hardware.h"
#include "runtime/inputs/run_facts.h"
#include "runtime/job.h"
#include "runtime/largest.h"
#include "runtime/lone_failure.h"
#include "runtime/planning/evidence.h"
#include "runtime/training_step.h"

namespace zrun {
namespace {

constexpr int64_t timed_updates = 2;
constexpr int64_t largest_default_size = 64;

// The run is set up for size 1, so that a size which does not fit is a result and no refusal.
Config smallest_run(Config config) {
  config.micro_batch_size = 1;
  config.chooses_micro_batch_size = false;
  return config;
}

class Prober {
 public:
  Prober(const Config& config, std::vector<int64_t> sizes, Communicator& communicator,
         ProgressDisplay& display, Notify print)
      : configured_(config),
        sizes_(std::move(sizes)),
        communicator_(communicator),
        display_(display),
        print_(std::move(print)),
        notify_([&display](const std::string& text) { display.say(text); }),
        gpu_(choose_gpu(config.device, communicator, notify_)),
        setup_(smallest_run(config), nullptr, gpu_, communicator, display) {}

  void run() {
    require_ranks_to_agree(setup_, communicator_);
    on_first_rank(communicator_, [&] { local_files().make_folders(configured_.output_dir); });
    hardware_ = std::make_unique<Hardware>(HardwareOptions::of(setup_.config, setup_.model.spec), gpu_,
                                           communicator_, notify_);
    for (const int64_t size : sizes_to_try()) {
      const bool fits = try_size(size);
      on_first_rank(communicator_, [&] {
        display_.clear();
        print_row(results_.back());
        write_reports();
      });
      if (!fits) break;
    }
    on_first_rank(communicator_, [&] { conclude(); });
  }

  void abort(int exit_status) const {
    (hardware_ ? hardware_->communicator() : communicator_).abort(exit_status);
  }

 private:
  // Beyond it, a step has too few rows to fill a micro-batch on every rank.
  int64_t largest_useful_size() const {
    const int64_t rows = setup_.plan.rows_in_first_epoch();
    return ceil_div(std::min(configured_.global_batch_size.value_or(rows), rows), communicator_.ranks());
  }

  std::vector<int64_t> sizes_to_try() const {
    const int64_t largest =
        std::min(largest_useful_size(), max_micro_batch_tokens / configured_.sequence_len);
    std::vector<int64_t> sizes = sizes_;
    if (std::erase_if(sizes, [&](int64_t size) { return size > largest; }) > 0) {
      notify_(fmt::format("note: a step fills a size of {} at most, so that stands for the larger ones",
                          largest));
      if (sizes.empty() || sizes.back() < largest) sizes.push_back(largest);
    }
    if (!sizes.empty()) return sizes;
    const int64_t last = std::min(largest, std::max(largest_default_size, configured_.micro_batch_size));
    for (int64_t size = 1; size < last; size *= 2) sizes.push_back(size);
    sizes.push_back(last);
    return sizes;
  }

  // Why there is no replica, if there is none. A host kills a process that overdraws, so the plan goes first.
  std::string allocate(const RunShape& shape) {
    const Fit fit = setup_.capacity.fit(shape.footprint());
    if (fit == Fit::no || (fit == Fit::tight && shape.config.micro_batch_size > 1)) {
      return (fit == Fit::no ? "out of memory: " : "too little margin: ") +
             setup_.capacity.compare(shape.footprint());
    }
    try {
      on_every_rank(communicator_, [&] {
        replica_ =
            std::make_unique<Replica>(setup_.model.spec, setup_.model.parameters, shape.replica_options(),
                                      hardware_->device(), hardware_->communicator());
        fill_replica(*replica_, setup_);
      });
    } catch (const SharedError& error) {
      const std::string_view cause = error.what();
      if (cause.find("out of memory") == std::string_view::npos) throw;
      replica_.reset();
      return std::string(cause.substr(0, cause.find(';')));
    }
    return "";
  }

  // Every update is on a full step, and at the peak rate, because a warm-up's first would change nothing.
  OrderedJson update(const Batches& batches, int64_t number) {
    const StepPlan& plan = batches.plan();
    const int64_t full_steps = std::max<int64_t>(plan.rows_in_first_epoch() / plan.global_batch_size(), 1);
    const Batch batch = batches.for_step(1 + ((number - 1) % full_steps));
    Engine& engine = replica_->engine;
    communicator_.begin_step(number);
    const Stopwatch watch;
    const StepGradients step = compute_gradients(*replica_, batch, setup_.config.seed, number);
    if (step.result.finite()) {
      const AdamWSettings& adamw = setup_.config.adamw;
      engine.apply(adamw.by_parameter(setup_.model.parameters.layout, configured_.learning_rate),
                   adamw.norm_limit());
    }
    engine.finish();
    const int64_t peak_bytes = largest_of_all_ranks(communicator_, measured_peak_bytes(gpu_));
    const double seconds = watch.seconds();
    const UpdateEvidence evidence = examine_update(engine, communicator_);
    return {{"update", number},
            {"warm_up", number == 1},
            {"status", step.result.finite() ? "ok" : "skipped"},
            {"seconds", seconds},
            {"samples", batch.samples()},
            {"tokens", step.tokens.total},
            {"loss", step.loss()},
            {"gradient_norm", step.result.gradient_norm},
            {"gradients_finite", evidence.gradients_finite},
            {"moments_finite", evidence.moments_finite},
            {"tensors_with_nonzero_gradient", evidence.tensors_with_gradient},
            {"allocated_bytes", replica_->arena.taken().total_bytes()},
            {"peak_bytes", peak_bytes}};
  }

  bool try_size(int64_t size) {
    RunShape shape = setup_.shape();
    shape.config.micro_batch_size = size;
    shape.config.global_batch_size = configured_.global_batch_size;
    OrderedJson& result =
        results_.emplace_back(OrderedJson{{"micro_batch_size", size},
                                          {"global_batch_size", shape.config.rows_in_step(shape.ranks)},
                                          {"fits", false},
                                          {"planned_bytes", shape.footprint().device_bytes()}});
    if (const std::string lack = allocate(shape); !lack.empty()) {
      result["reason"] = lack;
      return false;
    }
    replica_->engine.publish_weights();
    const Batches batches(shape.config, shape.ranks, setup_.corpus, setup_.order);
    const StepPlan& plan = batches.plan();
    OrderedJson updates;
    for (int64_t number = 1; number <= 1 + timed_updates; ++number) {
      display_.show({fmt::format("size {}, update {} of {}", size, number, 1 + timed_updates),
                     static_cast<double>(number - 1) / (1 + timed_updates)});
      updates.push_back(update(batches, number));
    }
    const WeightChange change =
        measure_weight_change(replica_->engine, setup_, hardware_->device(), communicator_);
    replica_.reset();

    const auto timed_sum = [&](const char* key) {
      return std::transform_reduce(updates.begin() + 1, updates.end(), 0.0, std::plus{},
                                   [&](const OrderedJson& entry) { return entry[key].get<double>(); });
    };
    const double step_s = timed_sum("seconds") / timed_updates;
    result.update({{"fits", true},
                   {"peak_bytes", updates.back()["peak_bytes"]},
                   {"first_step_seconds", updates.front()["seconds"]},
                   {"seconds_per_step", step_s},
                   {"samples_per_second", timed_sum("samples") / timed_sum("seconds")},
                   {"tokens_per_second", timed_sum("tokens") / timed_sum("seconds")},
                   {"steps", plan.total_steps()},
                   {"hours", step_s * static_cast<double>(plan.total_steps()) / 3600}});
    evidence_.push_back({{"micro_batch_size", size},
                         {"weights_finite", change.finite},
                         {"largest_weight_change", change.largest},
                         {"mean_weight_change", change.mean},
                         {"updates", updates}});
    if (std::ranges::any_of(updates, [](const OrderedJson& entry) { return entry["status"] != "ok"; })) {
      notify_(fmt::format("warning: at size {} a loss or gradient was not finite; see capacity.json", size));
    }
    return true;
  }

  void print_row(const OrderedJson& result) const {
    if (results_.size() == 1) {
      print_(fmt::format("{:>11}{:>13}{:>10}{:>11}{:>10}{:>10}", "micro-batch", "peak memory", "s/step",
                         "samples/s", "steps", "hours"));
    }
    const auto size = result["micro_batch_size"].get<int64_t>();
    if (result["fits"] == false) {
      return print_(fmt::format("{:>11}  {}", size, result["reason"].get<std::string>()));
    }
    print_(fmt::format("{:>11}{:>13}{:>10.3f}{:>11.2f}{:>10}{:>10.2f}", size,
                       format_bytes(result["peak_bytes"]), result["seconds_per_step"].get<double>(),
                       result["samples_per_second"].get<double>(), format_count(result["steps"]),
                       result["hours"].get<double>()));
  }

  // Null if no size fits.
  OrderedJson size_with_most(const char* key) const {
    const OrderedJson* best = nullptr;
    for (const OrderedJson& result : results_) {
      if (result["fits"] == true && (best == nullptr || result[key] > (*best)[key])) best = &result;
    }
    return best == nullptr ? OrderedJson() : (*best)["micro_batch_size"];
  }

  bool all_fit() const { return results_.back()["fits"] == true; }

  OrderedJson describe_capacity() const {
    const Config& config = setup_.config;
    const ModelLayout& layout = setup_.model.parameters.layout;
    int64_t moment_bytes = 0;
    for (const Parameter& parameter : layout.parameters()) {
      moment_bytes += 2 * stored_bytes(config.state_type(), parameter.elements.size());
    }
    const std::optional<Room>& room = setup_.capacity.device;
    return {{"format_version", 1},
            {"environment",
             {{"zrun", ZRUN_VERSION},
              {"host", host_name()},
              {"device", hardware_->device().description()},
              {"ranks", communicator_.ranks()},
              {"available_bytes", room ? OrderedJson(room->bytes) : OrderedJson()}}},
            {"base_model", config.base_model.string()},
            {"zero_stage", config.zero_stage},
            {"sequence_len", config.sequence_len},
            {"learning_rate", config.learning_rate},
            {"gradient_checkpointing", config.gradient_checkpointing},
            {"activation_offloading", config.activation_offloading},
            {"offload_optimizer", config.offload_optimizer},
            {"parameters", layout.parameter_count()},
            {"tensors", layout.parameters().size()},
            {"parameter_type", type_name(config.trained_type())},
            {"parameter_bytes", stored_bytes(config.trained_type(), layout.parameter_count())},
            {"master_weights", setup_.shape().sharding().has_master()},
            {"gradient_type", type_name(config.gradient_dtype)},
            {"moment_type", type_name(config.state_type())},
            {"moment_bytes", moment_bytes},
            {"sizes", evidence_}};
  }

  // After each size, so that an interrupted probe leaves what it has found.
  void write_reports() const {
    const auto write = [&](const std::string& name, const OrderedJson& report) {
      const Path draft = configured_.output_dir / ("." + name);
      write_file(local_files(), draft,
                 report.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n");
      local_files().rename(draft, configured_.output_dir / name);
    };
    write("batch_probe.json", {{"format_version", 1},
                               {"largest_that_fits", size_with_most("micro_batch_size")},
                               {"largest_is_only_the_largest_tried", all_fit()},
                               {"fastest", size_with_most("samples_per_second")},
                               {"sizes", results_}});
    write("capacity.json", describe_capacity());
  }

  void conclude() const {
    const OrderedJson largest = size_with_most("micro_batch_size");
    if (largest.is_null()) throw SystemError("no size fits; 'zrun plan' lists ways to need less memory");
    std::string caveat;
    if (all_fit()) {
      caveat = fmt::format(", which is only the largest tried; {}", largest >= largest_useful_size()
                                                                        ? "a step has no rows for more"
                                                                        : "--sizes tries others");
    }
    print_(fmt::format("largest that fits: {}{}", largest.dump(), caveat));
    print_(fmt::format("fastest, by samples/s: {}", size_with_most("samples_per_second").dump()));
    print_(fmt::format("wrote batch_probe.json and capacity.json in {}", configured_.output_dir.string()));
  }

  const Config& configured_;
  std::vector<int64_t> sizes_;
  Communicator& communicator_;
  ProgressDisplay& display_;
  Notify print_;
  Notify notify_;
  std::optional<int> gpu_;
  RunSetup setup_;
  std::unique_ptr<Hardware> hardware_;
  std::unique_ptr<Replica> replica_;
  std::vector<OrderedJson> results_;
  OrderedJson evidence_ = OrderedJson::array();
};

}  // namespace

void probe(const Config& config, std::vector<int64_t> sizes, Communicator& communicator,
           const Console& console, const Notify& print) {
  ProgressDisplay display(communicator.rank() == 0 ? console : Console{});
  communicator.set_patience({config.peer_timeout, config.ddp_timeout});
  for (const std::string& notice : config.notices) display.say("note: " + notice);
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  std::optional<Prober> prober;
  ending_job_on_lone_failure(
      communicator, console, display,
      [&] { prober.emplace(config, sizes, communicator, display, print).run(); },
      [&](int status) { prober ? prober->abort(status) : communicator.abort(status); });
}

}  // namespace zrun
