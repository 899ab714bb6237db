#include "runtime/train/setup/launched_rank.h"

#include "comm/job_control.h"
#include "comm/rendezvous.h"
#include "core/host_name.h"

namespace zrun {

LaunchedRank::LaunchedRank(JobControl& job, const Console& console)
    : job_(job), console_(console), feedback_(job.rank() == 0 ? console : Console{}) {}

LaunchedRank::LaunchedRank(const Config& config, JobControl& job, const Console& console)
    : LaunchedRank(job, console) {
  job.set_timeouts({config.hardware.peer_timeout, config.hardware.ddp_timeout});
  config.show_messages(feedback_.notify);
  if (const auto idle = describe_idle_allocation(process_environment, job.ranks())) {
    feedback_.notify(warning("{}", *idle));
  }
}

Hardware& LaunchedRank::start_hardware(const HardwareOptions& options, std::optional<int> gpu) {
  hardware_.reset();
  hardware_ = std::make_unique<Hardware>(options, gpu, job_, feedback_.notify);
  return *hardware_;
}

void LaunchedRank::run(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& exception) {
    feedback_.progress.clear();
    const bool is_known_to_all = job_.ranks() == 1 ||
                                 dynamic_cast<const SharedError*>(&exception) != nullptr ||
                                 dynamic_cast<const JobFailure*>(&exception) != nullptr;
    if (is_known_to_all) throw;
    const Error error = as_error(exception);
    console_.write(
        fmt::format("zrun: error: rank {} on {}: {}\n", job_.rank(), host_name(), printable(error.what())));
    (hardware_ ? hardware_->communicator() : job_).abort(static_cast<int>(error.status()));
    throw;
  }
}

}  // namespace zrun
