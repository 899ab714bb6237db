#pragma once

#include "checkpoint/weight_files.h"
#include "core/json.h"

// Models that transformers saved in the 4-bit format of bitsandbytes.
namespace zrun {

struct StoredQuantization {
  DType type = DType::nf4;
  std::vector<std::string> skip_patterns;  // llm_int8_skip_modules
};

// Reads a config.json's quantization_config, if any. Throws an InputError for any other format than NF4.
std::optional<StoredQuantization> stored_quantization(const JsonFields& config);

// Whether transformers leaves the module unquantized under these entries of llm_int8_skip_modules.
bool skips_quantization(const std::string& module, std::span<const std::string> patterns);

// Presents each packed weight as one floating-point tensor, in place of its codes, scales and tables.
void unpack_bitsandbytes(WeightFiles& weights);

}  // namespace zrun
