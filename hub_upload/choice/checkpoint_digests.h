#pragma once

#include <map>

#include "hub_upload/known_digests.h"

namespace zrun::hub {

constexpr std::string_view checkpoint_manifest_name = "manifest.pb";

// By name, for the manifest in `checkpoint` and each file that it lists. Throws DamagedFile if the manifest
// is missing or damaged.
std::map<std::string, KnownDigests> read_checkpoint_digests(const Path& checkpoint);

}  // namespace zrun::hub
