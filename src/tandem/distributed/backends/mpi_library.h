// Open MPI, loaded on first use. Linking it would cost every command the 0.4 s that its network
// libraries take to load, and they would install a SIGHUP handler, even under nohup.
#pragma once

#include <string>

namespace tandem::distributed {

// The mpirun that belongs to the library.
std::string find_mpirun();

void* get_mpi_symbol(const char* name);

[[noreturn]] void throw_mpi_unsupported();

}  // namespace tandem::distributed
