#include "runtime/train/evaluation/sample_set.h"

#include "runtime/train/objectives/cross_entropy.h"

namespace zrun {

SampleSet validation_set(const RunSetup& setup) {
  const int64_t micro_batch_size = setup.plan().micro_batch_size();
  if (const std::optional<Corpus>& test = setup.test_corpus) {
    return {*test, test->size(), micro_batch_size, [](int64_t position) { return position; }};
  }
  return {setup.corpus, setup.order.validation_samples(), micro_batch_size,
          [&setup](int64_t position) { return setup.order.validation_sample(position); }};
}

SampleSet training_set(const RunSetup& setup) {
  return {setup.corpus, setup.order.training_samples(), setup.plan().micro_batch_size(),
          [&setup](int64_t position) { return setup.order.training_sample(0, position); }};
}

MeanLoss measure_loss(const SampleSet& samples, Session& session, Feedback& feedback) {
  double loss_sum = 0;
  int64_t targets = 0;
  for_each_chunk({0, samples.size}, session.pass_capacity() * samples.micro_batch_size, [&](Range positions) {
    if (positions.begin > 0) {
      feedback.progress.show_share("evaluating",
                                   static_cast<double>(positions.begin) / static_cast<double>(samples.size));
    }
    const Batch batch = samples.batch(positions);
    const CrossEntropy objective(batch);
    // One running sum, because how the micro-batches fall into passes depends on the number of ranks.
    for (const float loss : session.forward(objective, {0, batch.micro_batches()})) loss_sum += loss;
    targets += objective.tokens().targets;
  });
  return {loss_sum / static_cast<double>(targets), targets};
}

}  // namespace zrun
