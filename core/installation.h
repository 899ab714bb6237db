#pragma once

#include <filesystem>
#include <optional>

namespace zrun {

// A file that was installed with this code, wherever the installation has been moved: beside the program,
// library or Python module that holds the code, or in ../lib from there.
std::optional<std::filesystem::path> find_installed(const std::filesystem::path& name);

// One of zrun's modules: the installed one, or else where the build left it.
inline std::filesystem::path find_module(const std::filesystem::path& as_built) {
  return find_installed(as_built.filename()).value_or(as_built);
}

}  // namespace zrun
