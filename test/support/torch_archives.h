#pragma once

#include <random>

#include "checkpoint/torch/zip.h"
#include "test/support/files_in_memory.h"

// Making and editing the zip archives of torch.save.
namespace zrun::test {

inline int64_t draw(std::mt19937& random, int64_t least, int64_t most) {
  return std::uniform_int_distribution(least, most)(random);
}

inline std::map<std::string, std::string> unzip(std::string archive) {
  const StringFile file(archive);
  std::map<std::string, std::string> entries;
  for (const ZipEntry& entry : read_zip_directory(file, "x.pt")) {
    entries[entry.name] = read_zip_entry(file, "x.pt", entry, gibi);
  }
  return entries;
}

inline std::string zip_up(const std::map<std::string, std::string>& entries) {
  std::string archive;
  StringFile file(archive);
  ZipWriter writer(file);
  for (const auto& [name, bytes] : entries) {
    const std::span<const std::byte> contents = bytes_of(bytes);
    writer.begin(name);
    for_each_chunk({0, std::ssize(contents)}, 1000, [&](Range part) {
      writer.append(contents.subspan(part.begin, part.size()));
      writer.append({});
    });
  }
  writer.finish();
  return archive;
}

// Leaves the archive sound, so that it is the pickle's meaning that gets judged.
inline void edit_pickle(std::string& archive, const std::function<void(std::string&)>& edit) {
  auto entries = unzip(archive);
  for (auto& [name, bytes] : entries) {
    if (name.ends_with("/data.pkl")) edit(bytes);
  }
  archive = zip_up(entries);
}

inline void replace_in_pickle(std::string& archive, const std::string& old_text,
                              const std::string& new_text) {
  edit_pickle(archive,
              [&](std::string& bytes) { bytes.replace(bytes.find(old_text), old_text.size(), new_text); });
}

}  // namespace zrun::test
