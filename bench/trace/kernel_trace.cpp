// Records each CUDA kernel launch of any program, through CUPTI injection:
//
//   CUDA_INJECTION64_PATH=$PWD/libkernel_trace.so KERNEL_TRACE=trace.tsv PROGRAM...
//
// Each line of trace.tsv has a start and an end in nanoseconds, and the kernel's name. The file is
// flushed every 100 ms, so the program may be killed. bench/gpu/throughput.py summarizes it.
#include <cupti.h>

#include <cstdio>
#include <cstdlib>

namespace {

FILE* output_file = nullptr;

void CUPTIAPI allocate_buffer(uint8_t** buffer, size_t* size, size_t* max_record_count) {
  *size = 64 << 10;
  *buffer = static_cast<uint8_t*>(std::aligned_alloc(8, *size));
  *max_record_count = 0;
}

void CUPTIAPI write_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer,
                           size_t /*size*/, size_t valid_size) {
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer, valid_size, &record) == CUPTI_SUCCESS;) {
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    std::fprintf(output_file, "%lu\t%lu\t%s\n", kernel->start, kernel->end, kernel->name);
  }
  std::fflush(output_file);
  std::free(buffer);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the driver calls it by this name
extern "C" int InitializeInjection() {
  const char* path = std::getenv("KERNEL_TRACE");
  output_file = std::fopen(path != nullptr ? path : "trace.tsv", "w");
  if (output_file == nullptr) return 0;
  cuptiActivityRegisterCallbacks(allocate_buffer, write_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  cuptiActivityFlushPeriod(100);
  return 1;
}
