add_library(tandem_settings INTERFACE)
# The installed headers are found both as <tandem/models/family.h> and as "models/family.h".
target_include_directories(tandem_settings INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src> $<INSTALL_INTERFACE:include> $<INSTALL_INTERFACE:include/tandem>)
target_compile_features(tandem_settings INTERFACE cxx_std_23)
install(TARGETS tandem_settings EXPORT tandem)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${TANDEM_WERROR}>>:-Werror>)
# PyPI's LibTorch exports its own copy of std::filesystem, whose remove_all crashes. The C++
# library must come before it.
target_link_options(tandem_settings INTERFACE "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
target_compile_definitions(tandem_settings INTERFACE
  TANDEM_VERSION="${PROJECT_VERSION}"
  TANDEM_CPU_KERNELS=$<BOOL:${TANDEM_CPU_KERNELS}>
  TANDEM_ARROW=$<BOOL:${TANDEM_ARROW}>
  TANDEM_CURL=$<BOOL:${TANDEM_CURL}>
  TANDEM_SWARM=$<BOOL:${TANDEM_SWARM}>
  TANDEM_CUDA=$<BOOL:${TANDEM_CUDA}>)

# tandem_library(NAME LIBRARY...): the .cpp files in and below the current directory, as tandem_NAME.
# Most of a file's compile time goes to the headers and templates that it shares with its neighbours,
# so they are compiled in unity batches, and their private names must differ.
function(tandem_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX "/main.cpp$")
  add_library(tandem_${name} STATIC ${sources})
  target_link_libraries(tandem_${name} PUBLIC tandem_settings ${ARGN})
  set_target_properties(tandem_${name} PROPERTIES UNITY_BUILD ${TANDEM_UNITY} UNITY_BUILD_BATCH_SIZE 12)
  install(TARGETS tandem_${name} EXPORT tandem)
endfunction()

# LibTorch's tensor and the JSON library take longer to read than most files do to compile, so the
# targets that use both share one precompiled header.
function(share_precompiled_header first)
  target_precompile_headers(${first} PRIVATE <ATen/core/Tensor.h> <nlohmann/json.hpp> <format>
    <filesystem> <ranges>)
  foreach(target IN LISTS ARGN)
    if(TARGET ${target})
      target_precompile_headers(${target} REUSE_FROM ${first})
    endif()
  endforeach()
endfunction()

# embed_files(TARGET NAME FILE...): the target can include NAME.inc, which lists {"file name", "text"}.
function(embed_files target name)
  set(entries "")
  foreach(file IN LISTS ARGN)
    file(READ ${file} text)
    cmake_path(GET file FILENAME file_name)
    string(APPEND entries "{\"${file_name}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  # This keeps the file's time unless its text changes.
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "@entries@" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
