#include <thread>

#include "core/folder_claim.h"
#include "core/stopwatch.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

using namespace std::chrono_literals;

const ClaimOptions quick_claim{.heartbeat = 20ms, .lease = 1s};

// As another host would write it, whose flock this one cannot see.
void write_foreign_claim(const ScratchFolder& folder, std::chrono::milliseconds age) {
  const auto time = std::chrono::system_clock::now().time_since_epoch() - age;
  folder.write("draft", fmt::format("1 0123456789abcdef elsewhere:1:2 {:015}\n", time / 1ms));
  local_files().rename(folder.path() / "draft", folder.path() / ".zrun-claim");
}

TEST_CASE("a folder has one holder at a time, who leaves nothing behind", "[saving]") {
  const ScratchFolder folder;
  auto first = FolderClaim::try_for(folder.path());
  REQUIRE(first);
  CHECK(first->is_held());
  CHECK(FolderClaim::is_taken(folder.path()));
  CHECK(!FolderClaim::try_for(folder.path()));
  CHECK(first->is_held());
  first.reset();
  CHECK(local_files().list(folder.path()).empty());
  CHECK(FolderClaim::try_for(folder.path()));
}

TEST_CASE("another host's claim holds while its heart beats, and for a lease after that", "[saving]") {
  const ScratchFolder folder;
  write_foreign_claim(folder, 0s);
  {
    const std::jthread heart([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(5ms)) write_foreign_claim(folder, 0s);
    });
    CHECK(!FolderClaim::try_for(folder.path(), {.heartbeat = 20ms, .lease = 60s}));
  }
  const Stopwatch watch;
  CHECK(FolderClaim::try_for(folder.path(), quick_claim));
  CHECK(watch.seconds() >= 1);

  write_foreign_claim(folder, 2h);
  CHECK(FolderClaim::try_for(folder.path(), {.lease = 24h}));
}

TEST_CASE("a holder learns that its claim was taken over, and leaves the new one alone", "[saving]") {
  const ScratchFolder folder;
  auto claim = FolderClaim::try_for(folder.path(), quick_claim);
  write_foreign_claim(folder, 0s);
  CHECK(!claim->is_held());
  claim.reset();
  CHECK(local_files().list(folder.path()) == std::vector<std::string>{".zrun-claim"});
}

TEST_CASE("a claim keeps its folder's name when the folder is moved", "[saving]") {
  const ScratchFolder parent;
  const Path out = parent.path() / "out";
  local_files().make_folders(out);
  const auto claim = FolderClaim::try_for(out);
  local_files().rename(out, parent.path() / "old");
  local_files().make_folders(out);
  CHECK(!claim->is_held());
  CHECK(!FolderClaim::try_for(out));
  CHECK(claim->renew());
  CHECK(claim->is_held());
}

}  // namespace
}  // namespace zrun::test
