#pragma once

#include "data/tokenizer/detokenizer.h"
#include "runtime/train/evaluation/sample_set.h"

namespace zrun {

// Implements generate_samples: continues the start of the first validation samples, and shows the text. It
// changes nothing that a checkpoint holds.
class SampleGenerator {
 public:
  // Only the rank that `shows` the samples reads the tokenizer.
  SampleGenerator(const RunSetup& setup, bool shows, Notify notify);

  // Collective.
  void generate(Session& session) const;

 private:
  std::string text_of(std::span<const int32_t> tokens, bool continues_text) const;

  const Config& config_;
  Notify notify_;
  std::vector<std::vector<int32_t>> prompts_;
  SamplerSettings settings_;
  std::optional<Detokenizer> detokenizer_;
};

}  // namespace zrun
