#pragma once

#include "data/files/row_stream.h"

namespace zrun {

// Python writes NaN, Infinity and -Infinity, which JSON lacks. They become null in a column that `source`
// does not use. So does a NaN that pandas wrote for a missing value: a whole column's, or that of a message's
// key. Anywhere else, null would change what is trained, so they are an InputError.
void replace_non_finite(RawRow& row, const DatasetSource& source);

}  // namespace zrun
