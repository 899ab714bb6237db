// The double of NCCL, for ranks that are threads or processes of one host. What the library notices gets its
// result code; what it would punish with a hang or wrong data, and what lies outside this subset, is a
// violation. A rank never learns that another has died or aborted.
#include <nccl.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <random>
#include <thread>
#include <utility>

#include "test/gpu_doubles/gpus.h"
#include "test/gpu_doubles/nccl_transfer.h"

// Never freed, so that a stale handle stays recognisable. Only the atomic members are shared with streams.
// NOLINTNEXTLINE(readability-identifier-naming)
struct ncclComm {
  std::shared_ptr<zrun::emulated::Fabric> fabric;
  std::string path;
  int rank = 0;
  int ordinal = 0;
  bool blocking = true;
  bool finalized = false;
  std::atomic<bool> released = false;
  std::atomic<std::thread::id> user;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::function<bool()> background;  // What is in progress. Returns whether it has ended.
  bool polled = false;
  std::bitset<6> connected;  // By the kind of collective, and by its algorithm.
  int64_t launched = 0;
  std::atomic<int64_t> ended = 0;
};

namespace zrun::emulated {
namespace {

constexpr std::string_view id_prefix = P_tmpdir "/zrun-emulated-nccl-";
constexpr auto poll_pause = std::chrono::microseconds(100);

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Request> requests;
};

thread_local Group group;
std::atomic<const char*> last_complaint = "";

ncclResult_t refuse(ncclResult_t result, const char* reason) {
  last_complaint = reason;
  return result;
}

int version_of_double() { return static_cast<int>(number_setting("NCCL_VERSION", NCCL_VERSION_CODE)); }

// NCCL takes another algorithm for large messages than for small ones.
bool is_large(const Signature& signature) { return signature.bytes() >= 8192; }

// A connection keeps EMULATED_NCCL_MEMORY bytes of the GPU for as long as the process lives.
void allocate_connection(ncclComm& comm) {
  void* buffers = nullptr;
  if (cudaMalloc(&buffers, number_setting("NCCL_MEMORY", 0)) == cudaSuccess) return;
  comm.error = refuse(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
}

// A call on a communicator. Within a group, the communicator stays this thread's until the group ends.
class Use {
 public:
  explicit Use(ncclComm_t comm) : comm_(comm) {
    const std::thread::id other = comm->user.exchange(std::this_thread::get_id());
    if (other != std::thread::id() && other != std::this_thread::get_id()) {
      violation("two threads used an NCCL communicator at once");
    }
    if (comm->released) violation("an NCCL communicator was used after its destruction or abort");
    // NCCL finds its GPU by itself.
    cudaGetDevice(&callers_ordinal_);
    cudaSetDevice(comm->ordinal);
  }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() {
    cudaSetDevice(callers_ordinal_);
    if (group.comm != comm_) comm_->user = std::thread::id();
  }

 private:
  ncclComm_t comm_;
  int callers_ordinal_ = 0;
};

void require_no_group() {
  if (group.depth > 0) violation("the double of NCCL has only sends and receives in a group");
}

// NCCL's own thread is as slow as can be: it does nothing until it has been asked about twice.
ncclResult_t poll(ncclComm& comm) {
  if (comm.error != ncclSuccess || !comm.background) return comm.error;
  if (!std::exchange(comm.polled, true) || !comm.background()) return ncclInProgress;
  comm.background = nullptr;
  return comm.error;
}

ncclResult_t begin(ncclComm& comm, std::function<bool()> background) {
  comm.background = std::move(background);
  comm.polled = comm.blocking;
  if (!comm.blocking) return ncclInProgress;
  for (;; std::this_thread::sleep_for(poll_pause)) {
    if (const ncclResult_t result = poll(comm); result != ncclInProgress) return result;
  }
}

ncclResult_t readiness(const ncclComm& comm) {
  if (comm.error != ncclSuccess || !comm.background) return comm.error;
  return refuse(ncclInvalidArgument, "the communicator's previous call is still in progress");
}

// A non-blocking communicator keeps even the error of a bad argument.
ncclResult_t remember(ncclComm& comm, ncclResult_t error) {
  if (!comm.blocking) comm.error = error;
  return error;
}

// The environment overrides the program.
bool blocks(const ncclConfig_t& config) {
  const char* variable = std::getenv("NCCL_COMM_BLOCKING");
  const std::string_view forced = variable != nullptr ? variable : "";
  return forced == "1" || (forced != "0" && config.blocking != 0);
}

bool has_started(ncclComm& comm) {
  if (comm.fabric->joined < comm.fabric->ranks) return false;
  const auto members = comm.fabric->members();
  for (const Member& member : members) {
    if (std::ranges::count_if(members, [&](const Member& other) { return other.gpu == member.gpu; }) > 1) {
      comm.error = refuse(ncclInvalidUsage, "Duplicate GPU detected");
    }
  }
  return true;
}

ncclResult_t join(ncclComm& comm, int ranks) {
  Fabric& fabric = *comm.fabric;
  const int known = fabric.ranks.exchange(ranks);
  if (known != 0 && known != ranks) violation("NCCL's ranks disagree on their number");
  Member& member = fabric.members()[comm.rank];
  if (member.present.exchange(true)) violation("two of NCCL's ranks have the same number");
  const char* host = std::getenv("NCCL_HOSTID");
  member.gpu = std::hash<std::string>()(std::to_string(current_gpu()) + " " + (host != nullptr ? host : ""));
  if (++fabric.joined == ranks) unlink(comm.path.c_str());
  return begin(comm, [&comm] { return has_started(comm); });
}

void leave(ncclComm& comm) { comm.fabric->members()[comm.rank].leaving = true; }

void release(ncclComm& comm) {
  if (comm.fabric->joined < comm.fabric->ranks) unlink(comm.path.c_str());
  leave(comm);
  comm.released = true;
  comm.background = nullptr;
  comm.fabric.reset();
}

// NCCL connects ranks when they first need it, and that takes the hosts of both ends. Returns a test of
// whether the peers' hosts have come.
std::function<bool()> connect(ncclComm& comm, const Request& request) {
  Fabric& fabric = *comm.fabric;
  if (!request.is_collective()) {
    Channel& channel =
        request.sends ? fabric.channels[comm.rank][request.peer] : fabric.channels[request.peer][comm.rank];
    const bool was_connected = (request.sends ? channel.has_sender : channel.has_receiver).exchange(true);
    if (!was_connected && !request.sends) allocate_connection(comm);
    return [&channel] { return channel.has_sender && channel.has_receiver; };
  }
  const int64_t asked = ++fabric.members()[comm.rank].collectives;
  const size_t path =
      (2 * static_cast<size_t>(request.signature.kind)) + (is_large(request.signature) ? 1 : 0);
  const int64_t needed = comm.connected[path] ? 0 : asked;
  if (!comm.connected[path]) allocate_connection(comm);
  comm.connected[path] = true;
  return [&fabric, needed] {
    return std::ranges::all_of(fabric.members(),
                               [needed](const Member& member) { return member.collectives >= needed; });
  };
}

// Counts as ended when its stream lets go of it, which a failed GPU does without running it.
class Kernel {
 public:
  Kernel(ncclComm& comm, std::vector<Request> requests)
      : comm_(&comm), fabric_(comm.fabric), number_(comm.launched++), requests_(std::move(requests)) {
    const std::string fault = setting("FAULT");
    const std::string place = std::to_string(comm.rank) + ":" + std::to_string(number_);
    fails_ = fault == "nccl_error:" + place;
    hangs_ = fails_ || fault == "nccl_hang:" + place;
    const Request& last = requests_.back();
    if (fault == "nccl_wrong:" + place) spoiled_ = last.target;
    if (fault == "nccl_wrong_large" && is_large(last.signature) && !last.target.empty()) {
      spoiled_ = last.target.last(16);
    }
  }
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel() { ++comm_->ended; }

  bool advance() {
    if (comm_->ended < number_) return false;  // One on another stream was issued first.
    if (!transfer_) transfer_.emplace(*fabric_, comm_->rank, std::move(requests_));
    if (comm_->released) return true;
    if (fails_) comm_->error = refuse(ncclRemoteError, "a fault from EMULATED_FAULT");
    if (hangs_ || !transfer_->advance()) return false;
    std::ranges::fill(spoiled_, 0);
    return true;
  }

 private:
  ncclComm* comm_;
  std::shared_ptr<Fabric> fabric_;
  int64_t number_;
  std::vector<Request> requests_;
  std::optional<Transfer> transfer_;
  std::span<char> spoiled_;
  bool fails_ = false;
  bool hangs_ = false;
};

ncclResult_t launch(ncclComm& comm, const std::vector<Request>& requests, cudaStream_t stream) {
  std::vector<std::function<bool()>> connections;
  connections.reserve(requests.size());
  for (const Request& request : requests) connections.push_back(connect(comm, request));
  return begin(comm, [&comm, requests, connections, stream] {
    if (!std::ranges::all_of(connections, [](const auto& is_made) { return is_made(); })) return false;
    enqueue(stream, "an NCCL kernel",
            [kernel = std::make_shared<Kernel>(comm, requests)] { return kernel->advance(); });
    return true;
  });
}

bool overlap(std::span<const char> one, std::span<const char> other) {
  return !one.empty() && !other.empty() && one.data() < std::to_address(other.end()) &&
         other.data() < std::to_address(one.end());
}

template <class Byte, class Void>
std::span<Byte> buffer(Void* first, size_t bytes, const Signature& signature) {
  if (bytes == 0) return {};
  require_device_memory(first, bytes, "an NCCL buffer");
  if (reinterpret_cast<uintptr_t>(first) % signature.element_bytes() != 0) {
    violation("an NCCL buffer is not aligned to its type");
  }
  return {static_cast<Byte*>(first), bytes};
}

ncclResult_t admit(ncclComm& comm, ncclDataType_t type, int peer) {
  if (comm.finalized) violation("an NCCL communicator was given work after ncclCommFinalize");
  if (const ncclResult_t result = readiness(comm); result != ncclSuccess) return remember(comm, result);
  if (type < 0 || type >= ncclNumTypes) return remember(comm, refuse(ncclInvalidArgument, "no such type"));
  if (peer < 0 || peer >= comm.fabric->ranks) {
    return remember(comm, refuse(ncclInvalidArgument, "no such peer"));
  }
  return ncclSuccess;
}

ncclResult_t no_communicator() { return refuse(ncclInvalidArgument, "the communicator is null"); }

ncclResult_t collective(const Signature& signature, const void* source, void* target, ncclRedOp_t op,
                        ncclComm_t comm, cudaStream_t stream) {
  if (comm == nullptr) return no_communicator();
  require_no_group();
  const Use use(comm);
  if (const ncclResult_t result = admit(*comm, signature.type, 0); result != ncclSuccess) return result;
  const bool gathers = signature.kind == Kind::all_gather;
  const bool scatters = signature.kind == Kind::reduce_scatter;
  if (!gathers && (op != ncclSum || (signature.type != ncclFloat32 && signature.type != ncclBfloat16))) {
    violation("the double of NCCL reduces only by sums of f32 and bf16");
  }
  if (signature.count == 0) return ncclSuccess;
  const size_t part = signature.bytes();
  const size_t whole = part * comm->fabric->ranks;
  const Request request{signature, buffer<const char>(source, scatters ? whole : part, signature),
                        buffer<char>(target, gathers ? whole : part, signature)};
  const size_t own = part * comm->rank;
  if (overlap(request.source, request.target) &&
      &request.source[scatters ? own : 0] != &request.target[gathers ? own : 0]) {
    violation("NCCL's buffers overlap, and the rank's part is not at its place in the whole");
  }
  return launch(*comm, {request}, stream);
}

ncclResult_t add_to_group(Request request, void* data, ncclComm_t comm, cudaStream_t stream) {
  if (comm == nullptr) return no_communicator();
  const Use use(comm);
  const Signature& signature = request.signature;
  if (const ncclResult_t result = admit(*comm, signature.type, request.peer); result != ncclSuccess) {
    return result;
  }
  if (group.comm != nullptr && (group.comm != comm || group.stream != stream)) {
    violation("the double of NCCL has one communicator and one stream in a group");
  }
  const auto bytes = buffer<char>(data, signature.bytes(), signature);
  if (request.sends) {
    request.source = bytes;
  } else {
    request.target = bytes;
  }
  for (const Request& other : group.requests) {
    if (overlap(bytes, other.target) || overlap(request.target, other.source)) {
      violation("what an NCCL group receives overlaps another of its buffers");
    }
  }
  group.comm = comm;
  group.stream = stream;
  group.requests.push_back(request);
  return ncclSuccess;
}

// Outside a group it is a group of its own.
ncclResult_t point_to_point(const Request& request, void* data, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  const ncclResult_t result = add_to_group(request, data, comm, stream);
  if (result != ncclSuccess) group.error = result;
  const ncclResult_t end = ncclGroupEnd();
  return result != ncclSuccess ? result : end;
}

}  // namespace
}  // namespace zrun::emulated

