#pragma once

#include <memory>

#include "compute/device.h"

namespace zrun {

enum class Bf16Matmul {
  fastest,  // oneDNN's bf16 path where the processor has bf16 instructions, else `widened`.
  widened,  // Widen tiles to fp32 and call sgemm.
};

// Results do not depend on `threads`.
std::unique_ptr<Device> make_cpu_device(int threads, Bf16Matmul bf16_matmul = Bf16Matmul::fastest);

}  // namespace zrun
