#include "compute/cuda/staging.h"

#include "compute/cuda/native.h"

namespace zrun::cuda {
namespace {

constexpr int64_t segments = 8;

bool is_pinned_host_memory(const std::byte* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "locate a tensor");
  return attributes.type == cudaMemoryTypeHost;
}

}  // namespace

Staging::Staging(Context& context, cudaStream_t stream, int64_t ring_bytes)
    : context_(context),
      stream_(stream),
      segment_bytes_(ring_bytes / segments),
      pinned_(context.allocate_pinned(ring_bytes)),
      mirror_(context.allocate(ring_bytes)),
      arrived_(context.make_event()) {
  for (int64_t i = 0; i < segments; ++i) segment_taken_.push_back(context.make_event());
}

int64_t Staging::reserve(int64_t bytes) {
  constexpr int64_t alignment_bytes = 256;
  if (used_bytes_ + bytes > segment_bytes_) {
    check(cudaEventRecord(segment_taken_[segment_].get(), stream_), "record an event");
    segment_ = (segment_ + 1) % segments;
    used_bytes_ = 0;
    context_.await(segment_taken_[segment_].get());
  }
  return (segment_ * segment_bytes_) +
         std::exchange(used_bytes_, round_up(used_bytes_ + bytes, alignment_bytes));
}

void Staging::upload(std::span<const std::byte> bytes, std::byte* to) {
  for_each_chunk({0, std::ssize(bytes)}, segment_bytes_, [&](Range part) {
    const int64_t offset = reserve(part.size());
    std::byte* pinned = pinned_.get() + offset;
    std::byte* mirrored = mirror_.get() + offset;
    std::copy_n(bytes.data() + part.begin, part.size(), pinned);
    check(cudaMemcpyAsync(mirrored, pinned, part.size(), cudaMemcpyHostToDevice, context_.copy_stream()),
          "copy to the GPU");
    check(cudaEventRecord(arrived_.get(), context_.copy_stream()), "record an event");
    check(cudaStreamWaitEvent(stream_, arrived_.get(), 0), "wait for an event");
    check(cudaMemcpyAsync(to + part.begin, mirrored, part.size(), cudaMemcpyDefault, stream_),
          "copy to a tensor");
  });
}

// The stream reaches this copy only after it has taken every upload, so the whole ring is free.
void Staging::download(const std::byte* from, std::span<std::byte> bytes) {
  // CUDA would copy from host to host in a call that blocks, and has no deadline.
  if (bytes.empty() || is_pinned_host_memory(from)) {
    context_.await(stream_);
    std::copy_n(from, bytes.size(), bytes.data());
    return;
  }
  for_each_chunk({0, std::ssize(bytes)}, segments * segment_bytes_, [&](Range part) {
    check(cudaMemcpyAsync(pinned_.get(), from + part.begin, part.size(), cudaMemcpyDefault, stream_),
          "copy from a tensor");
    context_.await(stream_);
    std::copy_n(pinned_.get(), part.size(), bytes.data() + part.begin);
  });
}

}  // namespace zrun::cuda