using namespace zrun::emulated;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  if (version == nullptr) return ncclInvalidArgument;
  *version = version_of_double();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote error";
    case ncclInProgress: return "in progress";
    default: return "unknown result";
  }
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_complaint; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (id == nullptr) return ncclInvalidArgument;
  *id = {};
  const std::string path =
      std::string(id_prefix) + std::to_string(getpid()) + "-" + std::to_string(std::random_device()());
  path.copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  require_no_group();
  int ordinal = 0;
  if (cudaGetDevice(&ordinal) != cudaSuccess) return refuse(ncclUnhandledCudaError, "there is no GPU");
  if (comm == nullptr) return no_communicator();
  *comm = nullptr;
  if (rank < 0 || rank >= ranks) return refuse(ncclInvalidArgument, "no such rank");
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  const ncclConfig_t& chosen = config != nullptr ? *config : defaults;
  if (chosen.magic != defaults.magic) {
    return refuse(ncclInvalidArgument, "the configuration was not initialized");
  }
  if (chosen.size != defaults.size || chosen.version != defaults.version) {
    violation("the size or the version of an NCCL configuration was changed");
  }
  if (chosen.blocking != 0 && chosen.blocking != 1 && chosen.blocking != NCCL_CONFIG_UNDEF_INT) {
    return refuse(ncclInvalidArgument, "blocking is neither 0 nor 1");
  }
  if (version_of_double() / 100 == 226 && !blocks(chosen)) {
    violation("NCCL 2.26 hangs at random in non-blocking mode");
  }
  if (ranks > Fabric::most_ranks) violation("the double of NCCL lacks so many ranks");
  const std::string path(id.internal, strnlen(id.internal, sizeof(id.internal)));
  if (!path.starts_with(id_prefix)) violation("an NCCL id does not come from ncclGetUniqueId");
  const auto fabric = map_fabric(path);
  if (!fabric) return refuse(ncclSystemError, "cannot map the ranks' file");
  *comm = new ncclComm{fabric, path, rank, ordinal, blocks(chosen)};
  return join(**comm, ranks);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm == nullptr) return no_communicator();
  if (state == nullptr) return ncclInvalidArgument;
  const Use use(comm);
  *state = poll(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  require_no_group();
  const Use use(comm);
  if (const ncclResult_t result = readiness(*comm); result != ncclSuccess) return remember(*comm, result);
  if (std::exchange(comm->finalized, true)) {
    return remember(*comm, refuse(ncclInvalidArgument, "finalized twice"));
  }
  return begin(*comm, [comm] {
    if (comm->ended < comm->launched) return false;
    leave(*comm);
    return std::ranges::all_of(comm->fabric->members(),
                               [](const Member& member) { return member.leaving.load(); });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  require_no_group();
  const Use use(comm);
  if (const ncclResult_t result = readiness(*comm); result != ncclSuccess) return result;
  while (comm->ended < comm->launched) std::this_thread::sleep_for(poll_pause);
  release(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  require_no_group();
  const Use use(comm);
  release(*comm);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective({Kind::all_reduce, type, count}, source, target, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective({Kind::reduce_scatter, type, count}, source, target, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective({Kind::all_gather, type, count}, source, target, ncclSum, comm, stream);
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point({.signature = {Kind::point_to_point, type, count}, .peer = peer, .sends = true},
                        const_cast<void*>(source), comm, stream);
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point({.signature = {Kind::point_to_point, type, count}, .peer = peer}, target, comm,
                        stream);
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return refuse(ncclInvalidUsage, "no group is open");
  if (--group.depth > 0) return ncclSuccess;
  const Group closed = std::exchange(group, {});
  if (closed.comm == nullptr) return closed.error;
  const Use use(closed.comm);
  if (closed.error != ncclSuccess) return remember(*closed.comm, closed.error);
  return launch(*closed.comm, closed.requests, closed.stream);
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
