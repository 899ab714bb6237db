#include <dlfcn.h>
#include <link.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "comm/mpi_communicator.h"
#include "core/shared_library.h"

namespace zrun {
namespace {

// The soname that the module links, such as libmpi.so.40. Empty for a static MPI.
constexpr std::string_view mpi_library_name = ZRUN_MPI_LIBRARY;

// MPI and its transports install signal handlers when they load or start. UCX handles SIGHUP even under
// nohup. This restores the program's own handlers.
class SignalHandlerGuard {
 public:
  SignalHandlerGuard() {
    for (size_t i = 0; i < signals.size(); ++i) ::sigaction(signals.at(i), nullptr, &actions_.at(i));
  }
  SignalHandlerGuard(const SignalHandlerGuard&) = delete;
  SignalHandlerGuard& operator=(const SignalHandlerGuard&) = delete;
  ~SignalHandlerGuard() {
    for (size_t i = 0; i < signals.size(); ++i) ::sigaction(signals.at(i), &actions_.at(i), nullptr);
  }

 private:
  static constexpr std::array signals{SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
                                      SIGABRT, SIGSEGV, SIGBUS,  SIGFPE,  SIGILL};
  std::array<struct sigaction, signals.size()> actions_{};
};

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> files;
  ::dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &files);
  return files;
}

// The MPI library that `file` is or links, if `file` is loaded. Python loads its modules with RTLD_LOCAL, so
// each library has to be searched separately.
std::optional<std::string> mpi_within(const std::string& file) {
  void* handle = ::dlopen(file.empty() ? nullptr : file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return std::nullopt;
  Dl_info symbol{};
  const bool has_it = ::dladdr(::dlsym(handle, "PMPI_Init"), &symbol) != 0;
  ::dlclose(handle);
  return has_it ? std::optional(symbol.dli_fname) : std::nullopt;
}

// Two MPIs export the same functions with different types, so the module would mix up their handles.
void refuse_second_mpi() {
  for (const std::string& file : loaded_libraries()) {
    if (const std::optional<std::string> other = mpi_within(file)) {
      throw SystemError(
          "this process uses the MPI in {}, and zrun was built for {}; build zrun with that MPI", *other,
          mpi_library_name);
    }
  }
}

// Open MPI's mpirun names the folder of its own library, which is the best match. The wheel ships no MPI.
void load_launchers_mpi() {
  const char* folder = std::getenv("OMPI_LIBDIR_LOC");
  if (folder == nullptr) return;
  ::dlopen(fmt::format("{}/{}", folder, mpi_library_name).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

SharedLibrary load_mpi_module() {
  const SignalHandlerGuard guard;
  if (!mpi_library_name.empty() && !mpi_within(std::string(mpi_library_name))) {
    refuse_second_mpi();
    load_launchers_mpi();
  }
  return {"zrun's MPI module", "zrun_make_mpi_communicator", {find_module(ZRUN_MPI_FILE)}};
}

const SharedLibrary& mpi_module() {
  static const SharedLibrary module = load_mpi_module();
  return module;
}

}  // namespace

std::optional<std::string> why_mpi_is_unavailable() {
  try {
    mpi_module();
    return std::nullopt;
  } catch (const SystemError& error) {
    return error.what();
  }
}

std::unique_ptr<Communicator> make_mpi_communicator(const FailureSource& failure) {
  const SignalHandlerGuard guard;
  return std::unique_ptr<Communicator>(ZRUN_FIND(mpi_module(), zrun_make_mpi_communicator)(failure));
}

}  // namespace zrun
