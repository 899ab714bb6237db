#pragma once

#include <map>
#include <string>

#include "core/file_system.h"

namespace zrun::hub {

// Which files of a folder are still as a pull left them. Only those may be replaced unasked.
class PulledFiles {
 public:
  // A record that is missing or damaged lists nothing.
  PulledFiles(Path folder, Path record);

  bool is_unchanged(const std::string& path_in_repo) const;
  void add(const std::string& path_in_repo);
  void save() const;

 private:
  Path folder_;
  Path record_;
  std::map<std::string, std::string> stamps_;
};

}  // namespace zrun::hub
