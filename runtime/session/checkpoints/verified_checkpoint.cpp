#include "runtime/session/checkpoints/verified_checkpoint.h"

#include <fmt/ranges.h>

#include <sstream>

#include "comm/every_rank.h"
#include "core/hash.h"

namespace zrun {
namespace {

// Each rank reads its share. The worst damage comes first.
std::vector<Damage> verify_together(SavedState& checkpoint, Verification::Scope scope, JobControl& job,
                                    Feedback& feedback) {
  const auto show = [&](int64_t done_bytes, int64_t total_bytes) {
    const double fraction =
        static_cast<double>(done_bytes) / static_cast<double>(std::max<int64_t>(total_bytes, 1));
    feedback.progress.show_share("verifying the checkpoint", fraction);
  };
  std::string own;
  on_every_rank(job, [&] {
    for (const Damage& damage : checkpoint.verify({scope, job.rank(), job.ranks(), show})) {
      own += static_cast<char>('0' + static_cast<int>(damage.place)) + damage.message + '\0';
    }
  });
  feedback.progress.clear();
  std::istringstream all(fmt::to_string(fmt::join(job.exchange(own), "")));
  std::vector<Damage> damages;
  for (std::string entry; std::getline(all, entry, '\0');) {
    damages.push_back({static_cast<Damage::Place>(entry[0] - '0'), entry.substr(1)});
  }
  std::ranges::stable_sort(damages, {}, &Damage::place);
  return damages;
}

}  // namespace

std::unique_ptr<SavedState> open_verified(const Path& folder, Verification::Scope scope,
                                          Damage::Place refused, JobControl& job, Feedback& feedback) {
  auto checkpoint = make_on_every_rank(job, [&] { return open_checkpoint(local_files(), folder); });
  // A host may still remember an earlier folder of this name.
  const std::string digest = sha256(checkpoint->manifest().SerializeAsString());
  if (const std::optional<int> other = first_to_differ(job, digest)) {
    throw SharedError(ExitStatus::try_again,
                      "rank {} sees another checkpoint than rank 0 as {}; give every host the same "
                      "one, or if they share it, try again in a minute",
                      *other, folder.string());
  }
  for (const Damage& damage : verify_together(*checkpoint, scope, job, feedback)) {
    if (damage.place <= refused) {
      throw SharedError(ExitStatus::bad_input,
                        damage.message + "; copy it again, or resume from another checkpoint");
    }
    feedback.notify(warning("{}; training does not need that part", damage.message));
  }
  return checkpoint;
}

}  // namespace zrun
