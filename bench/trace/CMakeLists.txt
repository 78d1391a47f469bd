# The CUPTI that came with LibTorch.
find_path(cupti_INCLUDE_DIR cupti.h HINTS ${wheel_libraries}/../include)
find_library(cupti_LIBRARY NAMES libcupti.so.${CUDAToolkit_VERSION_MAJOR} HINTS ${wheel_libraries})
if(cupti_INCLUDE_DIR AND cupti_LIBRARY)
  add_library(kernel_trace MODULE EXCLUDE_FROM_ALL kernel_trace.cpp)
  target_include_directories(kernel_trace SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${cupti_INCLUDE_DIR})
  target_link_libraries(kernel_trace PRIVATE ${cupti_LIBRARY})
  set_target_properties(kernel_trace PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()
