#include "runtime/hardware/examination.h"

#include <mutex>
#include <thread>

#include "comm/nccl_communicator.h"
#include "comm/single_rank.h"
#include "comm/thread_communicator.h"
#include "runtime/hardware/collective_check.h"
#include "runtime/hardware/kernel_check.h"
#include "runtime/job.h"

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

void print_rates(const std::vector<check::Rate>& rates, const Notify& print) {
  for (const check::Rate& rate : rates) {
    print(fmt::format("  {:<40}{:>12.1f} {}", rate.name, rate.per_second / 1e9,
                      rate.unit == check::RateUnit::flops ? "GFLOP/s" : "GB/s"));
  }
}

}  // namespace

void describe_gpus(const GpuSurvey& survey, const Notify& print) {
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

bool Examination::run(Device& device, Communicator& communicator) const {
  const bool leads = communicator.rank() == 0;
  const Notify say = leads ? print : [](const std::string& /*text*/) {};
  bool passed = true;
  const auto report = [&](const std::string& subject, const std::string& own_fault) {
    const std::string fault = first_complaint(communicator, own_fault);
    say(fmt::format("  {:<40}{}", subject, fault.empty() ? "ok" : "FAILED: " + fault));
    passed = passed && fault.empty();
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

  say("\nCollectives");
  for (const int64_t share : {int64_t{2}, quick ? int64_t{1001} : int64_t{300'007}}) {
    report(format_count(share, "element") + " a rank", failed_collectives(communicator, bench, share));
    bench.clear();
  }
  if (communicator.ranks() > 1) {
    const int64_t large_bytes = scale == check::Scale::gpu ? 256 * mebi : 32 * mebi;
    print_rates(measure_collectives(communicator, bench, quick ? 64 * kibi : large_bytes), say);
    bench.clear();
  }

  on_first_rank(communicator, [&] {
    const DType type = scale == check::Scale::cpu ? DType::f32 : DType::bf16;
    say(fmt::format("\nRates in {}{}", type_name(type), quick ? ", at sizes too small to mean much" : ""));
    print_rates(check::measure_rates(device, type, scale), say);
  });
  return passed;
}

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

}  // namespace zrun
