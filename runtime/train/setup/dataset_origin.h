#pragma once

#include "core/feedback.h"
#include "data/source.h"

namespace zrun {

// Which commit of each repository a job uses, so that all of its ranks get the same.
using DatasetCommits = std::map<std::string, std::string>;

// Chooses the files of the datasets that are folders or on the Hub, and fetches those that are missing. A
// repository that is not yet in `commits` is added to it. A dataset that already has its files is unchanged.
std::vector<DatasetSource> locate_datasets(std::vector<DatasetSource> sources, DatasetCommits& commits,
                                           Feedback& feedback);

// A dataset's files, of which those on the Hub may not be on disk yet.
struct DatasetFiles {
  std::vector<Path> paths;
  std::vector<int64_t> sizes;
  // Returns where these files can be read. Those that the Hugging Face cache lacks are downloaded into
  // `folder`, which the caller may delete afterwards.
  std::function<std::vector<Path>(Range files, const Path& folder)> fetch;
};

// Like locate_datasets, but fetches no data. `feedback` must outlive the result.
DatasetFiles list_dataset_files(DatasetSource source, DatasetCommits& commits, Feedback& feedback);

}  // namespace zrun
