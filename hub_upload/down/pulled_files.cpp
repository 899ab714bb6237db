#include "hub_upload/down/pulled_files.h"

#include "core/file_operations.h"
#include "core/json.h"

namespace zrun::hub {

PulledFiles::PulledFiles(Path folder, Path record) : folder_(std::move(folder)), record_(std::move(record)) {
  try {
    const Json saved = read_json_object(record_, gibi);
    if (saved.at("format_version") == 1) saved.at("files").get_to(stamps_);
  } catch (const InputError&) {
    stamps_.clear();
  } catch (const Json::exception&) {
    stamps_.clear();
  }
}

bool PulledFiles::is_unchanged(const std::string& path_in_repo) const {
  const auto known = stamps_.find(path_in_repo);
  return known != stamps_.end() && known->second == file_stamp(folder_ / path_in_repo);
}

void PulledFiles::add(const std::string& path_in_repo) {
  stamps_[path_in_repo] = file_stamp(folder_ / path_in_repo);
}

void PulledFiles::save() const {
  const Json record{{"format_version", 1}, {"files", stamps_}};
  replace_file(local_files(), record_, record.dump() + "\n", record_.string() + ".draft");
}

}  // namespace zrun::hub
