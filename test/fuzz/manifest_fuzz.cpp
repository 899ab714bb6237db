// The input is tried as a whole manifest.pb, and then as the body of one with a valid hash, beside the files
// of each released checkpoint.

#include <absl/log/globals.h>

#include "checkpoint/checkpoint_reader.h"
#include "core/hash.h"
#include "test/fuzz/message_mutator.h"
#include "test/fuzz/saved_states.h"
#include "test/support/files_in_memory.h"

namespace zrun::fuzz {
namespace {

struct Checkpoints {
  test::FilesInMemory files;

  Checkpoints() {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);  // protobuf logs each string that is not UTF-8.
    files.copy_from_disk(fixtures() / "checkpoint-v1", "v1");
  }
};

std::string in_envelope(std::string_view body) {
  proto::Manifest manifest;
  if (manifest.ParseFromString(body)) return encode_manifest(manifest);  // With the version that it needs.
  proto::ManifestEnvelope envelope;
  envelope.set_format_version(checkpoint_format_version);
  envelope.set_manifest(body);
  envelope.set_manifest_sha256(sha256(body));
  return envelope.SerializeAsString();
}

// Returns how many bytes it looked at.
int64_t verify(SavedState& state, Verification::Scope scope, int shares) {
  int64_t all_bytes = 0;
  for (int share = 0; share < shares; ++share) {
    int64_t share_bytes = 0;
    state.verify({scope, share, shares, [&](int64_t done_bytes, int64_t total_bytes) {
                    expect(done_bytes >= share_bytes && done_bytes <= total_bytes, "steady progress");
                    share_bytes = done_bytes;
                  }});
    all_bytes += share_bytes;
  }
  return all_bytes;
}

void read(FileSystem& files, const Path& folder) {
  CheckpointReader reader(files, folder);
  check_counters(reader.manifest());
  int64_t listed_bytes = 0;
  for (const proto::FileRecord& file : reader.manifest().files()) listed_bytes += file.size();
  expect(verify(reader, Verification::Scope::all, 3) == listed_bytes, "a verification of every byte, once");
  verify(reader, Verification::Scope::what_reading_leaves, 1);
  is_accepted([&] { reader.read_whole_file("config.json"); });
  read_tensors(reader, 4 * kibi);
}

}  // namespace

void try_input(std::string_view input) {
  static Checkpoints checkpoints;
  is_accepted([&] { decode_manifest(std::string(input), "input"); });
  const std::string envelope = in_envelope(input);
  for (const Path folder : {"v1/bf16", "v1/fp32"}) {
    checkpoints.files.contents.at(folder / manifest_name) = envelope;
    if (is_accepted([&] { read(checkpoints.files, folder); })) return;
  }
}

}  // namespace zrun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  return zrun::fuzz::mutate_message(data, size, max_size, seed);
}
