#pragma once

#include "core/numbers.h"

namespace zrun {

// A program that embeds zrun may write into the bf16 weights. Where it has, its value counts.
constexpr float master_unless_edited(float master, float weight) {
  return widen(round_to_bf16(master)) == weight ? master : weight;
}

}  // namespace zrun
