// A two-layer network with its own backward pass learns sin(3x). zrun shards, updates and saves it.
//
//   mpirun -np 3 own_model FOLDER STEPS [STAGE]
//
// Run it again with more steps, on any number of ranks, and it resumes from its last checkpoint.

#include <zrun/optimizer.h>

#include <array>
#include <cmath>
#include <iostream>
#include <random>

namespace {

constexpr int hidden_size = 64;
constexpr int batch_size = 60;
constexpr int hidden_unit = 0;
constexpr int output_unit = 1;

using Vector = std::vector<float>;

zrun::Values values_of(const Vector& vector) { return {vector.data(), std::ssize(vector)}; }

const float* floats(const zrun::Values& values) { return static_cast<const float*>(values.data); }

void draw_weights(zrun::Optimizer& optimizer) {
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed): a run is meant to repeat.
  const auto draw = [&](int count, float deviation) {
    Vector values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
    return values;
  };
  const Vector slopes = draw(hidden_size, 2);
  const Vector offsets = draw(hidden_size, 1);
  const Vector mix = draw(hidden_size, 0.1F);
  optimizer.set_weights(hidden_unit, std::array{values_of(slopes), values_of(offsets)});
  optimizer.set_weights(output_unit, std::array{values_of(mix)});
}

// y = sum of mix * tanh(slopes * x + offsets). Returns this rank's part of the batch's mean squared error.
double add_gradients(zrun::Optimizer& optimizer, const Vector& inputs) {
  // In stage 3, a unit's weights are valid only until the next call of weights().
  const std::vector<zrun::Values> first = optimizer.weights(hidden_unit);
  std::vector<Vector> hidden(inputs.size(), Vector(hidden_size));
  for (size_t sample = 0; sample < inputs.size(); ++sample) {
    for (int i = 0; i < hidden_size; ++i) {
      hidden[sample][i] = std::tanh((floats(first[0])[i] * inputs[sample]) + floats(first[1])[i]);
    }
  }

  const float* mix = floats(optimizer.weights(output_unit)[0]);
  Vector d_mix(hidden_size);
  Vector d_slopes(hidden_size);
  Vector d_offsets(hidden_size);
  double loss = 0;
  for (size_t sample = 0; sample < inputs.size(); ++sample) {
    float error = -std::sin(3 * inputs[sample]);
    for (int i = 0; i < hidden_size; ++i) error += mix[i] * hidden[sample][i];
    loss += error * error / batch_size;
    const float d_output = 2 * error / batch_size;
    for (int i = 0; i < hidden_size; ++i) {
      const float d_sum = d_output * mix[i] * (1 - (hidden[sample][i] * hidden[sample][i]));
      d_mix[i] += d_output * hidden[sample][i];
      d_slopes[i] += d_sum * inputs[sample];
      d_offsets[i] += d_sum;
    }
  }
  optimizer.add_gradients(output_unit, std::array{values_of(d_mix)});
  optimizer.add_gradients(hidden_unit, std::array{values_of(d_slopes), values_of(d_offsets)});
  return loss;
}

// Every rank draws the whole batch from the step's number, so a resume sees the same data.
Vector inputs_for(int64_t step, const zrun::Job& job) {
  std::mt19937_64 generator(step);
  Vector own;
  for (int sample = 0; sample < batch_size; ++sample) {
    const float input = std::uniform_real_distribution<float>(-1, 1)(generator);
    if (sample % job.ranks() == job.rank()) own.push_back(input);
  }
  return own;
}

void train(const std::string& folder, int64_t steps, int stage) {
  zrun::Job job({.notify = [](const std::string& line) { std::cerr << line << '\n'; }});
  const std::vector<zrun::UnitShapes> units{
      {{"hidden.weight", {hidden_size, 1}}, {"hidden.bias", {hidden_size}}},
      {{"output.weight", {1, hidden_size}}}};
  zrun::Optimizer optimizer(job, units, {.stage = stage});
  if (!optimizer.resume(folder)) draw_weights(optimizer);

  while (optimizer.steps() < steps) {
    const double own_loss = add_gradients(optimizer, inputs_for(optimizer.steps(), job));
    optimizer.step({.learning_rate = 0.01}, 1.0);
    if (optimizer.steps() % 50 != 0 && optimizer.steps() < steps) continue;

    double loss = 0;
    for (const std::string& part : job.exchange(std::to_string(own_loss))) loss += std::stod(part);
    if (job.rank() == 0) std::cout << "step " << optimizer.steps() << " loss " << loss << '\n';
    optimizer.save(folder, {.keep = 2});
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.size() < 2) {
      throw zrun::Error(zrun::ExitStatus::bad_input, "usage: own_model FOLDER STEPS [STAGE]");
    }
    train(words[0], std::stoll(words[1]), words.size() > 2 ? std::stoi(words[2]) : 2);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
