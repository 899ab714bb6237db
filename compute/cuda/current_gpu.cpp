#include <cuda.h>

#include "compute/cuda/native.h"
#include "core/shared_library.h"

namespace zrun::cuda {
namespace {

// The runtime cannot tell a thread that uses GPU 0 from one that uses none. Going back to GPU 0 through it
// would make every rank open that GPU, and take memory there. The driver can tell.
struct Driver {
  SharedLibrary library{"the NVIDIA driver", "cuCtxGetCurrent", {"libcuda.so.1"}};
  decltype(&cuCtxGetCurrent) get_context = ZRUN_FIND(library, cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set_context = ZRUN_FIND(library, cuCtxSetCurrent);
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

CurrentGpu::CurrentGpu(int index) {
  if (driver().get_context(&previous_) != CUDA_SUCCESS) previous_ = nullptr;
  check(cudaSetDevice(index), "open the GPU");
}

CurrentGpu::~CurrentGpu() {
  if (previous_ != nullptr) driver().set_context(previous_);
}

}  // namespace zrun::cuda
