#pragma once

#include "checkpoint/torch/pickle_reader.h"
#include "checkpoint/torch/zip_format.h"

// What torch.save wrote before PyTorch 1.6, and still writes if asked: three small pickles, the pickle of the
// object, one of its storages' keys, and then each storage after its count of elements.
namespace zrun {

bool has_legacy_format(const File& file);

// Bytes that start with the object's pickle.
std::string read_legacy_pickle(const File& file, const Path& path);

// The storages, under the names that they would have in an archive. They have no CRCs.
std::vector<ZipEntry> find_legacy_storages(const File& file, const Path& path, const Pickle& object);

}  // namespace zrun
