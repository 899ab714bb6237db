// Build this file optimised and without sanitizers: it is the inner loop of every kernel, and checks by
// itself the addresses that it is given.
#include "test/gpu_doubles/threads.h"

#include <algorithm>
#include <csetjmp>
#include <numeric>
#include <utility>
#include <vector>

#include "test/gpu_doubles/fiber.h"
#include "test/gpu_doubles/memory.h"
#include "test/gpu_doubles/mix.h"
#include "test/gpu_doubles/observer.h"
#include "test/gpu_doubles/streams.h"
#include "test/gpu_doubles/tensor_core.h"

// The linker puts the program's zeroed statics between these, and so every static __shared__ variable.
extern "C" char edata, end;

namespace zrun::emulated {

Position position;

namespace {

using cuda::all_lanes;
using Sixteen = std::array<std::byte, 16>;

constexpr unsigned lanes = cuda::warp_lanes;
constexpr unsigned most_threads = 1024;
constexpr size_t shared_margin = size_t{128} << 10;

enum class Instruction : uint16_t { sync, shuffle, ballot, multiply, load, load_transposed };

// What a lane waits at. The lanes in `mask` go on when all wait at the same.
struct Meeting {
  unsigned mask;
  uint16_t line;
  Instruction instruction;

  bool operator==(const Meeting&) const = default;
};

struct Copy {
  void* target;
  Sixteen bytes;
  int group;
};

struct Thread {
  Fiber* fiber = nullptr;  // Only from its first wait to its end.
  int closed_groups = 0;
  std::vector<Copy> copies;
};

// Sets of lanes. One that is in none has exited.
struct Warp {
  unsigned runnable = 0;
  unsigned meeting = 0;
  unsigned at_barrier = 0;
};

// A warp runs until all its lanes are at a barrier or have exited, so one set of operands serves all warps.
struct Operands {
  PerLane<Meeting> meetings;
  PerLane<uint64_t> values;
  PerLane<unsigned> sources;
  PerLane<uint64_t> results;
  PerLane<const void*> rows;
  PerLane<std::array<uint32_t, 4>> loaded;
  Fragments fragments;
};

struct Grid {
  const Kernel* kernel = nullptr;
  Order order;
  uint64_t number = 0;
  uint64_t draws = 0;
  size_t mma_depth = 16;
  uint64_t first_block = 0;
  uint64_t blocks = 0;
  uint64_t blocks_begun = 0;

  std::optional<int64_t> multiplies;  // Present during count_multiplies().
  std::jmp_buf abandon_thread;

  bool backwards = false;
  unsigned warp_count = 0;
  unsigned turn = 0;  // Into `warp_order`.
  unsigned warp = 0;
  int barrier_line = 0;
  std::array<unsigned, most_threads / lanes> warp_order;
  std::array<Warp, most_threads / lanes> warps;
  std::array<Thread, most_threads> threads;
  Operands operands;

  Fiber host;
  Fiber* fiber = nullptr;
  std::vector<Fiber*> idle_fibers;
  size_t fiber_count = 0;

  alignas(16) std::array<std::byte, cuda::most_shared_bytes + (2 * shared_margin)> shared;
};

Grid& grid = *new Grid;  // Outlives the destructors of static devices.

[[noreturn]] void thread_violation(const std::string& rule) {
  const uint3& block = position.block;
  violation(rule + " (block " + std::to_string(block.x) + "," + std::to_string(block.y) + "," +
            std::to_string(block.z) + ", warp " + std::to_string(grid.warp) + ")");
}

unsigned own_lane() { return position.thread.x % lanes; }
Thread& own_thread() { return grid.threads[position.thread.x]; }
uint64_t draw() { return mix(grid.order.seed.value_or(0) + (grid.number << 32), ++grid.draws); }

void exchange(unsigned mask) {
  Operands& operands = grid.operands;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    if ((mask >> lane & 1) == 0) continue;
    const unsigned source = operands.sources[lane];
    if ((mask >> source & 1) == 0) thread_violation("a shuffle reads a lane outside its mask");
    operands.results[lane] = operands.values[source];
  }
}

void count_votes(unsigned mask) {
  unsigned votes = 0;
  for (unsigned lane = 0; lane < lanes; ++lane) votes |= (grid.operands.values[lane] & 1) << lane;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    if ((mask >> lane & 1) != 0) grid.operands.results[lane] = votes & mask;
  }
}

