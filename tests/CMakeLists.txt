find_package(GTest REQUIRED)

# Fails a program in which a test skips for a reason that is not in allowed_skips.txt.
add_library(skip_check OBJECT EXCLUDE_FROM_ALL support/skip_check.cpp)
target_link_libraries(skip_check PRIVATE GTest::gtest)
target_compile_options(skip_check PRIVATE -O0)
target_compile_definitions(skip_check PRIVATE
  TANDEM_ALLOWED_SKIPS="${CMAKE_CURRENT_SOURCE_DIR}/allowed_skips.txt")

add_custom_target(tests)
add_dependencies(tests tandem)

# add_test_program(NAME SOURCES FILE... LIBRARIES LIBRARY...). Test code compiles in half the time
# unoptimized, and spends its own time inside the libraries.
function(add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  target_compile_options(${name} PRIVATE -O0)
  add_dependencies(tests ${name})
endfunction()

# unit/NAME/*.cpp is one program, test_NAME, that tests src/tandem/NAME.
foreach(directory IN LISTS directories)
  file(GLOB sources CONFIGURE_DEPENDS unit/${directory}/*.cpp)
  if(sources AND (TANDEM_CPU_KERNELS OR NOT directory STREQUAL kernels))
    string(REPLACE swarm swarm_transport library tandem_${directory})
    add_test_program(test_${directory} SOURCES ${sources} LIBRARIES ${library} skip_check GTest::gmock_main)
    add_test(NAME ${directory} COMMAND test_${directory} --gtest_brief=1)
  endif()
endforeach()

# These run on each device that is present, and again on the emulated GPU.
file(GLOB sources CONFIGURE_DEPENDS gpu/device/*.cpp)
add_library(device_tests OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(device_tests PUBLIC .)
target_link_libraries(device_tests PUBLIC tandem_train GTest::gmock_main)
target_compile_options(device_tests PRIVATE -O0)
add_executable(test_device EXCLUDE_FROM_ALL)
target_link_libraries(test_device PRIVATE device_tests skip_check)
add_test(NAME device COMMAND test_device --gtest_brief=1)
add_dependencies(tests test_device)
# A CUDA build has the real kernels under the same names.
if(NOT TANDEM_CUDA)
  add_subdirectory(gpu/emulation)
endif()

# The programs through which the Python tests reach library code.
add_test_program(probe_bucket SOURCES drivers/bucket.cpp LIBRARIES tandem_io)
add_test_program(probe_gradients SOURCES drivers/gradients.cpp LIBRARIES tandem_checkpoint tandem_objectives)
add_test_program(probe_optimizer SOURCES drivers/optimizer.cpp LIBRARIES tandem_checkpoint)
add_test_program(probe_sources SOURCES drivers/sources.cpp LIBRARIES tandem_data)
add_test_program(probe_tokenizer SOURCES drivers/tokenizer.cpp LIBRARIES tandem_data)
add_test_program(probe_transport SOURCES drivers/transport.cpp LIBRARIES tandem_distributed)
if(TANDEM_SWARM)
  # It takes the swarm's options without the rest of tandem_train, which would load LibTorch.
  add_test_program(probe_averaging
    SOURCES drivers/averaging.cpp ${PROJECT_SOURCE_DIR}/src/tandem/train/config/swarm_options.cpp
    LIBRARIES tandem_swarm_transport)
  # A benchmark and a simulation, whose time is spent in their own code.
  set_source_files_properties(drivers/averaging.cpp unit/swarm/simulation.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()

foreach(preload faults fork_server)
  add_library(${preload} MODULE EXCLUDE_FROM_ALL drivers/${preload}.cpp)
  set_target_properties(${preload} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(tests ${preload})
endforeach()

# Known here for the linter. The tests build it as a project of its own.
add_library(own_model OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/own-model/main.cpp)
target_link_libraries(own_model PRIVATE tandem_cli)

# It links only where Clang has -fsanitize=fuzzer-no-link among its flags, as in `./run soak`.
if(TANDEM_SWARM)
  add_executable(fuzz EXCLUDE_FROM_ALL soak/fuzz.cpp unit/swarm/simulation.cpp)
  target_include_directories(fuzz PRIVATE .)
  target_link_libraries(fuzz PRIVATE tandem_data tandem_checkpoint tandem_swarm_protocol)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
