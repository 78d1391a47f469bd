tandem_library(eval tandem_objectives)
target_link_libraries(tandem_eval PRIVATE pantor::inja re2::re2 utf8proc::utf8proc)
file(GLOB definitions CONFIGURE_DEPENDS tasks/builtin/*.yaml)
embed_files(tandem_eval builtin_tasks ${definitions})