void execute(const Meeting& meeting) {
  Operands& operands = grid.operands;
  switch (meeting.instruction) {
    case Instruction::sync: return;
    case Instruction::shuffle: return exchange(meeting.mask);
    case Instruction::ballot: return count_votes(meeting.mask);
    case Instruction::multiply: return multiply_in_warp(operands.fragments, grid.mma_depth);
    case Instruction::load: return load_in_warp(operands.rows, false, operands.loaded);
    case Instruction::load_transposed: return load_in_warp(operands.rows, true, operands.loaded);
  }
}

// No lane of the warp can run, so a meeting must be complete.
void hold_meeting(Warp& warp) {
  const auto& meetings = grid.operands.meetings;
  for (unsigned left = warp.meeting; left != 0;) {
    const Meeting meeting = meetings[std::countr_zero(left)];
    unsigned present = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) present |= unsigned{meetings[lane] == meeting} << lane;
    present &= warp.meeting;
    const unsigned excused = meeting.instruction == Instruction::sync ? ~(warp.meeting | warp.at_barrier) : 0;
    if (present == (meeting.mask & ~excused)) {
      execute(meeting);
      warp.meeting &= ~present;
      warp.runnable = present;
      return;
    }
    left &= ~present;
  }
  thread_violation("a divergent warp: the lanes in the mask of the warp-wide instruction at line " +
                   std::to_string(meetings[std::countr_zero(warp.meeting)].line) + " do not all reach it");
}

void begin_round() {
  const auto order = std::span(grid.warp_order).first(grid.warp_count);
  for (unsigned turn = 0; turn < order.size(); ++turn) {
    order[turn] = grid.backwards ? grid.warp_count - 1 - turn : turn;
    if (grid.order.seed) std::swap(order[turn], order[draw() % (turn + 1)]);
  }
  grid.turn = 0;
  grid.warp = order[0];
}

bool release_barrier() {
  if (std::exchange(grid.barrier_line, 0) == 0) return false;
  for (Warp& warp : std::span(grid.warps).first(grid.warp_count)) {
    warp.runnable = std::exchange(warp.at_barrier, 0);
  }
  return true;
}

void set_block(uint64_t index) {
  const uint3& blocks = position.blocks;
  position.block = {static_cast<unsigned>(index % blocks.x),
                    static_cast<unsigned>(index / blocks.x % blocks.y),
                    static_cast<unsigned>(index / blocks.x / blocks.y)};
}

bool begin_block() {
  if (grid.blocks_begun == grid.blocks) return false;
  const uint64_t turn = grid.blocks_begun++;
  const uint64_t rotated =
      (turn + (grid.order.seed ? mix(*grid.order.seed, grid.number) >> 1 : 0)) % grid.blocks;
  const uint64_t index = grid.first_block + (grid.number % 2 == 0 ? rotated : grid.blocks - 1 - rotated);
  set_block(index);
  grid.backwards = grid.order.seed ? draw() % 2 == 1 : grid.order.backwards != (index % 2 == 1);
  for (unsigned warp = 0; warp < grid.warp_count; ++warp) {
    grid.warps[warp] = {.runnable =
                            all_lanes >> (lanes - std::min(lanes, position.threads.x - (warp * lanes)))};
  }
  std::memset(dynamic_shared_memory(), 0xff, grid.kernel->shape.shared_bytes);
  return true;
}

// False at the end of the grid.
bool find_runnable_warp() {
  while (grid.warps[grid.warp].runnable == 0) {
    if (grid.warps[grid.warp].meeting != 0) {
      hold_meeting(grid.warps[grid.warp]);
    } else if (++grid.turn < grid.warp_count) {
      grid.warp = grid.warp_order[grid.turn];
    } else if (release_barrier() || begin_block()) {
      begin_round();
    } else {
      return false;
    }
  }
  return true;
}

