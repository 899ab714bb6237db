#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

// The emulated machine behind the double of cudart, as the other doubles and the tests see it. Any thread may
// call these.
namespace zrun::emulated {

// Prints "emulated GPU: `rule`" and aborts: the caller did what a real GPU may punish in any way.
[[noreturn]] void violation(const std::string& rule);

// Appends work to a stream of the current GPU. When its turn comes, advance() is called, with device memory
// readable and no other work running, again and again until it returns true. It must not block.
void enqueue(cudaStream_t stream, const char* name, std::function<bool()> advance);

// The calling thread's GPU, as an index into the whole machine: CUDA_VISIBLE_DEVICES does not change it.
int current_gpu();

// Whether this process has ever made the GPU current, which on a real one takes memory there.
bool has_opened(int gpu);

// A violation unless the bytes lie inside one live allocation of the current GPU.
void require_device_memory(const void* first, size_t bytes, const char* what);

// The value of the environment variable EMULATED_`name`, read at each call; empty if it is not set.
std::string setting(const char* name);

// How often a host thread has asked about, or waited for, work that had not ended. A run of such calls with
// no work given between them counts once.
int64_t host_waits();

}  // namespace zrun::emulated
