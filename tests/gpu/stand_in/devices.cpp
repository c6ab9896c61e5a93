// The devices, each thread's current one and last error, and the little of the driver that torch
// asks for.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime.h"

using namespace stand_in;

namespace {

constexpr size_t kMemory = size_t{8} << 30;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> has_context[kDevices];

// A process that has asked for a device leaves its forked children none.
bool is_bad_fork = false;

int visible_devices() {
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { is_bad_fork = true; });
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return !list || std::strchr(list, ',') ? kDevices : *list != '\0';
}

}  // namespace

cudaError_t stand_in::fail(cudaError_t error) { return last_error = error; }

int stand_in::use_device() {
  has_context[current_device] = true;
  return current_device;
}

// The real runtime, which is loaded too, gives the errors their names.
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (is_bad_fork) return fail(cudaErrorInitializationError);
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  use_device();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "Stand-in on host memory");
  properties->major = 9;
  properties->totalGlobalMem = kMemory;
  properties->pciBusID = device;
  // torch divides by these as it prepares a launch, which must live to be refused.
  properties->warpSize = 32;
  properties->multiProcessorCount = 1;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int& limit : properties->maxThreadsDim) limit = 1024;
  for (int& limit : properties->maxGridSize) limit = 65535;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  std::snprintf(id, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = false;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0, *is_active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&current_device);
  return CUDA_SUCCESS;
}

// torch looks up every driver function that it knows at once, and insists on finding each.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  CUresult (*const missing)() = [] { return CUDA_ERROR_NOT_SUPPORTED; };
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(missing);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
