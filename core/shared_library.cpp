#include "core/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "core/error.h"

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

// Computed at load time, because the loader's path may be relative and the working directory may change.
const std::filesystem::path code_folder = find_code_folder();

}  // namespace

SharedLibrary::SharedLibrary(std::string name, const char* symbol, const std::vector<std::string>& files)
    : name_(std::move(name)) {
  if (::dlsym(RTLD_DEFAULT, symbol) != nullptr) {
    handle_ = RTLD_DEFAULT;
    return;
  }
  std::string first_cause;
  for (const int mode : {RTLD_NOLOAD, 0}) {
    for (const std::string& file : files) {
      handle_ = ::dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | mode);
      if (handle_ != nullptr) return;
      const char* cause = ::dlerror();
      if (mode == 0 && first_cause.empty() && cause != nullptr) first_cause = cause;
    }
  }
  throw SystemError("cannot load {} ({}); install it, or add its folder to LD_LIBRARY_PATH", name_,
                    first_cause);
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = ::dlsym(handle_, symbol);
  if (address == nullptr) throw SystemError("the installed {} lacks {}; install a newer one", name_, symbol);
  return address;
}

std::optional<std::filesystem::path> find_installed(const std::filesystem::path& name) {
  if (code_folder.empty()) return std::nullopt;
  for (const std::filesystem::path& folder : {code_folder, code_folder.parent_path() / "lib"}) {
    if (std::error_code unreadable; std::filesystem::exists(folder / name, unreadable)) return folder / name;
  }
  return std::nullopt;
}

}  // namespace zrun
