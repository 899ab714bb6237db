#include "data/files/arrow_module.h"

#include "core/error.h"
#include "core/shared_library.h"

namespace zrun {

const ArrowModule& arrow_module([[maybe_unused]] const Path& file, [[maybe_unused]] std::string_view kind) {
#ifdef ZRUN_PARQUET_FILE
  static const SharedLibrary library("zrun's reader of Parquet, Arrow, CSV and compressed files",
                                     "zrun_arrow_module", {find_module(ZRUN_PARQUET_FILE)});
  return *ZRUN_FIND(library, zrun_arrow_module)();
#else
  throw InputError(
      "{}: this zrun was built without Apache Arrow, and cannot read {}; convert the file to uncompressed "
      "JSON Lines, or build with -DZRUN_WITH_PARQUET=ON",
      file.string(), kind);
#endif
}

}  // namespace zrun
