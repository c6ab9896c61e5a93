cmake_minimum_required(VERSION 3.24)
project(mixcomm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

set(SANITIZE "" CACHE STRING "What to pass to -fsanitize=; see scripts/build-core")
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  # ThreadSanitizer ignores fences. Ours order only wake-ups, never data.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${SANITIZE})
endif()

# Everything but the bindings and the plugin: this part knows nothing of Python or NCCL.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER runtime_sources EXCLUDE REGEX "csrc/(python|nccl_plugin)/[^/]*$|_avx[0-9]+\\.cpp$")
add_library(runtime STATIC ${runtime_sources})
target_include_directories(runtime PUBLIC csrc)
target_link_libraries(runtime PUBLIC Threads::Threads)
# Fused multiply-adds would make the bits of a result depend on the CPU.
target_compile_options(runtime PUBLIC -Wall -Wextra -ffp-contract=off)

# Parsing these anew for each file would be a third of the build.
set(standard_headers <algorithm> <atomic> <chrono> <deque> <functional> <map> <memory> <mutex>
  <optional> <span> <string> <thread> <vector>)
target_precompile_headers(runtime PRIVATE ${standard_headers})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  file(GLOB avx2_sources CONFIGURE_DEPENDS csrc/kernels/*_avx2.cpp)
  file(GLOB avx512_sources CONFIGURE_DEPENDS csrc/kernels/*_avx512.cpp)
  target_sources(runtime PRIVATE ${avx2_sources} ${avx512_sources})
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(${avx512_sources} PROPERTIES COMPILE_OPTIONS "-mavx512bw")
  set_source_files_properties(${avx2_sources} ${avx512_sources}
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()

# Our libraries are loaded beside others, whose C++ runtime may not be the one that a wheel holds.
function(export_only target pattern)
  set(map ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${map} CONTENT "{ global: ${pattern}; local: *; };")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${map}")
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${map})
endfunction()

option(BINDINGS "Build the Python extension" ON)
if(BINDINGS)
  # That component, and with it STABLE_ABI, takes effect only as scripts/build-wheels asks for it.
  find_package(Python 3.10 REQUIRED
    COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  nanobind_add_module(_core STABLE_ABI NB_DOMAIN mixcomm NOMINSIZE NB_SUPPRESS_WARNINGS
    ${binding_sources})
  target_link_libraries(_core PRIVATE runtime)
  target_precompile_headers(_core PRIVATE ${standard_headers} csrc/python/python.h)
  export_only(_core PyInit__core)
  install(TARGETS _core LIBRARY DESTINATION mixcomm)
endif()

# The extension holds nanobind and its hash map, whose licences ask that their notices go with it.
if(BINDINGS AND SKBUILD)
  set(notices ${SKBUILD_METADATA_DIR}/licenses)
  file(GLOB nanobind_license ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${nanobind_license} DESTINATION ${notices}/nanobind)
  # That header begins with its notice.
  install(FILES ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h DESTINATION ${notices}/robin_map)
endif()

file(GLOB plugin_sources CONFIGURE_DEPENDS csrc/nccl_plugin/*.cpp)
add_library(nccl-net-mixcomm MODULE ${plugin_sources})
target_link_libraries(nccl-net-mixcomm PRIVATE runtime)
# Compiled as one file, it parses the standard headers only once.
set_target_properties(nccl-net-mixcomm PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
export_only(nccl-net-mixcomm ncclNetPlugin_v*)
install(TARGETS nccl-net-mixcomm LIBRARY DESTINATION mixcomm)

# The test programs, which scripts/build-core asks for by name.
foreach(program consensus fuzz kernels threads)
  add_executable(${program} EXCLUDE_FROM_ALL tests/core/${program}.cpp)
  target_link_libraries(${program} PRIVATE runtime)
endforeach()
add_executable(nccl_proxy EXCLUDE_FROM_ALL tests/core/nccl_proxy.cpp)
target_include_directories(nccl_proxy PRIVATE csrc)
target_link_libraries(nccl_proxy PRIVATE ${CMAKE_DL_LIBS})
