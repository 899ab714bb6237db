#include "runtime/launched_rank.h"

#include "comm/job_failure.h"
#include "comm/rendezvous.h"
#include "core/host_name.h"

namespace zrun {

LaunchedRank::LaunchedRank(Communicator& job, const Console& console)
    : job_(job), console_(console), display_(job.rank() == 0 ? console : Console{}) {}

LaunchedRank::LaunchedRank(const Config& config, Communicator& job, const Console& console)
    : LaunchedRank(job, console) {
  job.set_patience({config.peer_timeout, config.ddp_timeout});
  for (const std::string& notice : config.notices) display_.say("note: " + notice);
  if (const auto idle = describe_idle_allocation(process_environment, job.ranks())) {
    display_.say("warning: " + *idle);
  }
}

Hardware& LaunchedRank::start_hardware(const HardwareOptions& options, std::optional<int> gpu) {
  hardware_.reset();
  hardware_ = std::make_unique<Hardware>(options, gpu, job_, display_.notifier());
  return *hardware_;
}

void LaunchedRank::run(const std::function<void()>& work) {
  try {
    work();
  } catch (const SharedError&) {
    display_.clear();
    throw;
  } catch (const JobFailure&) {
    display_.clear();
    throw;
  } catch (const std::exception& exception) {
    display_.clear();
    if (job_.ranks() == 1) throw;
    const Error error = as_error(exception);
    console_.write(
        fmt::format("zrun: error: rank {} on {}: {}\n", job_.rank(), host_name(), printable(error.what())));
    (hardware_ ? hardware_->communicator() : job_).abort(static_cast<int>(error.status()));
    throw;
  }
}

}  // namespace zrun
