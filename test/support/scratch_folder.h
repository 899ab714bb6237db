#pragma once

#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "core/file_system.h"

namespace zrun::test {

inline Path source_path(std::string_view name) { return Path(ZRUN_SOURCE_DIR) / name; }

// A temporary folder that goes away with this object.
class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = (std::filesystem::temp_directory_path() / "zrun-test-XXXXXX").string();
    expect(::mkdtemp(name.data()) != nullptr, "a temporary folder");
    path_ = name;
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const Path& path() const { return path_; }

  Path write(std::string_view name, std::string_view contents) const {
    local_files().open(path_ / name, OpenMode::create)->write_at(0, bytes_of(contents));
    return path_ / name;
  }

 private:
  Path path_;
};

}  // namespace zrun::test
