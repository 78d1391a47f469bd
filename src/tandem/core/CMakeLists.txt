tandem_library(core yaml-cpp::yaml-cpp spdlog::spdlog nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(tandem_core PRIVATE absl::strings)
