// The input is one byte and a pickle. If the pickle parses, it takes the place of that in one of the
// DeepSpeed fixtures' files, inside a valid archive, and the checkpoint is opened and read. The byte picks
// the file, and with its top bit set, the same kind of file of all other ranks too.

#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/torch/pickle_reader.h"
#include "checkpoint/torch/zip.h"
#include "test/fuzz/saved_states.h"
#include "test/support/files_in_memory.h"

namespace zrun::fuzz {
namespace {

struct Archive {
  Path path;
  std::string bytes;
  std::vector<ZipEntry> entries;

  bool is_of_same_kind(const Archive& other) const {
    const auto is_shard = [](const Path& file) { return file.native().ends_with("_optim_states.pt"); };
    return path.parent_path() == other.path.parent_path() && is_shard(path) == is_shard(other.path);
  }

  std::string with_pickle(std::string_view pickle) const {
    std::string result;
    result.reserve(2 * bytes.size());
    test::StringFile file(result);
    ZipWriter writer(file);
    for (const ZipEntry& entry : entries) {
      writer.begin(entry.name);
      writer.append(entry.name.ends_with("/data.pkl")
                        ? bytes_of(pickle)
                        : bytes_of(bytes).subspan(entry.bytes.begin, entry.bytes.size()));
    }
    writer.finish();
    return result;
  }
};

struct Checkpoints {
  test::FilesInMemory files;
  std::vector<Archive> archives;  // Sorted by path, as seeds.py counts them.

  Checkpoints() {
    files.copy_from_disk(fixtures() / "deepspeed", "fixtures");
    for (auto& [path, bytes] : files.contents) {
      if (!path.ends_with(".pt")) continue;
      archives.push_back({path, bytes, read_zip_directory(test::StringFile(bytes), path)});
    }
  }
};

}  // namespace

void try_input(std::string_view input) {
  static Checkpoints checkpoints;
  auto& [files, archives] = checkpoints;
  if (input.empty()) return;
  const auto choice = static_cast<uint8_t>(input.front());
  const Archive& chosen = archives[(choice & 0x7fU) % archives.size()];
  const std::string_view pickle = input.substr(1);
  if (!is_accepted([&] { const Pickle parsed(std::string(pickle), chosen.path); })) return;

  std::vector<const Archive*> replaced;
  for (const Archive& archive : archives) {
    if (choice < 0x80 ? &archive != &chosen : !archive.is_of_same_kind(chosen)) continue;
    files.contents.at(archive.path) = archive.with_pickle(pickle);
    replaced.push_back(&archive);
  }
  is_accepted([&] {
    const auto state = deepspeed::open(files, chosen.path.parent_path());
    check_counters(state->manifest());
    expect(is_accepted([&] { read_tensors(*state, 64); }), "a checkpoint that opens to be readable");
  });
  for (const Archive* archive : replaced) files.contents.at(archive->path) = archive->bytes;
}

}  // namespace zrun::fuzz
