cmake_minimum_required(VERSION 3.24)
project(mixcomm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(SANITIZE "" CACHE STRING "What to pass to -fsanitize=; see scripts/sanitize")
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  # ThreadSanitizer ignores fences. Ours order only wake-ups, never data.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${SANITIZE})
endif()

# Everything but the bindings: this part knows nothing of Python.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER runtime_sources EXCLUDE REGEX "csrc/python/[^/]*$|_avx[0-9]+\\.cpp$")
add_library(runtime STATIC ${runtime_sources})
target_include_directories(runtime PUBLIC csrc)
target_link_libraries(runtime PUBLIC Threads::Threads)
# Fused multiply-adds would make the bits of a result depend on the CPU.
target_compile_options(runtime PUBLIC -Wall -Wextra -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  file(GLOB avx2_sources CONFIGURE_DEPENDS csrc/kernels/*_avx2.cpp)
  file(GLOB avx512_sources CONFIGURE_DEPENDS csrc/kernels/*_avx512.cpp)
  target_sources(runtime PRIVATE ${avx2_sources} ${avx512_sources})
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(${avx512_sources} PROPERTIES COMPILE_OPTIONS "-mavx512bw")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE runtime)
install(TARGETS _core LIBRARY DESTINATION mixcomm)

if(SANITIZE)
  foreach(program threads fuzz)
    add_executable(${program} tests/core/${program}.cpp)
    target_link_libraries(${program} PRIVATE runtime)
  endforeach()
endif()
