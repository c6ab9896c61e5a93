// Launches of compiled kernels, through the calls that nvcc generates. Only the kernel of
// torch.cuda._sleep can run. Any other is an error that names it.
#include <cxxabi.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "runtime.h"

using namespace stand_in;

namespace {

auto& mutex = *new std::mutex;
auto& names = *new std::unordered_map<const void*, const char*>;

thread_local cudaStream_t configured_stream;

const char* name_of(const void* kernel) {
  const std::lock_guard lock(mutex);
  const auto found = names.find(kernel);
  return found == names.end() ? "without a name" : found->second;
}

}  // namespace

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  const char* name = name_of(kernel);
  if (std::strstr(name, "spin_kernel")) {
    const std::chrono::nanoseconds cycles(*static_cast<int64_t*>(arguments[0]));
    return enqueue(stream, [=] { std::this_thread::sleep_for(cycles); });
  }
  char* readable = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  std::fprintf(stderr, "The stand-in cannot run the kernel %s\n", readable ? readable : name);
  std::free(readable);
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, config->stream);
}

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, ...) {}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name, ...) {
  const std::lock_guard lock(mutex);
  names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"
