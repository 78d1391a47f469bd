tandem_library(logging tandem_io)
target_link_libraries(tandem_logging PRIVATE simdjson::simdjson)
embed_files(tandem_logging wandb_client ${CMAKE_CURRENT_SOURCE_DIR}/wandb_client.py)
