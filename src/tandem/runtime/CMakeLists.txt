tandem_library(runtime tandem_kernels tandem_distributed torch OpenMP::OpenMP_CXX)
if(TANDEM_CUDA)
  target_link_libraries(tandem_runtime PRIVATE nccl)
endif()