// Makes another thread the current one. False at the end of the grid.
inline bool pick_thread() {
  if (grid.warps[grid.warp].runnable == 0 && !find_runnable_warp()) return false;
  unsigned& runnable = grid.warps[grid.warp].runnable;
  const unsigned lane = grid.backwards ? std::bit_width(runnable) - 1 : std::countr_zero(runnable);
  runnable &= ~(1U << lane);
  position.thread.x = (grid.warp * lanes) + lane;
  return true;
}

inline void switch_to(Fiber* next) {
  if (next != grid.fiber) std::exchange(grid.fiber, next)->switch_to(*next);
}

// A fiber runs one new thread after another, until the next to run is one that waited on another fiber.
void run_threads() {
  for (;;) {
    grid.kernel->thread();
    Thread& ended = own_thread();
    ended.fiber = nullptr;
    ended.copies.clear();
    ended.closed_groups = 0;
    Fiber* next = pick_thread() ? own_thread().fiber : &grid.host;
    if (next == nullptr) continue;
    grid.idle_fibers.push_back(grid.fiber);
    switch_to(next);
  }
}

Fiber* take_idle_fiber() {
  if (grid.idle_fibers.empty()) return new Fiber(run_threads, grid.fiber_count++);
  Fiber* fiber = grid.idle_fibers.back();
  grid.idle_fibers.pop_back();
  return fiber;
}

inline void wait() {
  own_thread().fiber = grid.fiber;
  pick_thread();
  Fiber* next = own_thread().fiber;
  switch_to(next != nullptr ? next : take_idle_fiber());
}

// Whether a barrier or a warp-wide instruction is skipped, because this thread runs alone.
inline bool runs_alone() {
  if (!grid.multiplies) return false;
  // Kernels own nothing, and throwing is slow.
  // NOLINTNEXTLINE(cert-err52-cpp, modernize-avoid-setjmp-longjmp)
  if (position.thread.x != 0) std::longjmp(grid.abandon_thread, 1);
  return true;
}

void run_until_abandoned(const Kernel& kernel) {
  // NOLINTNEXTLINE(cert-err52-cpp, modernize-avoid-setjmp-longjmp)
  if (setjmp(grid.abandon_thread) == 0) kernel.thread();
}

inline void meet(Instruction instruction, unsigned mask, int line) {
  if (runs_alone()) {
    *grid.multiplies += instruction == Instruction::multiply ? 1 : 0;
    return;
  }
  const unsigned lane = own_lane();
  if ((mask >> lane & 1) == 0) thread_violation("a lane is not in the mask that it names");
  grid.operands.meetings[lane] = {mask, static_cast<uint16_t>(line), instruction};
  grid.warps[grid.warp].meeting |= 1U << lane;
  wait();
}

bool is_shared(const void* sixteen_bytes) {
  const auto address = reinterpret_cast<uintptr_t>(sixteen_bytes);
  const auto dynamic = reinterpret_cast<uintptr_t>(dynamic_shared_memory());
  if (address >= dynamic && address + sizeof(Sixteen) <= dynamic + grid.kernel->shape.shared_bytes) {
    return true;
  }
  return address >= reinterpret_cast<uintptr_t>(&edata) && address < reinterpret_cast<uintptr_t>(&end) &&
         !is_poisoned(sixteen_bytes, sizeof(Sixteen));
}

void require_aligned(const void* address, const char* what) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) thread_violation(what + std::string(" is misaligned"));
}

void require_shared(const void* address, const char* what) {
  require_aligned(address, what);
  if (!is_shared(address)) thread_violation(what + std::string(" is outside shared memory"));
}

void set_kernel(const Kernel& kernel) {
  position = {.threads = {static_cast<unsigned>(kernel.shape.threads), 1, 1}, .blocks = kernel.shape.blocks};
  grid.kernel = &kernel;
  poison(grid.shared.data(), grid.shared.size());
  unpoison(dynamic_shared_memory(), kernel.shape.shared_bytes);
}

