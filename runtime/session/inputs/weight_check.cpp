#include "runtime/session/inputs/weight_check.h"

#include <sys/stat.h>

#include "checkpoint/weight_digest.h"
#include "comm/every_rank.h"
#include "core/control_groups.h"
#include "core/hash.h"
#include "core/json.h"
#include "core/parallel.h"

namespace zrun {
namespace {

// Equal for ranks that read the same files, also through other hosts' mounts. A copy has another ctime, which
// no tool can set.
std::string describe_copy(const WeightFiles& weights) {
  std::string description;
  for (const std::string& name : weights.file_names()) {
    struct stat status{};
    if (::stat((weights.folder() / name).c_str(), &status) != 0) continue;
    description += fmt::format("{:?} {} {} {}.{}\n", name, status.st_ino, status.st_size,
                               status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  }
  return sha256(description);
}

Json to_binary(const std::string& bytes) { return Json::binary({bytes.begin(), bytes.end()}); }
std::string from_binary(const Json& value) { return {value.get_binary().begin(), value.get_binary().end()}; }

// The tensors at `share`, `share + shares` and so on.
Json digest_share(const WeightFiles& weights, const std::vector<std::string>& names, size_t share,
                  size_t shares, Feedback& feedback) {
  constexpr int most_threads = 8;
  std::vector<Json> entries(
      ceil_div(std::ssize(names) - static_cast<int64_t>(share), static_cast<int64_t>(shares)));
  std::mutex showing;
  double done = 0;
  parallel_for(entries.size(), std::min(usable_cores(), most_threads), [&](size_t index, size_t /*thread*/) {
    const std::string& name = names[share + (index * shares)];
    const TensorDigest digest = digest_tensor(weights, name);
    entries[index] = {name, to_binary(digest.exact), to_binary(digest.rounded), digest.is_finite};
    const std::scoped_lock lock(showing);
    feedback.progress.show_share("checking the weights", ++done / static_cast<double>(entries.size()));
  });
  feedback.progress.clear();
  return entries;
}

}  // namespace

WeightCheck check_weights(const WeightFiles& weights, std::string_view key, JobControl& job,
                          Feedback& feedback) {
  const int rank = job.rank();
  const std::vector<std::string> names = digested_tensors(weights);
  const std::vector<std::string> copies =
      job.exchange(make_on_every_rank(job, [&] { return describe_copy(weights); }));
  const auto readers_below = [&](int end) {
    return static_cast<size_t>(std::count(copies.begin(), copies.begin() + end, copies[rank]));
  };
  const std::vector<uint8_t> own = make_on_every_rank(job, [&] {
    return Json::to_cbor(
        digest_share(weights, names, readers_below(rank), readers_below(job.ranks()), feedback));
  });
  const std::vector<std::string> shares = job.exchange({own.begin(), own.end()});
  const auto digests_of_copy = [&](int reader) {
    std::map<std::string, TensorDigest> digests;
    for (size_t other = 0; other < shares.size(); ++other) {
      if (copies[other] != copies[reader]) continue;
      for (const Json& entry : Json::from_cbor(shares[other])) {
        digests[entry[0]] = {from_binary(entry[1]), from_binary(entry[2]), entry[3]};
      }
    }
    return digests;
  };

  std::map<std::string, TensorDigest> first = digests_of_copy(0);
  on_every_rank(job, [&] {
    for (const auto& [name, digest] : digests_of_copy(rank)) {
      // A tied head may be stored or not.
      if (!first.contains(name) || first.at(name).exact == digest.exact) continue;
      throw InputError("its {} differs from rank 0's, in {}; give every host the same files", key,
                       in_quotes(name));
    }
  });
  WeightCheck check;
  std::vector<std::string> first_names;
  std::vector<TensorDigest> digests;
  for (auto& [name, digest] : first) {
    if (!digest.is_finite && check.non_finite_tensor.empty()) check.non_finite_tensor = name;
    first_names.push_back(name);
    digests.push_back(std::move(digest));
  }
  check.digest = model_digest(first_names, digests);
  return check;
}

}  // namespace zrun
