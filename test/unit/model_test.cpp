// The library's Model, on ranks that are threads. test_gspo.py compares it with PyTorch.

#include <set>

#include "runtime/session/shared_lists.h"
#include "test/support/checks.h"
#include "test/support/model_runs.h"
#include "test/support/ranks.h"

namespace zrun::test::models {
namespace {

constexpr int32_t vocabulary = 97;  // Of the tiny Mistral, whose window is 7.

template <class Work>
auto on_one_model(const ModelOptions& options, const Work& work) {
  return on_models(1, tiny_model("mistral"), options, [&](Model& model, Job&) { return work(model); })
      .front();
}

// A fifth of the tokens, so that responses end at many lengths.
SampleOptions stopping_early() {
  Tokens stop_tokens(vocabulary / 5);
  std::iota(stop_tokens.begin(), stop_tokens.end(), 0);
  return {.max_new_tokens = 8, .stop_tokens = stop_tokens};
}

std::vector<Tokens> responses_of(const std::vector<Sequence>& sequences) {
  std::vector<Tokens> responses(sequences.size());
  std::ranges::transform(sequences, responses.begin(), &Sequence::response);
  return responses;
}

ModelHistory history_of(int ranks, const OptimizerOptions& optimizer, bool gradient_checkpointing = false) {
  const ModelOptions options{optimizer, 20, 1, 4, gradient_checkpointing};
  const auto histories = on_models(ranks, tiny_model("mistral"), options, [](Model& model, Job&) {
    ModelHistory history;
    for (int step = 0; step < 3; ++step) history.add_step(model, paired_prompts(7), stopping_early());
    return history;
  });
  CHECK(std::ranges::count(histories, histories.front()) == ranks);
  return histories.front();
}

TEST_CASE("sampling and learning give the same bits on any number of ranks in stages 2 and 3", "[model]") {
  OptimizerOptions options{.seed = 5};
  if (GENERATE(false, true)) options = {.weights = Precision::bf16, .state = StatePrecision::bf16};
  const ModelHistory want = history_of(1, options);
  std::set<size_t> lengths;
  for (const Tokens& response : want.responses) lengths.insert(response.size());
  CHECK(lengths.size() > 5);

  CHECK(history_of(3, options, true) == want);
  options.stage = 3;
  CHECK(history_of(5, options) == want);
  options.threads = 2;
  CHECK(history_of(2, options) == want);
  options.seed += 1;
  CHECK(history_of(1, options).responses != want.responses);
}

TEST_CASE("stages 0 and 1 differ from the others by rounding alone", "[model]") {
  const ModelHistory want = history_of(1, {});
  const ModelHistory got = history_of(3, {.stage = GENERATE(0, 1)});
  REQUIRE(got.responses == want.responses);
  CHECK(got.largest_gap(want) < 1e-4);
  CHECK_THAT(got.gradient_norms.back(), WithinRel(want.gradient_norms.back(), 1e-5));
}

TEST_CASE("a call may have more micro-batches than a pass holds, and empty responses", "[model]") {
  const std::vector<Sequence> few{{{5}, {6}}, {{7}, {}}, {{8}, {9}}, {{10}, {11}}};
  std::vector<Sequence> many;
  for (int i = 0; i < 100; ++i) many.insert(many.end(), few.begin(), few.end());
  const auto [values, norms] = on_one_model({.sequence_len = 2}, [&](Model& model) {
    std::vector<double> found;
    for (const std::vector<Sequence>& sequences : {few, many, {}}) {
      model.backward(sequences, model.log_probs(sequences));
      found.push_back(model.optimizer().gradient_norm());
      model.optimizer().discard_gradients();
    }
    return std::pair(model.log_probs(many), found);
  });
  CHECK(values[1].empty());
  for (size_t i = 0; i < values.size(); ++i) CHECK(values[i] == values[i % few.size()]);
  CHECK_THAT(norms[1], WithinRel(100 * norms[0], 1e-5));
  CHECK(norms[2] == 0);
}

TEST_CASE("a head that takes its rows in several chunks gives the same results", "[model]") {
  const ScratchFolder folder;  // Its chunks have 128 rows.
  folder.write("config.json", R"({"model_type": "llama", "vocab_size": 70001, "hidden_size": 8,
      "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 1})");
  const auto history_with = [&](int64_t batch_size) {
    const ModelOptions options{{}, 14, batch_size, batch_size, false, true};
    return on_models(1, folder.path(), options,
                     [](Model& model, Job&) {
                       ModelHistory history;
                       history.add_step(model, paired_prompts(70), {.max_new_tokens = 1, .top_k = 3});
                       return history;
                     })
        .front();
  };
  const ModelHistory want = history_with(20);
  const ModelHistory got = history_with(140);
  REQUIRE(got.responses == want.responses);
  CHECK_THAT(got.gradient_norms[0], WithinRel(want.gradient_norms[0], 1e-5));
  CHECK(got.largest_gap(want) < 1e-4);
}

// By sorting, as transformers does it.
std::vector<double> filtered(const TokenValues& log_probs, const SampleOptions& options) {
  std::vector<double> shares;
  for (const std::vector<float>& own : log_probs) {
    shares.push_back(std::exp(own.back() / options.temperature));
  }
  const auto keep_from = [&](double least) {
    for (double& share : shares) share = share < least ? 0 : share;
    const double total = std::reduce(shares.begin(), shares.end());
    for (double& share : shares) share /= total;
    std::vector<double> sorted = shares;
    std::ranges::sort(sorted, std::greater{});
    return sorted;
  };
  std::vector<double> sorted = keep_from(0);
  if (options.top_k > 0) sorted = keep_from(sorted[options.top_k - 1]);
  size_t kept = 0;
  for (double sum = 0; sum < options.top_p && kept < sorted.size(); ++kept) sum += sorted[kept];
  keep_from(sorted[kept - 1]);
  return shares;
}

// Pearson's statistic, in standard deviations above its mean. A token that cannot come makes it infinite.
double surprise_at(const Tokens& drawn, const std::vector<double>& shares) {
  std::vector<double> counts(vocabulary);
  for (const int32_t token : drawn) ++counts.at(token);
  double statistic = 0;
  for (int32_t token = 0; token < vocabulary; ++token) {
    const double expected = shares[token] * static_cast<double>(drawn.size());
    if (expected + counts[token] > 0) statistic += std::pow(counts[token] - expected, 2) / expected;
  }
  const auto freedom = static_cast<double>(vocabulary - std::ranges::count(shares, 0.0) - 1);
  return (statistic - freedom) / std::sqrt(2 * freedom);
}

TEST_CASE("tokens come as often as their probabilities say, whatever came before", "[model]") {
  SampleOptions options = GENERATE(SampleOptions{}, SampleOptions{.temperature = 0.7, .top_k = 10},
                                   SampleOptions{.temperature = 1.5, .top_k = 60, .top_p = 0.6});
  options.max_new_tokens = 2;
  options.stop_tokens = Tokens{};
  const Tokens prompt{4, 8, 15, 16, 23, 42, 7};
  const auto [first, second, uniform] = on_one_model({{}, 9, 1, 1000}, [&](Model& model) {
    const auto shares_after = [&](const Tokens& start) {
      std::vector<Sequence> endings(vocabulary, {prompt, start});
      for (int32_t token = 0; token < vocabulary; ++token) endings[token].response.push_back(token);
      return filtered(model.log_probs(endings), options);
    };
    const std::vector<double> shares = shares_after({});
    const auto likeliest = static_cast<int32_t>(std::ranges::max_element(shares) - shares.begin());
    Tokens firsts;
    Tokens seconds;
    for (const auto& [same_prompt, response] : model.sample(std::vector(20'000, prompt), options)) {
      firsts.push_back(response[0]);
      if (response[0] == likeliest) seconds.push_back(response[1]);
    }
    return std::array{surprise_at(firsts, shares), surprise_at(seconds, shares_after({likeliest})),
                      surprise_at(firsts, std::vector(vocabulary, 1.0 / vocabulary))};
  });
  CHECK(first < 4);
  CHECK(second < 4);
  CHECK(uniform > 40);
}

TEST_CASE("calls draw afresh, and a resumed run draws as one that did not stop", "[model]") {
  const ScratchFolder folder;
  const std::vector<Tokens> prompts = paired_prompts(3);
  const SampleOptions options{.max_new_tokens = 8};
  const ModelOptions sizes{.sequence_len = 20, .sampling_batch_size = 2};
  const auto two_steps = [&](Model& model) {
    ModelHistory history;
    for (int step = 0; step < 2; ++step) history.add_step(model, prompts, options);
    return history;
  };
  const auto [before, want] = on_one_model(sizes, [&](Model& model) {
    two_steps(model);
    model.optimizer().save(folder.path());
    std::vector<Tokens> responses = responses_of(model.sample(prompts, options));
    model.optimizer().save(folder.path());
    model.sample(prompts, {.max_new_tokens = 2, .temperature = 0});
    return std::pair(responses, two_steps(model));
  });
  std::set distinct(before.begin(), before.end());
  distinct.insert(want.responses.begin(), want.responses.end());
  CHECK(distinct.size() == 3 * prompts.size());

  const auto resumed = on_models(2, tiny_model("mistral"), sizes, [&](Model& model, Job&) {
    model.optimizer().resume(folder.path());
    return two_steps(model);
  });
  CHECK(resumed.front() == want);
}

template <class Action>
std::string failure_of(ExitStatus status, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.status() == status ? error.what() : "(another status)";
  }
  return "(accepted)";
}

using Refusals = std::vector<std::pair<std::string, std::string>>;  // A message, and what it must hold.

Refusals try_bad_calls(Model& model, int rank) {
  const float not_a_number = std::numeric_limits<float>::quiet_NaN();
  const std::vector<Sequence> good{{{1, 2}, {3}}, {{4}, {5, 6}}};
  Refusals refusals;
  const auto backward = [&](const char* part, const std::vector<Sequence>& given,
                            const TokenValues& weights) {
    refusals.emplace_back(failure_of(ExitStatus::bad_input, [&] { model.backward(given, weights); }), part);
  };
  const auto log_probs = [&](const char* part, const std::vector<Sequence>& given) {
    refusals.emplace_back(failure_of(ExitStatus::bad_input, [&] { model.log_probs(given); }), part);
  };
  const auto sample = [&](const char* part, const Tokens& prompt, const SampleOptions& options) {
    refusals.emplace_back(failure_of(ExitStatus::bad_input, [&] { model.sample({prompt}, options); }), part);
  };
  log_probs("prompt 1 is empty", {good[0], {{}, {1}}});
  log_probs("response 0 holds the token 97, but the model's go from 0 to 96", {{{1}, {vocabulary}}});
  log_probs("rank 1 on ", {{{-rank}, {1}}});
  log_probs("sequence 0 has 21 tokens, and sequence_len is 20", {{Tokens(20), {1}}});
  log_probs("rank 1 did not call log_probs with the arguments of rank 0", {good[rank]});
  backward("2 sequences, but weights for 1", good, {{1}});
  backward("response 1 has 2 tokens, but 3 weights", good, {{1}, {1, 1, 1}});
  backward("weight 1 of response 1 is nan", good, {{1}, {1, not_a_number}});
  backward("rank 1 did not call backward", good, {{1}, {1, static_cast<float>(rank)}});
  sample("prompt 0 is empty", {}, {4});
  sample("prompt 0 holds the token -1", {-1}, {4});
  sample("prompt 0 has 2 tokens and max_new_tokens is 19, but sequence_len is 20", {1, 2}, {19});
  sample("max_new_tokens must be at least 1", {1}, {0});
  sample("temperature must be finite", {1}, {4, not_a_number});
  sample("top_k is a number", {1}, {4, 1, -1});
  sample("top_p must be above 0", {1}, {4, 1, 0, 0});
  sample("stop_tokens holds the token 97", {1}, {4, 1, 0, 1, Tokens{vocabulary}});
  sample("rank 1 did not call sample", {1}, {4 + rank});
  refusals.emplace_back(failure_of(ExitStatus::bad_input, [&] { model.encode("a"); }),
                        "tokenizer.json is missing");
  refusals.emplace_back(failure_of(ExitStatus::bad_input, [&] { model.encode("a\xff"); }),
                        "not UTF-8 at byte 1");
  return refusals;
}

TEST_CASE("a model refuses bad arguments on every rank, and nothing changes", "[model]") {
  const auto run = [](bool errs) {
    const ModelOptions options{.optimizer = {.stage = 3}, .sequence_len = 20};
    return on_models(2, tiny_model("mistral"), options, [&](Model& model, Job& job) {
      model.backward({{{1}, {2}}}, {{1}});
      const Refusals refusals = errs ? try_bad_calls(model, job.rank()) : Refusals{};
      ModelHistory history;
      history.add_step(model, paired_prompts(2), stopping_early());
      return std::pair(refusals, history);
    });
  };
  const ModelHistory want = run(false).front().second;
  for (const auto& [refusals, history] : run(true)) {
    for (const auto& [message, part] : refusals) CHECK_THAT(message, ContainsSubstring(part));
    CHECK(history == want);
  }
}

TEST_CASE("a model refuses options that cannot work, and weights that have diverged", "[model]") {
  const auto refusal = [](const Path& folder, const ModelOptions& options) {
    const auto sample = [](Model& model, Job&) { return model.sample({{1}}).size(); };
    return failure_of(ExitStatus::bad_input, [&] { on_models(1, folder, options, sample); });
  };
  const Path folder = tiny_model("mistral");
  CHECK_THAT(refusal(folder, {.sequence_len = 1}), ContainsSubstring("sequence_len is from 2"));
  CHECK_THAT(refusal(folder, {.micro_batch_size = 0}), ContainsSubstring("micro_batch_size is from 1"));
  CHECK_THAT(refusal(folder, {.sampling_batch_size = gibi}),
             ContainsSubstring("sampling_batch_size is from"));
  CHECK_THAT(refusal(folder, {.sampling_batch_size = 0}), ContainsSubstring("no KV cache"));
  CHECK_THAT(refusal(folder / "config.json", {}), ContainsSubstring("is not a folder"));

  const auto failures = on_models(2, folder, {}, [](Model& model, Job&) {
    std::vector<float> embedding(model.optimizer().weights(0).front().count, std::nanf(""));
    model.optimizer().set_weights(0, std::array{Values{embedding.data(), std::ssize(embedding)}});
    return failure_of(ExitStatus::failed, [&] { model.sample({{1}}); });
  });
  for (const std::string& failure : failures) CHECK_THAT(failure, ContainsSubstring("are not finite"));
}

TEST_CASE("a model's tokenizer gives back the text that it was given", "[model]") {
  const std::string text = "Größe: 3 µm<|endoftext|>";
  const ModelOptions options{.sequence_len = 2, .reinit_weights = true};
  const auto [tokens, decoded] =
      on_models(1, source_path("examples/tiny-llama"), options, [&](Model& model, Job&) {
        return std::pair(model.encode(text), model.decode(model.encode(text)));
      }).front();
  CHECK(tokens.back() == 0);
  CHECK(decoded == text);
}

TEST_CASE("lists of any size reach every rank", "[model]") {
  const std::vector<std::vector<char>> want{
      std::vector(5 * mebi, 'a'), {'b'}, {}, std::vector(2 * mebi, 'c')};
  const auto arrived = on_ranks(2, [&](Communicator& ranks) {
    std::vector<std::vector<char>> lists(want.size());
    for (size_t index = ranks.rank(); index < want.size(); index += 2) lists[index] = want[index];
    share_lists(lists, ranks);
    return lists == want;
  });
  CHECK(arrived == std::vector{true, true});
}

}  // namespace
}  // namespace zrun::test::models
