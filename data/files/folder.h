#pragma once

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

}  // namespace zrun
