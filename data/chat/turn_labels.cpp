#include "data/chat/turn_labels.h"

#include "core/text.h"
#include "data/chat/token_offsets.h"
#include "data/chat/turn_finder.h"

namespace zrun {
namespace {

class TurnLabeller {
 public:
  TurnLabeller(const Conversation& conversation, const RenderedChat& rendered, const StopTokens& stops,
               int64_t longest_row, Tokenizer& tokenizer, EncodedRow& row)
      : conversation_(conversation),
        rendered_(rendered),
        stops_(stops),
        longest_row_(longest_row),
        tokenizer_(tokenizer),
        row_(row),
        finder_(conversation, rendered),
        offsets_(rendered.text(), row.tokens, tokenizer),
        has_markers_(conversation.chat_template->jinja().has_generation_blocks()) {}

  void run() {
    if (has_markers_) follow_markers();
    const bool trains_all_ends =
        stops_.train_on_eos == TrainedEnds::all || stops_.train_on_eot == TrainedEnds::all;
    for (size_t message = 0; message < conversation_.turns.size(); ++message) {
      const Turn& turn = conversation_.turns[message];
      if (!turn.is_trained && !trains_all_ends) continue;
      const std::vector<Segment> segments = finder_.segments_of(message);
      for (const Segment& segment : segments) {
        if (std::ssize(row_.tokens) > longest_row_ && offsets_.token_at(segment.room.begin) >= longest_row_) {
          continue;
        }
        if (turn.is_answer && turn.is_trained) {
          label_answer(segment, &segment == segments.data());
        } else {
          label_other_turn(segment, turn.is_trained);
        }
      }
    }
    for (const auto& [is_eos, place] : last_stops_) set({place, place + 1}, true);
  }

 private:
  using Segment = RenderedChat::Segment;
  using Kind = Finding::Kind;

  void set(Range tokens, bool trained) {
    for (int64_t at = tokens.begin; at < tokens.end; ++at) {
      row_.labels[at] = trained ? row_.tokens[at] : ignored_label;
    }
  }

  bool is_space(int64_t at) const { return trim(tokenizer_.spelling(row_.tokens[at])).empty(); }

  // A turn without text has no segment, and shares the gap between its neighbours.
  bool is_empty_turn(size_t message) const { return rendered_.segments_of(message).empty(); }

  int64_t start_of_answer(const Segment& segment) {
    const size_t message = segment.message;
    const bool shares_room =
        message > 0 && (conversation_.turns[message - 1].is_answer || is_empty_turn(message - 1));
    return shares_room ? finder_.prompt_end(segment) : segment.room.begin;
  }

  int64_t start_of_next_turn(const Segment& segment) {
    const std::vector<Turn>& turns = conversation_.turns;
    for (size_t next = segment.message + 1; next < turns.size(); ++next) {
      if (turns[next].is_answer) {
        return std::min(start_of_answer(finder_.segments_of(next).front()), segment.room.end);
      }
      if (!is_empty_turn(next)) break;
    }
    return segment.room.end;
  }

  void follow_markers() {
    for (const jinja::Piece& marked : rendered_.marked()) set(offsets_.tokens_of(marked.bytes), true);
    for (size_t message = 0; message < conversation_.turns.size(); ++message) {
      if (!conversation_.turns[message].is_answer || conversation_.turns[message].is_trained) continue;
      for (const Segment& segment : finder_.segments_of(message)) {
        set({offsets_.token_at(start_of_answer(segment)), offsets_.token_at(start_of_next_turn(segment))},
            false);
      }
    }
  }

  // The tokens between a segment's text and the next text.
  Range tokens_after(const Segment& segment) {
    int64_t end = segment.bytes.end;
    // A stop token may take the spaces before it.
    while (end > segment.bytes.begin &&
           std::isspace(static_cast<unsigned char>(rendered_.text()[end - 1])) != 0) {
      --end;
    }
    const int64_t first = segment.bytes.empty() ? offsets_.token_at(end) : offsets_.tokens_before(end);
    return {first, std::max(first, offsets_.token_at(segment.room.end))};
  }

