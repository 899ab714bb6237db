#include "core/installation.h"

#include <dlfcn.h>
#include <link.h>

namespace zrun {
namespace {

std::filesystem::path find_code_folder() noexcept {
  Dl_info symbol{};
  void* object = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&find_code_folder), &symbol, &object, RTLD_DL_LINKMAP);
  // The loader has no name for the program itself.
  const char* file = object != nullptr ? static_cast<link_map*>(object)->l_name : "";
  std::error_code unreadable;
  return std::filesystem::canonical(*file != '\0' ? file : "/proc/self/exe", unreadable).parent_path();
}

// At once, because the loader's name may be relative to a working folder that the program then leaves.
const std::filesystem::path code_folder = find_code_folder();

}  // namespace

std::optional<std::filesystem::path> find_installed(const std::filesystem::path& name) {
  if (code_folder.empty()) return std::nullopt;
  for (const std::filesystem::path& folder : {code_folder, code_folder.parent_path() / "lib"}) {
    if (std::error_code unreadable; std::filesystem::exists(folder / name, unreadable)) return folder / name;
  }
  return std::nullopt;
}

}  // namespace zrun
