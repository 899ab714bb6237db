#include "cli/inference/inference.h"

#include <fmt/ranges.h>

#include "checkpoint/model_files.h"
#include "cli/inference/prompt_encoder.h"
#include "cli/inference/prompt_input.h"
#include "comm/every_rank.h"
#include "core/random.h"
#include "data/tokenizer/detokenizer.h"
#include "runtime/session/inputs/tokenizer_companions.h"
#include "runtime/session/planning/fitting.h"
#include "runtime/session/shared_lists.h"

namespace zrun {
namespace {

using TokenIds = std::vector<int32_t>;
using WriteText = std::function<void(std::string_view)>;

// Like printable(), but tabs stay, because generated code needs them.
std::string printable_with_tabs(std::string_view text) {
  std::string result;
  for (size_t tab = text.find('\t'); tab != std::string_view::npos; tab = text.find('\t')) {
    result += printable(text.substr(0, tab)) + '\t';
    text.remove_prefix(tab + 1);
  }
  return result + printable(text);
}

// Rank 0's side of generation: it turns the user's text into prompts, and responses into text.
class TextInterface {
 public:
  TextInterface(const DataSection& data, const GenerateOptions& options, const BaseModel& model,
                const TokenizerFolder& folder, Notify notify, WriteText write)
      : options_(options),
        vocabulary_(model.spec.vocabulary),
        notify_(std::move(notify)),
        write_(std::move(write)),
        stop_tokens_(stop_token_ids(folder)),
        definition_(folder),
        files_(TokenizerFiles::of(definition_)),
        format_(data, wish(), folder, definition_, files_),
        detokenizer_(files_),
        prompts_(options.prompts),
        reads_lines_(prompts_.empty() && (options.is_chat || is_input_a_terminal())),
        remembers_(options.is_chat || (reads_lines_ && !format_.is_plain_text())),
        dialogue_{options.system} {
    for (const std::string& prompt : prompts_) require_utf8_prompt(prompt, "--prompt");
    require_utf8_prompt(options.system.value_or(""), "--system");
    if (prompts_.empty() && !reads_lines_) prompts_ = {read_whole_prompt()};
  }

  // The context that the KV cache should hold, of at most `limit` tokens. Refuses a prompt that cannot fit.
  int64_t plan_context(int64_t sequence_len, int64_t limit) {
    constexpr int64_t usual_chat_tokens = 4096;
    context_ = limit;
    int64_t wanted = reads_lines_ || remembers_ ? std::max(sequence_len, usual_chat_tokens) : 2;
    wanted = std::max(wanted, reads_lines_ ? 2 * options_.max_new_tokens : 0);
    for (const std::string& prompt : prompts_) {
      const TokenIds tokens = format_.encode({options_.system, {prompt}});
      require_usable(tokens);
      wanted = std::max(wanted, std::ssize(tokens) + options_.max_new_tokens);
    }
    return context_ = std::min(wanted, limit);
  }

  // Empty once the prompts have run out.
  TokenIds next_prompt() {
    std::optional<std::string> text;
    if (reads_lines_) text = read_prompt_line();
    if (next_ < prompts_.size()) text = prompts_[next_++];
    if (!text) return {};
    std::vector<std::string>& turns = dialogue_.turns;
    if (!remembers_) turns.clear();
    turns.push_back(std::move(*text));
    prompt_ = format_.encode(dialogue_);
    const int64_t room = context_ - std::clamp<int64_t>(context_ / 4, 1, options_.max_new_tokens);
    if (std::ssize(prompt_) > room && turns.size() > 1) {
      notify_(note("the chat no longer fits into {}, so its oldest turns are left out",
                   format_count(context_, "token")));
    }
    while (std::ssize(prompt_) > room && turns.size() > 1) {
      turns.erase(turns.begin(), turns.begin() + 2);
      prompt_ = format_.encode(dialogue_);
    }
    require_usable(prompt_);
    shown_bytes_ = 0;
    return prompt_;
  }

  void show_so_far(const TokenIds& response) {
    if (options_.as_json) return;
    show(detokenizer_.decode_settled(without_stop_token(response), format_.is_plain_text()));
  }

