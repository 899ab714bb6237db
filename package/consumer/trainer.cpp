// usage: trainer FOLDER ORG/REPO
// Each rank pulls one weight towards its own number, so the weight ends at their mean. Then it is uploaded.
#include <zrun/optimizer.h>
#include <zrun/upload.h>

#include <cstdio>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  zrun::Job job;
  zrun::Optimizer optimizer(job, {{{.name = "weight", .shape = {1}}}});
  const auto weight = [&] { return *static_cast<const float*>(optimizer.weights(0).front().data); };
  float value = -1;
  const std::vector<zrun::Values> values{{.data = &value, .count = 1}};
  optimizer.set_weights(0, values);
  for (int step = 0; step < 150; ++step) {
    value = weight() - static_cast<float>(job.rank());
    optimizer.add_gradients(0, values);
    optimizer.step({.learning_rate = 0.1, .weight_decay = 0});
  }
  const float trained = weight();
  const std::filesystem::path checkpoint = optimizer.save(argv[1]);
  if (job.rank() > 0) return 0;
  zrun::upload(checkpoint, argv[2]);
  std::printf("%.3f\n", trained);
}
