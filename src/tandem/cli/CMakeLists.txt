tandem_library(cli tandem_translate tandem_report)
target_link_libraries(tandem_cli PRIVATE CLI11::CLI11)
if(TANDEM_SWARM)
  target_link_libraries(tandem_cli PRIVATE tandem_swarm_peer)
else()
  set_source_files_properties(swarm.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
# CLI11's templates dominate these files, and none of them is on a hot path.
target_compile_options(tandem_cli PRIVATE -O0)
target_precompile_headers(tandem_cli PRIVATE <CLI/CLI.hpp> <ATen/core/Tensor.h> <nlohmann/json.hpp>)
set_target_properties(tandem_cli PROPERTIES EXPORT_NAME tandem)

add_executable(tandem main.cpp)
target_link_libraries(tandem PRIVATE tandem_cli)
