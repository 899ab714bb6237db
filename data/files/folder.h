#pragma once

#include <functional>

#include "core/text.h"
#include "data/source.h"

// Which files of a folder or a repository make up a split. Paths start inside it, and are sorted.
namespace zrun {

// Chooses a split's files by name, as the `datasets` library does. Throws an InputError if there are none, or
// if a data file would be left out that belongs to no other split.
std::vector<std::string> files_named_for(const DatasetSource& source, const std::vector<std::string>& paths,
                                         const Notify& notify);

// Throws an InputError if `paths` have a data file, other than a copy of one of `in_splits` or a note.
// `in_splits` is not empty.
void refuse_files_without_split(const DatasetSource& source, const std::vector<std::string>& paths,
                                const std::vector<std::string>& in_splits);

// Whether a wildcard passes over the file: it is hidden, or it describes the dataset. `pattern` may ask for
// it.
bool is_skipped_by_wildcards(const std::string& path, const std::string& pattern = "*");

// A local folder or a repository.
struct DatasetFolder {
  std::vector<std::string> paths;                 // Sorted, and relative to the folder.
  std::function<Path(const std::string&)> fetch;  // Returns a local path for one of `paths`.
  Notify notify;

  bool has(const std::string& path) const { return std::ranges::binary_search(paths, path); }
};

// A split's files, in order. Where the `datasets` library's save_to_disk wrote the folder or a part of it,
// its records decide. Elsewhere the files' names do.
std::vector<std::string> files_of_split(const DatasetSource& source, const DatasetFolder& folder);

}  // namespace zrun