  std::optional<int64_t> find_stop(const Segment& segment, Range after) const {
    for (int64_t at = after.begin; at < after.end; ++at) {
      if (stops_.trained_ends(row_.tokens[at])) return at;
    }
    // The message's own text may end in the stop token.
    if (!segment.bytes.empty() && after.begin > 0 && stops_.trained_ends(row_.tokens[after.begin - 1])) {
      return after.begin - 1;
    }
    return std::nullopt;
  }

  void label_stop(int64_t at, int64_t room_end, bool is_of_trained_turn) {
    const TrainedEnds ends = stops_.trained_ends(row_.tokens[at]).value_or(TrainedEnds::none);
    const bool is_eos = row_.tokens[at] == stops_.eos;
    if (ends == TrainedEnds::all || (is_of_trained_turn && ends == TrainedEnds::turn)) {
      set({at, at + 1}, true);
    } else if (is_of_trained_turn) {
      set({at, std::max(at + 1, room_end)}, false);
      if (ends == TrainedEnds::last && at < longest_row_) last_stops_[is_eos] = at;
    }
    // Some templates end a chat with the EOS token after the last turn's own.
    int64_t next = at + 1;
    while (next < room_end && is_space(next)) ++next;
    if (!is_eos && next < room_end && row_.tokens[next] == stops_.eos) {
      label_stop(next, room_end, is_of_trained_turn);
    }
  }

  void label_other_turn(const Segment& segment, bool is_trained) {
    if (is_trained) set(offsets_.tokens_of(segment.bytes), true);
    const Range after = tokens_after(segment);
    if (const std::optional<int64_t> stop = find_stop(segment, after)) {
      label_stop(*stop, after.end, is_trained);
    }
  }

  // The first token that is left to label, or nothing if the template's markers leave the answer out.
  std::optional<int64_t> first_to_label(const Segment& segment, bool is_first, Range after) {
    if (!has_markers_) {
      return offsets_.token_at(is_first && !segment.bytes.empty() ? finder_.prompt_end(segment)
                                                                  : segment.bytes.begin);
    }
    for (int64_t at = after.end; at > offsets_.token_at(segment.bytes.begin); --at) {
      if (row_.labels[at - 1] != ignored_label) return at;
    }
    return std::nullopt;
  }

  void label_answer(const Segment& segment, bool is_first) {
    const Range after = tokens_after(segment);
    const std::optional<int64_t> first = first_to_label(segment, is_first, after);
    if (segment.bytes.empty()) report(Kind::empty_answer);
    if (!first) return report(Kind::unmarked_answer);
    const std::optional<int64_t> stop = find_stop(segment, after);
    if (!stop) return label_answer_without_stop(segment, *first, after);
    set({*first, *stop}, true);
    label_stop(*stop, after.end, true);
    if (trains_ends() && offsets_.token_at(segment.bytes.begin) < longest_row_) {
      report(*stop < longest_row_ ? Kind::ended_turn : Kind::cut_turn);
    }
  }

  // The first token after an answer and what closes its calls, if no stop token shows where that is.
  int64_t end_of_answer(const Segment& segment, std::string_view closing, Range after) {
    if (segment.bytes.empty()) return after.begin;
    if (!finder_.has_calls(segment)) {
      return offsets_.tokens_before(segment.bytes.end);
    }
    std::string_view own = closing.substr(0, closing.find_last_not_of(" \t\n") + 1);
    const bool ends_as_usual = own.ends_with(usual_closing());
    if (ends_as_usual) own.remove_suffix(usual_closing().size());
    const size_t shared = shared_start(own, text_after(segment));
    const int64_t end = offsets_.tokens_before(segment.bytes.end + static_cast<int64_t>(shared));
    const bool has_own_closer = !ends_as_usual && shared == own.size() && end > after.begin &&
                                may_end_turn(row_.tokens[end - 1], segment);
    return has_own_closer ? end - 1 : end;
  }

