#pragma once

#include <cstddef>
#include <functional>

#include "test/gpu_doubles/threads.h"

namespace zrun::emulated {

// Sees the work that a program gives to the GPU, when it is given. While there is an observer, matmuls and
// kernels do not run, so a model of any size takes little time and touches little memory. Copies still run.
class Observer {
 public:
  virtual ~Observer() = default;

  // Returns what the stream does in the kernel's place.
  virtual std::function<void()> on_kernel(Kernel kernel) = 0;
  virtual void on_matmul() = 0;
  // For a copy within the GPU.
  virtual void on_copy(size_t bytes) = 0;
  // For a running kernel's cp.async, which is no load that the compiler could instrument.
  virtual void on_async_load(const void* /*global*/, size_t /*bytes*/) {}
};

inline Observer* observer = nullptr;

}  // namespace zrun::emulated
