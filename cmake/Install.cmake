# CMake pads the library path of a program that it is to install with empty entries, and the loader
# takes those for the working directory. So the program that runs from the build is a link of its own.
add_executable(tandem_to_install src/tandem/cli/main.cpp)
target_link_libraries(tandem_to_install PRIVATE tandem_cli)
set_target_properties(tandem_to_install PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
add_dependencies(tandem tandem_to_install)
install(PROGRAMS $<TARGET_FILE:tandem_to_install> TYPE BIN RENAME tandem)

# For find_package(tandem).
include(CMakePackageConfigHelpers)
configure_file(cmake/tandemConfig.cmake.in tandemConfig.cmake @ONLY)
write_basic_package_version_file(tandemConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT tandem NAMESPACE tandem:: FILE tandemTargets.cmake DESTINATION lib/cmake/tandem)
install(FILES ${PROJECT_BINARY_DIR}/tandemConfig.cmake ${PROJECT_BINARY_DIR}/tandemConfigVersion.cmake
  cmake/Dependencies.cmake DESTINATION lib/cmake/tandem)

# install_header(PATH): a public header, and the headers that it includes.
function(install_header path)
  get_property(installed GLOBAL PROPERTY installed_headers)
  if(path IN_LIST installed)
    return()
  endif()
  set_property(GLOBAL APPEND PROPERTY installed_headers ${path})
  cmake_path(GET path PARENT_PATH directory)
  install(FILES src/${path} DESTINATION include/${directory})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/${path})
  file(STRINGS src/${path} includes REGEX "^#include \"tandem/")
  list(TRANSFORM includes REPLACE "^#include \"(.*)\"" "\\1")
  foreach(include IN LISTS includes)
    install_header(${include})
  endforeach()
endfunction()
foreach(header cli/program models/family models/image_model models/llama_style models/rope ops/autograd)
  install_header(tandem/${header}.h)
endforeach()

# The small recipes train on the docs and the sources.
install(DIRECTORY recipes examples docs src DESTINATION share/tandem)

# install_output(FILE ARGUMENTS): what `tandem ARGUMENTS` prints.
function(install_output file arguments)
  cmake_path(GET file PARENT_PATH directory)
  install(DIRECTORY DESTINATION ${directory})
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:tandem>\" ${arguments} COMMAND_ERROR_IS_FATAL ANY
    OUTPUT_FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${file}\")")
endfunction()
install_output(share/tandem/recipe.schema.json "train --schema")
install_output(share/bash-completion/completions/tandem "completion bash")
install_output(share/fish/vendor_completions.d/tandem.fish "completion fish")
