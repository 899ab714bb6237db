#pragma once

#include "core/feedback.h"
#include "data/source.h"

namespace zrun {

// Which commit of each repository a job uses, so that all of its ranks get the same.
using DatasetCommits = std::map<std::string, std::string>;

// Chooses the files of the datasets that are folders or on the Hub, and fetches those that are missing. A
// repository that is not yet in `commits` is added to it.
std::vector<DatasetSource> locate_datasets(std::vector<DatasetSource> sources, DatasetCommits& commits,
                                           Feedback& feedback);

}  // namespace zrun
