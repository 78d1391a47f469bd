find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(CLI11 REQUIRED)
find_package(Crc32c REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(simdjson REQUIRED)
find_package(spdlog REQUIRED)
find_package(utf8proc REQUIRED)
find_package(yaml-cpp REQUIRED)

# xxHash's packages ship no CMake files.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
add_library(xxhash UNKNOWN IMPORTED)
set_target_properties(xxhash PROPERTIES
  IMPORTED_LOCATION ${XXHASH_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${XXHASH_INCLUDE_DIR})

# A CUDA LibTorch also enables the CUDA language, with targets and flags for code that includes its
# headers. Our kernels include none, and choose their own.
set(TORCH_CUDA_ARCH_LIST 8.0)
set(own_cuda_flags "${CMAKE_CUDA_FLAGS}")
find_package(Torch 2.11 REQUIRED)
set(CMAKE_CUDA_FLAGS "${own_cuda_flags}")
if(TANDEM_CUDA)
  if(NOT TARGET torch_cuda)
    message(FATAL_ERROR "TANDEM_CUDA is on, but the LibTorch in ${Torch_DIR} has no CUDA")
  endif()
  find_package(CUDAToolkit REQUIRED)
  set(CMAKE_CUDA_STANDARD 20)
  # PyPI's LibTorch loads its own cuBLAS, which needs the cuBLASLt that came with it.
  get_filename_component(wheel_libraries
    ${TORCH_INSTALL_PREFIX}/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib ABSOLUTE)
  if(EXISTS ${wheel_libraries})
    list(PREPEND CMAKE_BUILD_RPATH ${wheel_libraries})
  endif()
endif()

if(TANDEM_CPU_KERNELS)
  find_package(dnnl REQUIRED)
  find_package(hwy REQUIRED)
endif()
if(TANDEM_ARROW)
  find_package(Arrow REQUIRED)
endif()
if(TANDEM_CURL)
  find_package(CURL REQUIRED)
endif()
