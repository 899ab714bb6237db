#pragma once

#include <set>

#include "comm/job_control.h"
#include "compute/check/conformance.h"
#include "compute/check/full_size.h"
#include "compute/cuda/gpu.h"
#include "model/activations.h"
#include "model/parameters.h"

namespace zrun {

// Describes the first case that fails; empty if none does.
std::string first_mismatch(const std::vector<check::Case>& cases, check::Bench& tested,
                           check::Bench& reference);

// Collective. Runs the fast kernels that a model needs beside their plain references, on each rank's GPU.
// A kernel that differs anywhere is turned off everywhere, so that results still do not depend on the rank.
FastKernels check_fast_kernels(GpuOptions options, const DecoderSpec& spec, DType type, bool samples,
                               JobControl& job, const Notify& notify);

// The same GPU, computing with the plain kernels.
std::unique_ptr<Device> make_reference_gpu(GpuOptions options);

// The distinct linear layers of a model and its adapters, at a full micro-batch.
std::set<check::LinearShape> linear_shapes(const DecoderSpec& spec, const DecoderParameters& parameters,
                                           const DecoderOptions& options);

}  // namespace zrun
