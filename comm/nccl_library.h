#pragma once

#include <nccl.h>

#include "core/error.h"
#include "core/shared_library.h"

namespace zrun::cuda {

struct Nccl {
  SharedLibrary library{"NCCL", "ncclGetVersion", {ZRUN_NCCL_FILE, "libnccl.so.2"}};
  decltype(&ncclGetVersion) get_version = ZRUN_FIND(library, ncclGetVersion);
  decltype(&ncclGetErrorString) get_error_string = ZRUN_FIND(library, ncclGetErrorString);
  decltype(&ncclGetLastError) get_last_error = ZRUN_FIND(library, ncclGetLastError);
  decltype(&ncclGetUniqueId) get_unique_id = ZRUN_FIND(library, ncclGetUniqueId);
  decltype(&ncclCommInitRankConfig) init = ZRUN_FIND(library, ncclCommInitRankConfig);
  decltype(&ncclCommGetAsyncError) get_state = ZRUN_FIND(library, ncclCommGetAsyncError);
  decltype(&ncclCommFinalize) finalize = ZRUN_FIND(library, ncclCommFinalize);
  decltype(&ncclCommDestroy) destroy = ZRUN_FIND(library, ncclCommDestroy);
  decltype(&ncclCommAbort) abort = ZRUN_FIND(library, ncclCommAbort);
  decltype(&ncclAllReduce) all_reduce = ZRUN_FIND(library, ncclAllReduce);
  decltype(&ncclReduceScatter) reduce_scatter = ZRUN_FIND(library, ncclReduceScatter);
  decltype(&ncclAllGather) all_gather = ZRUN_FIND(library, ncclAllGather);
  decltype(&ncclSend) send = ZRUN_FIND(library, ncclSend);
  decltype(&ncclRecv) receive = ZRUN_FIND(library, ncclRecv);
  decltype(&ncclGroupStart) group_start = ZRUN_FIND(library, ncclGroupStart);
  decltype(&ncclGroupEnd) group_end = ZRUN_FIND(library, ncclGroupEnd);
};

inline const Nccl& nccl() {
  static const Nccl functions;
  return functions;
}

inline bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

// What NCCL reports when a connection breaks, as it does when a rank dies.
class ConnectionError : public SystemError {
 public:
  using SystemError::SystemError;
};

inline void check(ncclResult_t result, const char* action) {
  if (!is_error(result)) return;
  const char* detail = nccl().get_last_error(nullptr);
  const std::string message =
      fmt::format("NCCL's {} failed: {}{}; run again with NCCL_DEBUG=INFO to see what led to it", action,
                  nccl().get_error_string(result),
                  detail != nullptr && *detail != '\0' ? fmt::format(" (its last message: {})", detail) : "");
  if (result == ncclRemoteError || result == ncclSystemError) throw ConnectionError("{}", message);
  throw SystemError("{}", message);
}

}  // namespace zrun::cuda
