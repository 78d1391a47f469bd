cmake_minimum_required(VERSION 3.25...4.4)
project(tandem VERSION 0.2.0 LANGUAGES CXX)

option(TANDEM_CPU_KERNELS "Fused CPU kernels; needs oneDNN and Highway" ON)
option(TANDEM_ARROW "Compressed corpora and Parquet; needs Arrow with Parquet" ON)
option(TANDEM_CURL "Downloads of models and data; needs libcurl" ON)
option(TANDEM_SENTENCEPIECE "SentencePiece models, and training tokenizers; needs libsentencepiece" ON)
option(TANDEM_IMAGES "PNG and JPEG files; needs libpng, libjpeg-turbo 3 and libexif" ON)
option(TANDEM_MPI "Training on several processes; needs Open MPI 5" ON)
option(TANDEM_SWARM "Training with volunteers; needs Zenoh, OpenSSL and the CPU kernels" ON)
option(TANDEM_CUDA "NVIDIA GPUs; needs nvcc and a CUDA LibTorch" OFF)
option(TANDEM_TESTS "Tests and kernel benchmarks" ON)
option(TANDEM_UNITY "Compile several files as one" ON)
option(TANDEM_WERROR "Treat warnings as errors" OFF)

# nvcc takes no GCC 16, and a GPU host with no network builds with the tools that it has.
if(NOT TANDEM_CUDA AND (CMAKE_VERSION VERSION_LESS 4.4 OR
    (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)))
  message(FATAL_ERROR "Tandem needs CMake 4.4 and GCC 16, which ./run fetches")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

if(TANDEM_SWARM AND NOT TANDEM_CPU_KERNELS)
  message(FATAL_ERROR "TANDEM_SWARM needs TANDEM_CPU_KERNELS; turn both on or off")
endif()

# Each directory depends only on those before it.
set(directories core io kernels distributed tokenizer data logging runtime ops models optim checkpoint
  generation objectives eval train swarm tools cli)
if(NOT TANDEM_SWARM)
  list(REMOVE_ITEM directories swarm)
endif()
foreach(directory IN LISTS directories)
  add_subdirectory(src/tandem/${directory})
endforeach()
share_precompiled_header(tandem_ops tandem_runtime tandem_models tandem_optim tandem_generation
  tandem_swarm_peer)
share_precompiled_header(tandem_checkpoint tandem_objectives tandem_eval tandem_train tandem_translate)
# These spend their time inside other libraries, and compile much faster with less optimization.
foreach(target checkpoint objectives eval train logging report translate)
  target_compile_options(tandem_${target} PRIVATE -O1)
endforeach()
include(cmake/Install.cmake)

if(TANDEM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(TANDEM_CPU_KERNELS)
    add_subdirectory(bench/kernels)
  endif()
  if(TANDEM_CUDA)
    add_subdirectory(bench/trace)
  endif()
endif()