  // Some templates write a stop token only after the last turn, and end earlier turns with another token.
  void label_answer_without_stop(const Segment& segment, int64_t first, Range after) {
    const std::string closing = finder_.closing_when_last(segment);
    int64_t closer = end_of_answer(segment, closing, after);
    if (!has_markers_) set({first, closer}, true);
    if (!trains_ends() || offsets_.token_at(segment.bytes.begin) >= longest_row_) return;

    while (closer < after.end && is_space(closer)) ++closer;
    const bool stops_when_last = !stop_spelled_in(closing).empty();
    // A token that the template would not write after a last turn opens the next one.
    const bool has_closer =
        closer < after.end && may_end_turn(row_.tokens[closer], segment) &&
        (stops_when_last || closing.find(tokenizer_.spelling(row_.tokens[closer])) != std::string::npos);
    if (has_closer && !has_markers_ && stops_.train_on_eot != TrainedEnds::last) {
      set({first, closer + 1}, true);
    }
    if (const std::string_view stop = stop_spelled_in(text_after(segment)); !stop.empty()) {
      report(Kind::spelled_out_stop, stop);
    } else if (!has_closer) {
      report(Kind::open_turn, usual_closing());
    } else if (!stops_when_last) {
      report(Kind::endless_turn, tokenizer_.spelling(row_.tokens[closer]));
    }
  }

  bool may_end_turn(int32_t token, const Segment& segment) const {
    const std::string& between_calls = conversation_.chat_template->conventions().between_calls;
    return !usual_closing().empty() && tokenizer_.is_added(token) &&
           (!finder_.has_calls(segment) ||
            between_calls.find(tokenizer_.spelling(token)) == std::string::npos);
  }

  // Returns the stop token that appears in the text, or an empty string.
  std::string_view stop_spelled_in(std::string_view text) const {
    std::vector<int32_t> stops = stops_.end_of_turn;
    stops.push_back(stops_.eos);
    for (const int32_t stop : stops) {
      const std::string_view spelling = tokenizer_.spelling(stop);
      if (!spelling.empty() && text.find(spelling) != std::string_view::npos) return spelling;
    }
    return "";
  }

  std::string_view text_after(const Segment& segment) const {
    return std::string_view(rendered_.text()).substr(segment.bytes.end, segment.room.end - segment.bytes.end);
  }
  std::string_view usual_closing() const { return trim(conversation_.chat_template->conventions().closing); }

  bool trains_ends() const {
    return stops_.train_on_eos != TrainedEnds::none || stops_.train_on_eot != TrainedEnds::none;
  }
  void report(Kind kind, std::string_view name = "") { row_.findings.push_back({kind, std::string(name)}); }

  const Conversation& conversation_;
  const RenderedChat& rendered_;
  const StopTokens& stops_;
  int64_t longest_row_;
  Tokenizer& tokenizer_;
  EncodedRow& row_;
  TurnFinder finder_;
  TokenOffsets offsets_;
  bool has_markers_;
  std::map<bool, int64_t> last_stops_;  // By whether it is the EOS token.
};

}  // namespace

StopTokens::StopTokens(const DatasetSource& source, std::span<const int32_t> model_stop_ids,
                       const Tokenizer& tokenizer)
    : eos(tokenizer.end_token()),
      train_on_eos(source.chat.train_on_eos),
      train_on_eot(source.chat.train_on_eot.value_or(train_on_eos)) {
  for (const std::string& token : source.chat.eot_tokens) {
    const std::optional<int32_t> id = tokenizer.find_token(token);
    if (!id) {
      throw InputError("eot_tokens has {}, which is not a token of the model; check its spelling",
                       in_quotes(token));
    }
    end_of_turn.push_back(*id);
  }
  const bool shares_eos = end_of_turn.empty() || std::ranges::count(end_of_turn, eos) > 0;
  if (shares_eos && train_on_eot != train_on_eos) {
    throw InputError(
        "{}: train_on_eot differs from train_on_eos, but both apply to {}; list other eot_tokens",
        source.label(), in_quotes(tokenizer.spelling(eos)));
  }
  // A config may name an id of another tokenizer, as Llama's default 2 is, which here spells ordinary text.
  std::ranges::copy_if(model_stop_ids, std::back_inserter(end_of_turn),
                       [&](int32_t id) { return tokenizer.is_added(id); });
}

std::optional<TrainedEnds> StopTokens::trained_ends(int32_t token) const {
  if (token == eos) return train_on_eos;
  return std::ranges::count(end_of_turn, token) > 0 ? std::optional(train_on_eot) : std::nullopt;
}

void label_turns(const Conversation& conversation, const RenderedChat& rendered, const StopTokens& stops,
                 int64_t longest_row, Tokenizer& tokenizer, EncodedRow& row) {
  TurnLabeller(conversation, rendered, stops, longest_row, tokenizer, row).run();
}

}  // namespace zrun