  void finish(const TokenIds& response) {
    const std::span<const int32_t> said = without_stop_token(response);
    const bool has_stopped = said.size() < response.size();
    const std::string text = detokenizer_.decode(said, format_.is_plain_text());
    dialogue_.turns.push_back(text);
    if (options_.as_json) {
      const OrderedJson line{{"text", text},
                             {"finish_reason", has_stopped ? "stop" : "length"},
                             {"prompt_token_ids", prompt_},
                             {"token_ids", response}};
      return write_(line.dump(-1, ' ', true) + "\n");
    }
    show(text + "\n");
    if (has_stopped) return;
    notify_(note("the response was cut off after {}; raise {}", format_count(std::ssize(response), "token"),
                 std::ssize(response) == options_.max_new_tokens ? "--max-new-tokens" : "sequence_len"));
  }

 private:
  PromptEncoder::Wish wish() const {
    if (options_.is_raw) return PromptEncoder::Wish::plain_text;
    return options_.is_chat || options_.system ? PromptEncoder::Wish::dialogue
                                               : PromptEncoder::Wish::as_trained;
  }

  std::span<const int32_t> without_stop_token(const TokenIds& response) const {
    const bool has_stopped = std::ranges::count(stop_tokens_, response.back()) > 0;
    return std::span(response).first(response.size() - (has_stopped ? 1 : 0));
  }

  void require_usable(const TokenIds& prompt) const {
    if (prompt.empty()) throw InputError("the prompt has no tokens; give some text to continue");
    if (std::ssize(prompt) >= context_) {
      throw InputError(
          "the prompt has {}, which leaves no room in a context of {}; shorten it, or raise sequence_len",
          format_count(std::ssize(prompt), "token"), format_count(context_));
    }
    if (const int32_t largest = std::ranges::max(prompt); largest >= vocabulary_) {
      throw InputError(
          "the prompt has the token {}, but the model has embeddings for only {}; check that the "
          "tokenizer belongs to the model",
          largest, format_count(vocabulary_, "token"));
    }
  }

  void show(std::string_view text) {
    if (text.size() > shown_bytes_) {
      write_(printable_with_tabs(text.substr(std::exchange(shown_bytes_, text.size()))));
    }
  }

  const GenerateOptions& options_;
  int64_t vocabulary_;
  Notify notify_;
  WriteText write_;
  TokenIds stop_tokens_;
  TokenizerDefinition definition_;
  TokenizerFiles files_;
  PromptEncoder format_;
  Detokenizer detokenizer_;
  std::vector<std::string> prompts_;
  bool reads_lines_;
  bool remembers_;
  Dialogue dialogue_;
  size_t next_ = 0;
  int64_t context_ = 0;
  TokenIds prompt_;
  size_t shown_bytes_ = 0;
};

class Generator {
 public:
  Generator(const GenerateOptions& options, LaunchedRank& rank)
      : options_(options), rank_(rank), job_(rank.job()), feedback_(rank.feedback()) {}

  void run(Config config, const WriteText& write) {
    const ModelOrigin origin = ModelOrigin::find(config.model.base_model, job_, feedback_);
    on_every_rank(job_, [&] {
      model_ = std::make_unique<TunedModel>(describe_tuned_model(config, origin.folder(), feedback_.notify));
    });
    TunedModel& model = *model_;
    const int64_t context = open_interface(config.data, model, write);
    config.data.sequence_len = context;
    config.data.sample_packing = false;
    config.batch = {};
    config.generation.enabled = true;
    open_session(config, origin, model);
    for (uint64_t turn = 0;; ++turn) {
      std::vector<TokenIds> prompts(1);
      on_first_rank(job_, [&] { prompts.front() = interface_->next_prompt(); });
      share_lists(prompts, job_);
      if (prompts.front().empty()) return;
      respond(prompts, context, random_key(config.seed, RandomPurpose::sampling, static_cast<int64_t>(turn)));
    }
  }

