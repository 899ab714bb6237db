#include "cli/doctor/doctor.h"

#include "cli/doctor/examination.h"
#include "comm/every_rank.h"
#include "comm/launcher.h"
#include "compute/check/plain_device.h"
#include "compute/cpu/cpu_device.h"
#include "core/host_name.h"
#include "runtime/session/hardware/hardware.h"
#include "runtime/session/hardware/host_cores.h"

namespace zrun {

void doctor(Communicator& job, bool quick, const PrintLine& print) {
  const PrintLine say = job.rank() == 0 ? print : [](const std::string& /*text*/) {};
  const Notify notify = [&](const Message& message) { say(message.line()); };
  const GpuSurvey survey = survey_gpus();
  const int threads = default_threads(job, notify);
  const std::unique_ptr<Device> cpu = make_cpu_device(threads);
  say(fmt::format("zrun      {} on {}: {}", ZRUN_VERSION, host_name(), cpu->description()));
  describe_gpus(survey, say);

  const std::optional<int> gpu = choose_gpu(std::nullopt, job, notify);
  Examination examination{"the CPU", [threads] { return make_cpu_device(threads); }, check::Scale::gpu,
                          print};
  if (!gpu) examination = {"plain loops", check::make_plain_device, check::Scale::cpu, print};
  if (quick) examination.scale = check::Scale::tiny;

  bool passed = false;
  if (!gpu) {
    passed = examination.run(*cpu, std::nullopt, require_cpu_collectives(job));
  } else if (job.ranks() > 1) {
    const GpuOptions options{.index = *gpu, .timeout = std::chrono::minutes(2)};
    const std::unique_ptr<Device> device = make_cuda_device(options);
    passed = examination.run(*device, gpu, *join_gpus(job, *device, options.timeout));
  } else {
    on_each_gpu(static_cast<int>(survey.gpus.size()), [&](Device& device, Communicator& communicator) {
      const bool all_passed = examination.run(device, communicator.rank(), communicator);
      if (communicator.rank() == 0) passed = all_passed;
    });
  }
  if (!passed) {
    throw SharedError(ExitStatus::failed,
                      "some checks failed, so do not trust this machine's results; try another machine or "
                      "driver, and if they fail there too, report this output as a fault of zrun");
  }
  on_every_rank(job, [&] {
    if (survey.has_hardware && !survey.usable()) {
      throw SystemError("a GPU cannot be used: {}", survey.problem);
    }
  });
  say("\nAll checks passed.");
}

}  // namespace zrun
