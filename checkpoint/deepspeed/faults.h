#pragma once

#include "checkpoint/torch/damage.h"

namespace zrun::deepspeed {

// For a sound checkpoint of a kind whose optimizer state zrun cannot use.
[[noreturn]] inline void refuse_kind(const Path& path, std::string_view kind) {
  throw InputError(
      "{} {}, and zrun reads only data-parallel ZeRO checkpoints of Adam; save the model in Hugging Face's "
      "format, and start from it as base_model",
      printable_line(path.string()), kind);
}

}  // namespace zrun::deepspeed
