#pragma once

#include "runtime/session/checkpoints/checkpoint_store.h"
#include "runtime/train/setup/run_setup.h"

// Compares a run's evaluations, and finds the checkpoint of the best one. The record of the best is part of
// every checkpoint, and is the same on all ranks.
namespace zrun {

// The record after one more evaluation. A metric that only equals the best, or is not finite, is no
// improvement.
proto::BestEvaluation count_evaluation(const EvaluationSection& keys, proto::BestEvaluation best,
                                       int64_t step, double loss);

bool is_out_of_patience(const EvaluationSection& keys, const proto::BestEvaluation& best);

// Whether this run's evaluations can be compared with the best one that the checkpoint records.
bool continues_comparison(const RunSetup& setup, const proto::Manifest& saved);

// Collective. Looks in output_dir, and then beside the checkpoint that resume_from_checkpoint names.
std::optional<Path> find_best_checkpoint(const SavingSection& saving, const proto::BestEvaluation& best,
                                         CheckpointStore& store, JobControl& job);

// Collective. After a resume, downloads the best checkpoint if only the Hub has it, or warns that it is
// missing.
void recover_best_checkpoint(const Config& config, const proto::BestEvaluation& best, CheckpointStore& store,
                             JobControl& job, Feedback& feedback);

}  // namespace zrun
