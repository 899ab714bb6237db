#include "sharding/host_chain.h"

#include "comm/call_ledger.h"

namespace zrun {

// One rank's memory. For each of its tracks, the scratch has a row for each of the host's terms, and two rows
// for running sums, so that one piece can leave while the next arrives.
class HostChain::Buffers {
 public:
  Buffers(const HostChain& chain, int rank, const Tensor& term, const Tensor& sum, const Tensor& scratch)
      : chain_(chain),
        host_(chain.hosts_.positions(chain.hosts_.host_of(rank))),
        term_(term),
        sum_(sum),
        first_owned_(chain.partition_.owned(rank).begin),
        scratch_(scratch) {}

  Tensor collected_terms(int64_t track) const { return rows_of(track).row_range({0, host_.size()}); }

  Tensor running_sum(int64_t track, int64_t piece) const {
    return Tensor::vector(rows_of(track).row<std::byte>(host_.size() + (piece % 2)), sum_.type,
                          chain_.elements_of(track, piece).size());
  }

  Tensor at(Place place, const Message& message) const {
    const Range in_piece = message.elements.shifted(-chain_.elements_of(message.track, message.piece).begin);
    switch (place) {
      case Place::term: return term_.slice(message.elements);
      case Place::owned_sum: return sum_.slice(message.elements.shifted(-first_owned_));
      case Place::running_sum: return running_sum(message.track, message.piece).slice(in_piece);
      default: {
        const int64_t row = chain_.hosts_.position_of(message.from.rank) - host_.begin;
        return collected_terms(message.track).block({row, row + 1}, in_piece);
      }
    }
  }

 private:
  Tensor rows_of(int64_t track) const {
    const int64_t rows = host_.size() + 2;
    const int64_t elements = rows * chain_.piece_elements_;
    return scratch_.slice(Range{0, elements}.shifted(track / host_.size() * elements))
        .shaped(rows, chain_.piece_elements_);
  }

