#pragma once

#include "core/text_file.h"
#include "data/source.h"

// What a data file's first bytes say about it.
namespace zrun {

// Throws an InputError that says what the file is, if it is plainly not of `format`.
void require_contents(const DatasetSource& source, const Path& file, FileFormat format);

// Throws an InputError for a dangling symbolic link, such as git-annex leaves for a file that it has not
// fetched.
void refuse_broken_link(const Path& file);

// Decompresses the file if need be.
TextFile open_text(const Path& file, LineEnds line_ends = LineEnds::to_line_feeds);

inline double share_of(const TextFile& file) {
  return static_cast<double>(file.bytes_read()) / static_cast<double>(std::max<int64_t>(file.size(), 1));
}

}  // namespace zrun
