#pragma once

#include "data/dataset_report.h"

// What a run says about a dataset, and whether it may train on it.
namespace zrun {

// One line: what was kept, and all that was dropped, cut or left unused.
std::string summarize(const DatasetSource& source, const DatasetReport& report);

// For use while reading: throws an InputError once so many rows are invalid that reading on is in vain.
void refuse_many_invalid_rows(const DatasetSource& source, const DatasetReport& report);

// Throws an InputError if no row is left, or if more is lost than the config allows.
void require_acceptable_losses(const DatasetSource& source, const DatasetReport& report);

// Why a model that is trained on the dataset would not learn to stop. Empty if it would.
std::string explain_missing_stop(const DatasetSource& source, const DatasetReport& report);

}  // namespace zrun
