#pragma once

#include "core/numbers.h"

namespace zrun {

// A program that embeds zrun may edit the bf16 weights in place. An edited weight replaces its master copy.
constexpr float master_unless_edited(float master, float weight) {
  return widen(round_to_bf16(master)) == weight ? master : weight;
}

}  // namespace zrun