void run_blocks(const Kernel& kernel, uint64_t number, uint64_t first, uint64_t count) {
  set_kernel(kernel);
  grid.order = chosen_order();
  grid.number = number;
  grid.draws = 0;
  grid.mma_depth = setting("FAULT") == "mma" ? 8 : 16;
  grid.first_block = first;
  grid.blocks = count;
  grid.blocks_begun = 0;
  grid.warp_count = (kernel.shape.threads + lanes - 1) / lanes;

  begin_block();
  begin_round();
  pick_thread();
  grid.fiber = &grid.host;
  switch_to(take_idle_fiber());
}

}  // namespace

void run(const Kernel& kernel, uint64_t number) { run_blocks(kernel, number, 0, kernel.blocks()); }

void run_block(const Kernel& kernel, uint64_t block) { run_blocks(kernel, 0, block, 1); }

int64_t count_multiplies(const Kernel& kernel, uint64_t block) {
  set_kernel(kernel);
  set_block(block);
  grid.multiplies = 0;
  // The first thread comes last, so that it finds what the others have put in shared memory.
  for (unsigned thread = position.threads.x; thread-- > 0;) {
    position.thread.x = thread;
    run_until_abandoned(kernel);
    own_thread() = {};
  }
  return std::exchange(grid.multiplies, std::nullopt).value_or(0);
}

void sync_block(int line) {
  if (runs_alone()) return;
  if (grid.barrier_line != 0 && grid.barrier_line != line) {
    thread_violation("a divergent barrier: threads wait at lines " + std::to_string(grid.barrier_line) +
                     " and " + std::to_string(line));
  }
  grid.barrier_line = line;
  grid.warps[grid.warp].at_barrier |= 1U << own_lane();
  wait();
}

void sync_warp(unsigned mask) { meet(Instruction::sync, mask, 0); }

uint64_t shuffle(unsigned mask, uint64_t bits, unsigned source_lane, int line) {
  const unsigned lane = own_lane();
  grid.operands.values[lane] = bits;
  grid.operands.sources[lane] = source_lane;
  meet(Instruction::shuffle, mask, line);
  return grid.operands.results[lane];
}

unsigned ballot(unsigned mask, bool vote, int line) {
  const unsigned lane = own_lane();
  grid.operands.values[lane] = vote ? 1 : 0;
  meet(Instruction::ballot, mask, line);
  return static_cast<unsigned>(grid.operands.results[lane]);
}

void multiply(std::array<float, 4>& sums, const std::array<uint32_t, 4>& a, uint32_t b0, uint32_t b1,
              int line) {
  const unsigned lane = own_lane();
  Fragments& fragments = grid.operands.fragments;
  fragments.a[lane] = a;
  fragments.b[lane] = {b0, b1};
  fragments.sums[lane] = sums;
  meet(Instruction::multiply, all_lanes, line);
  sums = fragments.sums[lane];
}

std::array<uint32_t, 4> load_matrices(const void* row, bool transposed, int line) {
  require_shared(row, "a row of ldmatrix");
  const unsigned lane = own_lane();
  grid.operands.rows[lane] = row;
  meet(transposed ? Instruction::load_transposed : Instruction::load, all_lanes, line);
  return grid.operands.loaded[lane];
}

void* dynamic_shared_memory() { return &grid.shared[shared_margin]; }

void start_copy(void* shared, const void* global, bool present) {
  if (grid.multiplies) return;
  require_shared(shared, "the target of cp.async");
  require_aligned(global, "the source of cp.async");
  const Allocation* source = allocation_near(global);
  if (source == nullptr || !source->holds(global, present ? sizeof(Sixteen) : 1)) {
    thread_violation("the source of cp.async is outside global memory");
  }
  if (present && observer != nullptr) observer->on_async_load(global, sizeof(Sixteen));
  Copy copy{.target = shared, .group = own_thread().closed_groups};
  if (present) std::memcpy(copy.bytes.data(), global, sizeof(Sixteen));
  own_thread().copies.push_back(copy);
  std::memset(shared, 0xff, sizeof(Sixteen));
}

void commit_copies() { ++own_thread().closed_groups; }

void await_copies(int pending_groups) {
  Thread& thread = own_thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.closed_groups - pending_groups; ++copy) {
    std::memcpy(copy->target, copy->bytes.data(), sizeof(Sixteen));
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace zrun::emulated
