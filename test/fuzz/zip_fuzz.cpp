// The input is an archive, read entry by entry and then as a file of torch.save.

#include "checkpoint/torch/torch_reader.h"
#include "checkpoint/torch/zip.h"
#include "test/fuzz/harness.h"
#include "test/support/files_in_memory.h"

namespace zrun::fuzz {
namespace {

void read_entries(const File& file, const Path& path) {
  int64_t total_bytes = 0;
  for (const ZipEntry& entry : read_zip_directory(file, path)) {
    const auto [begin, end] = entry.bytes;
    expect(entry.header_offset >= 0 && entry.header_offset < begin && begin <= end && end <= file.size(),
           "an entry inside its archive");
    const bool streams = is_accepted(
        [&] { check_zip_entry(file, path, entry, [&](int64_t bytes) { total_bytes += bytes; }); });
    const bool loads = is_accepted([&] { read_zip_entry(file, path, entry, file.size()); });
    expect(streams == loads, "one verdict on an entry's CRC");
  }
  expect(total_bytes <= file.size(), "no more contents than the archive has bytes");
}

}  // namespace

void try_input(std::string_view input) {
  static const Path path = "input";
  std::string bytes(input);
  const test::StringFile file(bytes);
  is_accepted([&] {
    read_entries(file, path);
    const TorchReader reader(file, path);
  });
}

}  // namespace zrun::fuzz
