#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace zrun {

// A shared library that is loaded on first use, so machines that do not need it need not have it. If the
// process has already loaded it, as PyTorch does with NCCL, that copy is used.
class SharedLibrary {
 public:
  // `symbol` is any function of the library. `files` are tried in order. Throws a SystemError.
  SharedLibrary(std::string name, const char* symbol, const std::vector<std::string>& files);

  template <class Function>
  Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  std::string name_;
  void* handle_ = nullptr;
};

// Finds a file of this installation, even a relocated one. It looks beside the program, library or Python
// module that contains this code, and then in ../lib.
std::optional<std::filesystem::path> find_installed(const std::filesystem::path& name);

// Returns the installed copy of a loadable module, or else its path in the build tree.
inline std::filesystem::path find_module(const std::filesystem::path& as_built) {
  return find_installed(as_built.filename()).value_or(as_built);
}

}  // namespace zrun

// The function `name` of `library`, with the type that its header declares.
#define ZRUN_FIND(library, name) (library).find<decltype(name)>(#name)