  const HostChain& chain_;
  Range host_;
  Tensor term_;
  Tensor sum_;
  int64_t first_owned_;
  Tensor scratch_;
};

HostChain::HostChain(Hosts hosts, int64_t elements, DeviceKind device)
    : hosts_(std::move(hosts)),
      partition_{elements, hosts_.ranks()},
      tracks_(hosts_.largest()),
      track_elements_(Partition{elements, hosts_.largest()}.share()) {
  // Smaller pieces add calls, and larger ones lengthen the time that the pipeline takes to fill. A short
  // track is still cut, because a single piece would pass through the hosts one after another.
  const int64_t for_all_tracks = device == DeviceKind::cpu ? 512 * kibi : 4 * mebi;
  const int64_t largest = for_all_tracks / std::max<int64_t>(tracks_, 8);
  const int64_t wanted = track_elements_ / std::min(hosts_.count(), 16);
  piece_elements_ = round_up(std::max<int64_t>(std::min(largest, wanted), 1), grain_elements);
}

Range HostChain::elements_of(int64_t track, int64_t piece) const {
  const Range in_track =
      Range{0, piece_elements_}.shifted(piece * piece_elements_).overlap({0, track_elements_});
  return in_track.shifted(track * track_elements_).overlap({0, partition_.elements});
}

std::vector<HostChain::Message> HostChain::messages_of(int rank, int64_t tick, Terms terms) const {
  const int own_host = hosts_.host_of(rank);
  const int last = last_host(terms);
  std::vector<Message> messages;
  for (int64_t track = 0; track < tracks_; ++track) {
    const auto handler = [&](int host) { return End{hosts_.member(host, track), Place::running_sum}; };
    const auto add = [&](End from, End to, int64_t piece, Range wanted) {
      const Range elements = elements_of(track, piece).overlap(wanted);
      if (elements.empty() || (from.rank != rank && to.rank != rank)) return;
      messages.push_back({from, to, track, piece, elements});
    };
    const auto for_each_owner = [&](int64_t piece, const auto& visit) {
      const Range elements = elements_of(track, piece);
      for (int64_t next = elements.begin; next < elements.end;) {
        const auto owner = static_cast<int>(next / partition_.share());
        visit(End{owner, Place::owned_sum}, piece, partition_.owned(owner));
        next = partition_.owned(owner).end;
      }
    };

    for_each_owner(tick - last - 1,
                   [&](End owner, int64_t piece, Range owned) { add(handler(last), owner, piece, owned); });
    if (terms.accumulate) {
      for_each_owner(tick,
                     [&](End owner, int64_t piece, Range owned) { add(owner, handler(0), piece, owned); });
    }
    const Range all{0, partition_.elements};
    for (int to = std::max(own_host, 1); to <= std::min(own_host + 1, last); ++to) {
      add(handler(to - 1), handler(to), tick - to, all);
    }
    const End collector{handler(own_host).rank, Place::collected_terms};
    const Range workers = positions_with_terms(own_host, terms);
    for (int64_t position = workers.begin; position < workers.end; ++position) {
      const int worker = hosts_.rank_at(position);
      if (worker != collector.rank) add({worker, Place::term}, collector, tick - own_host, all);
    }
  }
  return messages;
}

void HostChain::reduce(Communicator& communicator, Stream& stream, Terms terms, const Tensor& term,
                       const Tensor& sum, const Tensor& scratch, FoldNoise noise) const {
  const int rank = communicator.rank();
  const int host = hosts_.host_of(rank);
  const Range workers = positions_with_terms(host, terms);
  const int64_t own_row = hosts_.position_of(rank) - hosts_.positions(host).begin;
  const Buffers buffers(*this, rank, term, sum, scratch);
  communicator.record({Call::Kind::all_to_all, stored_bytes(DType::f32, partition_.share()), terms.count});
  for (int64_t tick = 0; tick < ticks(terms); ++tick) {
    Transfer pieces;
    for (const Message& message : messages_of(rank, tick, terms)) {
      const End& from = message.from;
      const End& to = message.to;
      if (from.rank == to.rank) {
        stream.run(op::Copy{buffers.at(from.place, message), buffers.at(to.place, message)});
      } else if (from.rank == rank) {
        pieces.sends.push_back({to.rank, buffers.at(from.place, message)});
      } else {
        pieces.receives.push_back({from.rank, buffers.at(to.place, message)});
      }
    }
    communicator.transfer(stream, std::move(pieces));
    for (int64_t track = own_row; track < tracks_ && !workers.empty();
         track += hosts_.positions(host).size()) {
      const Range elements = elements_of(track, tick - host);
      if (elements.empty()) continue;
      stream.run(
          op::Fold{.pieces = buffers.collected_terms(track).block({0, workers.size()}, {0, elements.size()}),
                   .sum = buffers.running_sum(track, tick - host),
                   .accumulate = terms.accumulate || host > 0,
                   .own_piece = term.slice(elements),
                   .own_row = own_row,
                   .noise = {noise.key, noise.first_piece + workers.begin, elements.begin}});
    }
  }
}

int64_t HostChain::elements_sent(int host, Terms terms) const {
  const Range positions = hosts_.positions(host);
  int64_t owned = 0;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    owned += partition_.owned(hosts_.rank_at(position)).size();
  }
  const int last = last_host(terms);
  const int64_t passed_on = host > last ? 0 : partition_.elements - (host == last ? owned : 0);
  return passed_on + (terms.accumulate && host > 0 ? owned : 0);
}

int64_t HostChain::most_calls() const {
  const int64_t own_tracks = ceil_div(tracks_, hosts_.smallest());
  const int64_t for_terms = pieces() * (own_tracks + 1) * (tracks_ - 1);
  // At either end of the chain, a piece is cut where its owner changes.
  const int64_t for_running_sums =
      own_tracks * ((2 * pieces()) + ceil_div(track_elements_, partition_.share()));
  const int64_t as_owner = 2 * (ceil_div(partition_.share(), piece_elements_) + 2);
  return for_terms + for_running_sums + as_owner;
}

}  // namespace zrun
