// The binary interface of NCCL's network plugins, in the versions that we export. The order and
// the types of the fields are NCCL's. A parameter that has no name is one that we have no use for.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mixcomm::nccl {

enum class Result : int {
  Success = 0,
  SystemError = 2,
  InternalError = 3,
  InvalidArgument = 4,
  InvalidUsage = 5,
  RemoteError = 6,
};

enum class LogLevel : int { Warn = 2, Info = 3 };
inline constexpr unsigned long kLogInit = 0x1, kLogNet = 0x10;
using Logger = void (*)(LogLevel level, unsigned long subsystems, const char* file, int line,
                        const char* format, ...);

inline constexpr size_t kHandleBytes = 128;
inline constexpr uint32_t kMostRequests = 32;  // in flight on one connection
inline constexpr int kHostMemory = 0x1;

template <int kCapacity>
struct PhysicalDevices {
  int count;
  int indices[kCapacity];
};

template <int kVersion>
struct Properties;

template <>
struct Properties<8> {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_types;
  int registration_is_global;
  int megabits_per_second;
  int port;
  float latency;
  int most_connections;
  int most_grouped_receives;
  int offload_type;
  int offload_version;
};

template <int kCapacity>
struct PropertiesFromV9 {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_types;
  int registration_is_global;
  int force_flush;
  int megabits_per_second;
  int port;
  float latency;
  int most_connections;
  int most_grouped_receives;
  int offload_type;
  int offload_version;
  PhysicalDevices<kCapacity> physical_devices;
  size_t most_p2p_bytes;
  size_t most_collective_bytes;
};

template <>
struct Properties<10> : PropertiesFromV9<4> {};

template <>
struct Properties<11> : PropertiesFromV9<4> {
  int most_grouped_requests;
};

template <>
struct Properties<12> : PropertiesFromV9<8> {
  int most_grouped_requests;
  int16_t rail, plane;
};

// For an entry that NCCL lets a plugin leave null.
using Absent = void (*)();

// Versions 11 and 12. They have a context for each communicator.
template <int kVersion>
struct Net {
  const char* name;
  Result (*init)(void** context, uint64_t, void*, Logger logger, void*);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties<kVersion>* properties);
  Result (*listen)(void* context, int device, void* handle, void** listener);
  Result (*connect)(void* context, int device, void* handle, void** sender, void**);
  Result (*accept)(void* listener, void** receiver, void**);
  Result (*reg_mr)(void* connection, void* data, size_t bytes, int type, void** region);
  Absent reg_mr_dma_buf = nullptr;
  Result (*dereg_mr)(void* connection, void* region);
  Result (*isend)(void* sender, void* data, size_t bytes, int, void* region, void*, void** request);
  Result (*irecv)(void* receiver, int count, void** data, size_t* bytes, int*, void** regions,
                  void**, void** request);
  Result (*iflush)(void*, int, void**, int*, void**, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_send)(void* sender);
  Result (*close_recv)(void* receiver);
  Result (*close_listen)(void* listener);
  Absent get_device_mr = nullptr, irecv_consumed = nullptr, make_virtual_device = nullptr;
  Result (*finalize)(void* context);
  Absent set_net_attributes = nullptr;
};

template <>
struct Net<10> {
  const char* name;
  Result (*init)(Logger logger, void*);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties<10>* properties);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void*, void* handle, void** sender, void**);
  Result (*accept)(void* listener, void** receiver, void**);
  Result (*reg_mr)(void* connection, void* data, size_t bytes, int type, void** region);
  Absent reg_mr_dma_buf = nullptr;
  Result (*dereg_mr)(void* connection, void* region);
  Result (*isend)(void* sender, void* data, size_t bytes, int, void* region, void*, void** request);
  Result (*irecv)(void* receiver, int count, void** data, size_t* bytes, int*, void** regions,
                  void**, void** request);
  Result (*iflush)(void*, int, void**, int*, void**, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_send)(void* sender);
  Result (*close_recv)(void* receiver);
  Result (*close_listen)(void* listener);
  Absent get_device_mr = nullptr, irecv_consumed = nullptr, make_virtual_device = nullptr;
};

template <>
struct Net<8> {
  const char* name;
  Result (*init)(Logger logger);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties<8>* properties);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* handle, void** sender, void**);
  Result (*accept)(void* listener, void** receiver, void**);
  Result (*reg_mr)(void* connection, void* data, size_t bytes, int type, void** region);
  Absent reg_mr_dma_buf = nullptr;
  Result (*dereg_mr)(void* connection, void* region);
  Result (*isend)(void* sender, void* data, int bytes, int, void* region, void** request);
  Result (*irecv)(void* receiver, int count, void** data, int* bytes, int*, void** regions,
                  void** request);
  Result (*iflush)(void*, int, void**, int*, void**, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_send)(void* sender);
  Result (*close_recv)(void* receiver);
  Result (*close_listen)(void* listener);
  Absent get_device_mr = nullptr, irecv_consumed = nullptr;
};

}  // namespace mixcomm::nccl
