#include "tandem/distributed/backends/mpi_library.h"

#include <dlfcn.h>

#include "tandem/core/error.h"
#include "tandem/io/file.h"

namespace tandem::distributed {
namespace {

// If the program's libraries are from a conda environment, Open MPI is loaded from there too, since
// the build environment may no longer exist.
io::Path find_mpi_file(const char* relative_path, const char* build_time_path) {
  if (!TANDEM_MPI) throw_mpi_unsupported();
  Dl_info xxhash{};
  if (::dladdr(::dlsym(RTLD_DEFAULT, "XXH_versionNumber"), &xxhash) == 0) return build_time_path;
  const io::Path prefix = canonical(io::Path(xxhash.dli_fname)).parent_path().parent_path();
  return exists(prefix / "conda-meta") && exists(prefix / relative_path) ? prefix / relative_path
                                                                         : build_time_path;
}

void* load_mpi_library() {
  ::setenv("UCX_DEBUG_SIGNO", "0", /*replace=*/0);  // by default SIGHUP
  void* library =
      ::dlopen(find_mpi_file("lib/libmpi.so", TANDEM_LIBMPI).c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) throw UserError("cannot load Open MPI: {}", ::dlerror());
  return library;
}

}  // namespace

std::string find_mpirun() { return find_mpi_file("bin/mpirun", TANDEM_MPIRUN); }

void* get_mpi_symbol(const char* name) {
  static void* const library = load_mpi_library();
  void* address = ::dlsym(library, name);
  if (address == nullptr) throw UserError("Open MPI 5 is needed, but {}", ::dlerror());
  return address;
}

void throw_mpi_unsupported() {
  throw UserError("this build runs only one process; build it with TANDEM_MPI=ON, as ./run does");
}

}  // namespace tandem::distributed
