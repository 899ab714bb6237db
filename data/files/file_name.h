#pragma once

#include "data/source.h"

namespace zrun {

// What a name such as data/train.jsonl.gz says about a file.
struct FileName {
  explicit FileName(Path path);

  std::optional<FileFormat> format() const;
  // Whether such files hold a dataset, in a format that zrun reads or not.
  bool is_data() const;

  Path stem;                // data/train
  std::string extension;    // .jsonl, in lower case
  std::string compression;  // .gz, in lower case
};

// Returns the format from `ds_type`, or else from the name. Throws an InputError if zrun cannot read the
// format.
FileFormat declared_format(const DatasetSource& source, const Path& file);

}  // namespace zrun
