tandem_library(report tandem_logging)
target_link_libraries(tandem_report PRIVATE simdjson::simdjson)
file(GLOB assets CONFIGURE_DEPENDS assets/*.*)
embed_files(tandem_report report_assets ${assets})
