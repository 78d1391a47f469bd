add_subdirectory(protocol)
add_subdirectory(transport)
add_subdirectory(peer)
