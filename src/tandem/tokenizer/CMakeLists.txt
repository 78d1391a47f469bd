tandem_library(tokenizer tandem_io simdjson::simdjson)
target_link_libraries(tandem_tokenizer PRIVATE utf8proc::utf8proc)
set_property(SOURCE formats/sentencepiece.cpp APPEND PROPERTY
  COMPILE_DEFINITIONS TANDEM_SENTENCEPIECE=$<BOOL:${TANDEM_SENTENCEPIECE}>)
if(TANDEM_SENTENCEPIECE)
  target_link_libraries(tandem_tokenizer PRIVATE sentencepiece_train sentencepiece)
endif()
