#include "cli/doctor/doctor.h"

#include <mutex>
#include <thread>

#include "cli/doctor/collective_check.h"
#include "comm/communicator.h"
#include "comm/every_rank.h"
#include "comm/launcher.h"
#include "comm/nccl_communicator.h"
#include "compute/check/plain_device.h"
#include "compute/check/rates.h"
#include "compute/cpu/cpu_device.h"
#include "compute/cuda/gpu.h"
#include "core/host_name.h"
#include "runtime/session/hardware/hardware.h"
#include "runtime/session/hardware/host_cores.h"
#include "runtime/session/hardware/kernel_check.h"
#include "runtime/session/hardware/warm_up.h"

namespace zrun {
namespace {

using Cases = std::vector<check::Case>;

std::string version_or_problem(std::string (*version)()) {
  try {
    return version();
  } catch (const Error& error) {
    return error.what();
  }
}

bool has_nccl() {
  try {
    return !nccl_version().empty();
  } catch (const Error&) {
    return false;
  }
}

std::vector<Cases> cases_by_operation(bool few) {
  std::vector<Cases> groups;
  for (check::Case& next : check::conformance_cases()) {
    if (few && next.large) continue;
    if (groups.empty() || groups.back().front().operation != next.operation) groups.emplace_back();
    groups.back().push_back(std::move(next));
  }
  for (Cases& group : groups) {
    if (few && group.size() > 3) group = {group.front(), group[group.size() / 2], group.back()};
  }
  return groups;
}

// The shapes of Qwen2.5-1.5B at 16 x 1,024 tokens with its head, and of Llama-3-8B at 4,096 tokens with LoRA.
std::vector<check::LinearShape> real_linear_shapes(bool quick) {
  if (quick) return {{130, 24, 40}};
  return {{16'384, 1536, 17'920},
          {16'384, 8960, 1536},
          {.tokens = 16'384, .in_features = 1536, .out_features = 2048, .has_bias = true},
          {1664, 1536, 151'936},
          {4096, 4096, 28'672},
          {4096, 14'336, 4096},
          {4096, 16, 4096},
          {4096, 4096, 48},
          {2048, 896, 4864, DType::f32, DType::f32}};
}

// The shapes of Qwen2.5-1.5B, Llama-3-8B and Qwen2.5-0.5B.
std::vector<check::AttentionShape> real_attention_shapes(bool quick) {
  if (quick) return {{2, 9, 2, 1, 64}};
  return {{16, 1024, 12, 2, 128}, {1, 4096, 32, 8, 128}, {2, 2047, 14, 2, 64}};
}

// The first mismatch that `mismatch_of` finds.
template <class Shapes, class Check>
std::string first_of(const Shapes& shapes, const Check& mismatch_of) {
  for (const auto& shape : shapes) {
    if (std::string mismatch = mismatch_of(shape); !mismatch.empty()) return mismatch;
  }
  return {};
}

// It never returns early, because all ranks must make the same calls.
std::string first_wrong_collective(Communicator& communicator, check::Bench& bench, int64_t whole_bytes) {
  using enum CollectiveCall::Kind;
  const int64_t share_bytes = round_up(whole_bytes / communicator.ranks(), kibi);
  std::string first;
  for (const CollectiveCall call : {CollectiveCall{all_reduce, whole_bytes},
                                    {reduce_scatter, share_bytes},
                                    {all_gather, share_bytes},
                                    {all_to_all, share_bytes}}) {
    const std::string wrong = warm_up(communicator, bench, call);
    if (first.empty()) first = wrong;
  }
  return first;
}

void print_rates(const std::vector<check::Rate>& rates, const PrintLine& print) {
  for (const check::Rate& rate : rates) {
    print(fmt::format("  {:<40}{:>12.1f} {}", rate.name, rate.per_second / 1e9,
                      rate.unit == check::RateUnit::flops ? "GFLOP/s" : "GB/s"));
  }
}

void describe_gpus(const GpuSurvey& survey, const PrintLine& print) {
  const auto line = [&](const std::string& label, const std::string& text) {
    print(fmt::format("{:<10}{}", label, text));
  };
  if (survey.runtime_version > 0) line("toolkit", "CUDA " + format_cuda_version(survey.runtime_version));
  if (survey.driver_version > 0) line("driver", "CUDA " + format_cuda_version(survey.driver_version));
  for (size_t index = 0; index < survey.gpus.size(); ++index) {
    const GpuInfo& gpu = survey.gpus[index];
    line(fmt::format("GPU {}", index),
         fmt::format("{}, sm_{}, {}, {}", gpu.name, gpu.capability,
                     format_count(gpu.multiprocessors, "multiprocessor"), format_bytes(gpu.memory_bytes)));
  }
  if (!survey.usable()) return line("no GPU", survey.problem);
  line("cuBLASLt", version_or_problem(cublaslt_version));
  line("NCCL", version_or_problem(nccl_version));
}

struct SelfTest {
  std::string reference_name;
  std::function<std::unique_ptr<Device>()> make_reference;
  check::Scale scale = check::Scale::gpu;  // Scale::tiny also checks only a few cases of each kernel.
  PrintLine print;                         // Only rank 0 calls it.

  // All ranks must call it. Checks every rank's kernels and the collectives, and measures rank 0's rates.
  // Returns whether all checks passed on all ranks.
  bool run(Device& device, std::optional<int> gpu, Communicator& communicator) const;
};

bool SelfTest::run(Device& device, std::optional<int> gpu, Communicator& communicator) const {
  const bool is_first_rank = communicator.rank() == 0;
  const PrintLine say = is_first_rank ? print : [](const std::string& /*text*/) {};
  bool passed = true;
  const auto report = [&](const std::string& subject, const std::string& own_error) {
    const std::string error = first_reported_problem(communicator, own_error);
    say(fmt::format("  {:<40}{}", subject, error.empty() ? "ok" : "FAILED: " + error));
    passed = passed && error.empty();
  };

  const bool quick = scale == check::Scale::tiny;
  check::Bench bench(device);
  check::Bench reference(make_reference());
  say(fmt::format("\nKernels of {} on {}, against {}", format_count(communicator.ranks(), "rank"),
                  device.description(), reference_name));
  for (const Cases& cases : cases_by_operation(quick)) {
    report(fmt::format("{}, {}", cases.front().operation, format_count(std::ssize(cases), "case")),
           first_mismatch(cases, bench, reference));
  }

  if (gpu) {
    check::Bench plain(make_reference_gpu({.index = *gpu}));
    say(fmt::format("\nFast kernels at {} sizes, against plain kernels", quick ? "small" : "real"));
    const std::vector linear = real_linear_shapes(quick);
    report("Matmul, " + format_count(std::ssize(linear), "layer"),
           first_of(linear, [&](const auto& shape) { return check::linear_mismatch(shape, bench, plain); }));
    const std::vector attention = real_attention_shapes(quick);
    report("Attention, " + format_count(std::ssize(attention), "shape"),
           first_of(attention,
                    [&](const auto& shape) { return check::attention_mismatch(shape, bench, plain); }));
  }

  say("\nCollectives");
  for (const int64_t share : {int64_t{2}, quick ? int64_t{1001} : int64_t{300'007}}) {
    report(format_count(share, "element") + " per rank", failed_collectives(communicator, bench, share));
    bench.clear();
  }
  if (communicator.ranks() > 1) {
    const int64_t large_bytes = scale == check::Scale::gpu ? 256 * mebi : 32 * mebi;
    const int64_t bytes = quick ? 64 * kibi : large_bytes;
    report(format_bytes(bytes) + " in total", first_wrong_collective(communicator, bench, bytes));
    print_rates(measure_collectives(communicator, bench, bytes), say);
    bench.clear();
  }

  on_first_rank(communicator, [&] {
    const DType type = scale == check::Scale::cpu ? DType::f32 : DType::bf16;
    say(fmt::format("\nRates in {}{}", type_name(type),
                    quick ? ", at sizes too small to be representative" : ""));
    print_rates(check::measure_rates(device, type, scale), say);
  });
  return passed;
}

// Runs `work` as a job with a thread for each of the first `gpus` GPUs, joined by NCCL if it is installed.
// Rethrows the first error.
void on_each_gpu(int gpus, const std::function<void(Device&, Communicator&)>& work) {
  const auto job = make_thread_communicators(gpus);
  std::once_flag failed;
  std::exception_ptr first_failure;
  const auto serve = [&](int rank) {
    const GpuOptions options{.index = rank, .timeout = std::chrono::minutes(2)};
    std::unique_ptr<Device> device;
    std::unique_ptr<Communicator> communicator;
    try {
      device = make_cuda_device(options);
      communicator = gpus > 1 || has_nccl()
                         ? make_nccl_communicator(*job[rank], *device, options.timeout, RanksAre::threads)
                         : make_single_rank_communicator();
      work(*device, *communicator);
    } catch (...) {
      std::call_once(failed, [&] { first_failure = std::current_exception(); });
      (communicator ? communicator : job[rank])->abort(1);
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(gpus);
    for (int rank = 0; rank < gpus; ++rank) threads.emplace_back(serve, rank);
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

}  // namespace

void doctor(JobControl& job, bool quick, const PrintLine& print) {
  const PrintLine say = job.rank() == 0 ? print : [](const std::string& /*text*/) {};
  const Notify notify = [&](const Message& message) { say(message.line()); };
  const GpuSurvey survey = survey_gpus();
  const int threads = default_threads(job, notify);
  const std::unique_ptr<Device> cpu = make_cpu_device(threads);
  say(fmt::format("zrun      {} on {}: {}", ZRUN_VERSION, host_name(), cpu->description()));
  describe_gpus(survey, say);

  const std::optional<int> gpu = choose_gpu(std::nullopt, job, notify);
  SelfTest self_test{"the CPU", [threads] { return make_cpu_device(threads); }, check::Scale::gpu, print};
  if (!gpu) self_test = {"plain loops", check::make_plain_device, check::Scale::cpu, print};
  if (quick) self_test.scale = check::Scale::tiny;

  bool passed = false;
  if (!gpu) {
    passed = self_test.run(*cpu, std::nullopt, require_cpu_collectives(job));
  } else if (job.ranks() > 1) {
    const GpuOptions options{.index = *gpu, .timeout = std::chrono::minutes(2)};
    const std::unique_ptr<Device> device = make_cuda_device(options);
    passed = self_test.run(*device, gpu, *join_gpus(job, *device, options.timeout));
  } else {
    on_each_gpu(static_cast<int>(survey.gpus.size()), [&](Device& device, Communicator& communicator) {
      const bool all_passed = self_test.run(device, communicator.rank(), communicator);
      if (communicator.rank() == 0) passed = all_passed;
    });
  }
  if (!passed) {
    throw SharedError(ExitStatus::failed,
                      "some checks failed, so do not trust this machine's results; try another machine or "
                      "driver, and if they fail there too, report this output as a bug in zrun");
  }
  on_every_rank(job, [&] {
    if (survey.has_hardware && !survey.usable()) {
      throw SystemError("a GPU cannot be used: {}", survey.problem);
    }
  });
  say("\nAll checks passed.");
}

}  // namespace zrun