 private:
  // Returns the length of the context.
  int64_t open_interface(const DataSection& data, const TunedModel& model, const WriteText& write) {
    int64_t context = 0;
    on_every_rank(job_, [&] {
      const SmallFiles files = prompting_files(model);
      const TokenizerFolder folder{model.folder, &files};
      stop_tokens_ = stop_token_ids(folder);
      if (job_.rank() != 0) return;
      if (const Json penalty = folder.object(generation_config_name).value("repetition_penalty", Json());
          penalty.is_number() && penalty != 1) {
        feedback_.notify(note("zrun does not apply the repetition_penalty of {} in {}", penalty.dump(),
                              generation_config_name));
      }
      const Json model_config = folder.object(config_name);
      const int64_t positions = JsonFields(model_config, folder.origin(config_name))
                                    .integer_or("max_position_embeddings", 1, gibi, data.sequence_len);
      interface_ = std::make_unique<TextInterface>(data, options_, model, folder, feedback_.notify, write);
      context = interface_->plan_context(data.sequence_len,
                                         std::clamp(positions, data.sequence_len, max_micro_batch_tokens));
    });
    return largest_of_all_ranks(job_, context);
  }

  void open_session(const Config& config, const ModelOrigin& origin, TunedModel& model) {
    require_same_arguments(
        "zrun generate",
        fmt::format("{} {} {} {} {}", config.sharding.zero_stage, config.model.bf16, config.adapter.enabled,
                    config.adapter.model_dir.has_value(), model.parameters.layout.parameter_count()),
        job_);
    const std::optional<int> gpu = choose_gpu(config.hardware.device, job_, feedback_.notify);
    const RunShape shape{&model, config, job_.ranks(), gpu ? DeviceKind::cuda : DeviceKind::cpu,
                         find_hosts(job_)};
    Hardware& hardware = rank_.start_hardware(shape.hardware_options(), gpu);
    const Capacity capacity = measure_capacity(shape, gpu, job_);
    const auto check_fit = [&] {
      on_first_rank(job_, [&] { require_fit(shape, capacity, feedback_.notify); });
    };
    check_fit();
    const WeightSource source = open_weight_source(config, {}, origin, model, job_, feedback_);
    if (model.was_untied) check_fit();
    hardware.map_shared_memory(shape.footprint().arena.total_shared_bytes());
    on_every_rank(job_,
                  [&] { session_ = std::make_unique<Session>(hardware, model, shape.replica_options()); });
    session_->open(source);
    feedback_.progress.clear();
  }

  // Rank 0 computes the response. In stage 3, the others lend it their weights.
  void respond(const std::vector<TokenIds>& prompts, int64_t context, uint64_t key) {
    const double temperature = options_.temperature.value_or(options_.top_k || options_.top_p ? 1 : 0);
    const int64_t new_tokens = std::min(options_.max_new_tokens, context - std::ssize(prompts.front()));
    const TokenIds response =
        session_
            ->sample(
                {.prompts = prompts,
                 .settings = {context, new_tokens, stop_tokens_,
                              temperature > 0 ? std::optional(key) : std::nullopt},
                 .filter = token_filter(temperature, options_.top_k.value_or(0), options_.top_p.value_or(1)),
                 .on_tokens =
                     [&](const std::vector<TokenIds>& so_far) { interface_->show_so_far(so_far.front()); }})
            .front();
    session_->engine().finish();
    if (response.back() < 0) {
      throw SharedError(ExitStatus::failed,
                        "the logits are not finite, so the weights have diverged; try an earlier checkpoint");
    }
    on_first_rank(job_, [&] { interface_->finish(response); });
  }

  const GenerateOptions& options_;
  LaunchedRank& rank_;
  JobControl& job_;
  Feedback& feedback_;
  std::unique_ptr<TunedModel> model_;
  TokenIds stop_tokens_;
  std::unique_ptr<TextInterface> interface_;  // Only rank 0 has one.
  std::unique_ptr<Session> session_;
};

}  // namespace

void generate(const Config& config, const ModelChoice& choice, const GenerateOptions& options,
              JobControl& job, const Console& console, const std::function<void(std::string_view)>& write) {
  LaunchedRank rank(config, job, console);
  Generator generator(options, rank);
  rank.run([&] { generator.run(config_for_inference(config, choice, rank), write); });
}

}  // namespace zrun
