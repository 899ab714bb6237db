#pragma once

#include "hub_upload/up/preupload.h"
#include "hub_upload/up/selection.h"

namespace zrun::hub {

// What an upload would do to `commit`, or to a new repository. It reads a file only if its size is the same.
std::vector<FileOutcome> foresee(const Destination& destination, const std::optional<std::string>& commit,
                                 const Selection& selection, std::span<const Item> items, const Stop& stop);

}  // namespace zrun::hub
