tandem_library(network tandem_swarm tandem_io)
target_link_libraries(tandem_network PRIVATE zenohc::shared)
