// A program with an MPI and signal handlers of its own, which the library must leave as they are.

#include <mpi.h>
#include <zrun/optimizer.h>

#include <array>
#include <csignal>
#include <iostream>

namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < SIGRTMIN; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

int sum_with_own_mpi(int value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  return value;
}

void train(const char* folder) {
  zrun::Job job;
  zrun::Optimizer optimizer(job, {{{"weight", {}}}});
  float value = 1;
  const std::array values{zrun::Values{&value, 1}};
  if (!optimizer.resume(folder)) optimizer.set_weights(0, values);
  optimizer.add_gradients(0, values);
  require(sum_with_own_mpi(1) == job.ranks(), "the program's collective beside the library's");
  require(optimizer.step({.learning_rate = 0.1}).gradient_norm == job.ranks(), "the sum of the gradients");
  optimizer.save(folder);
}

template <class Call>
std::string error_of(const Call& call) {
  try {
    call();
  } catch (const zrun::Error& error) {
    return error.what();
  }
  return "no error";
}

std::string give_up_on_one_rank() {
  zrun::Job job;
  job.exchange("");
  MPI_Barrier(MPI_COMM_WORLD);
  if (job.rank() == 1) job.abort();
  return error_of([&] { job.exchange(""); });
}

}  // namespace

int main(int argc, char** argv) {
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  const auto handlers = signal_handlers();
  train(argv[1]);
  train(argv[1]);
  const std::string after_abort = give_up_on_one_rank();
  require(signal_handlers() == handlers, "the same signal handlers");
  require(sum_with_own_mpi(1) > 1, "a running MPI");
  MPI_Finalize();
  std::cout << after_abort + "\n" + error_of([] { const zrun::Job late; }) + "\n";
}
