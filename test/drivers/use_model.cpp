// Uses zrun::Model on each case of the JSON list in its one argument, a file. Rank 0 prints a list of
// answers. A case's GSPO gradient ends as the first moment of a checkpoint, whose weights are unchanged.

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "examples/gspo_loss.h"

namespace {

using Json = nlohmann::json;

Json generate(zrun::Model& model, const Json& request) {
  Json responses;
  for (const zrun::Sequence& sequence : model.sample(
           request.at("prompts"), {.max_new_tokens = request.at("max_new_tokens"), .temperature = 0})) {
    responses.push_back(sequence.response);
  }
  return responses;
}

Json answer(zrun::Job& job, const Json& request) {
  const zrun::Precision weights = request.at("bf16") ? zrun::Precision::bf16 : zrun::Precision::fp32;
  std::optional<zrun::LoraOptions> lora;
  if (request.contains("adapter")) lora = {.adapter = request.at("adapter").get<std::string>()};
  zrun::Model model(job, request.at("model").get<std::string>(),
                    {.optimizer = {.stage = request.at("stage"), .weights = weights, .threads = 1},
                     .sequence_len = request.at("sequence_len"),
                     .sampling_batch_size = 3,
                     .gradient_checkpointing = request.at("gradient_checkpointing"),
                     .lora = lora});
  std::vector<zrun::Sequence> sequences;
  for (const Json& pair : request.at("sequences")) sequences.push_back({pair.at(0), pair.at(1)});
  const zrun::TokenValues log_probs = model.log_probs(sequences);
  const std::vector<double> advantages =
      gspo::advantages_of(request.at("rewards").get<std::vector<double>>(), request.at("group_size"));
  const gspo::Loss loss = gspo::loss_of(log_probs, request.value("old_log_probs", log_probs), advantages);

  // In two calls, with sampling between them, which must leave the sum alone.
  const zrun::TokenValues& slopes = loss.derivatives;
  model.backward({sequences.begin(), sequences.begin() + 3}, {slopes.begin(), slopes.begin() + 3});
  const Json responses = generate(model, request);
  model.backward({sequences.begin() + 3, sequences.end()}, {slopes.begin() + 3, slopes.end()});
  const double norm = model.optimizer().step({.learning_rate = 0, .beta1 = 0}).gradient_norm;
  return {{"responses", responses},
          {"log_probs", log_probs},
          {"advantages", advantages},
          {"loss", loss.value},
          {"gradient_norm", norm},
          {"checkpoint", model.optimizer().save(request.at("output").get<std::string>()).string()}};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  try {
    zrun::Job job;
    Json answers;
    for (const Json& request : Json::parse(std::ifstream(argv[1]))) answers.push_back(answer(job, request));
    if (job.rank() == 0) std::cout << answers.dump() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
