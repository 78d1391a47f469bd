tandem_library(distributed tandem_io ${CMAKE_DL_LIBS})
target_compile_definitions(tandem_distributed PRIVATE TANDEM_MPI=$<BOOL:${TANDEM_MPI}>)
set_source_files_properties(backends/mpi_library.cpp PROPERTIES COMPILE_DEFINITIONS
  "TANDEM_LIBMPI=\"${MPI_mpi_LIBRARY}\";TANDEM_MPIRUN=\"${MPIEXEC_EXECUTABLE}\"")
if(TANDEM_MPI)
  # The library is loaded at run time, so only its header is needed.
  target_include_directories(tandem_distributed SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(tandem_distributed PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()
