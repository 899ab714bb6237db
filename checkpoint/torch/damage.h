#pragma once

#include "core/error.h"
#include "core/file_system.h"
#include "core/text.h"

namespace zrun {

// `problem` continues a sentence that starts with the path.
[[noreturn]] inline void reject(const Path& path, std::string_view problem) {
  throw InputError("{} {}; copy it again, or use another checkpoint", printable_line(path.string()), problem);
}

}  // namespace zrun
