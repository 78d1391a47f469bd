#include "tandem/runtime/nccl.h"

#include <algorithm>
#include <cstdlib>

#include "tandem/core/error.h"
#include "tandem/distributed/process_group.h"
#include "tandem/io/file.h"
#include "tandem/runtime/gpu.h"

#if TANDEM_CUDA
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>
#endif

namespace tandem::runtime {

#if TANDEM_CUDA
namespace {

using distributed::Message;
using distributed::Work;

void check(ncclResult_t result) {
  if (result != ncclSuccess)
    throw std::runtime_error(std::string("NCCL: ") + ncclGetErrorString(result));
}

class NcclWork final : public Work {
 public:
  // Always false with GPU messages: otherwise a rank's next operation would depend on timing.
  bool is_completed() override {
    return !completion_event.isCreated() && host_work->is_completed();
  }
  void wait() override {
    completion_event.block(c10::cuda::getCurrentCUDAStream());
    host_work->wait();
  }

  std::unique_ptr<Work> host_work;
  c10::cuda::CUDAEvent completion_event;
};

class NcclTransport final : public distributed::Transport {
 public:
  NcclTransport(distributed::Transport& host, const distributed::ProcessGroup& world)
      : host_(host) {
    ncclUniqueId id{};
    if (world.is_root()) check(ncclGetUniqueId(&id));
    world.broadcast({id.internal, sizeof id.internal}).copy(id.internal, sizeof id.internal);
    check(ncclCommInitRank(&communicator_, size(), id, rank()));
  }
  // After a failure, in-flight messages may never arrive.
  ~NcclTransport() override {
    std::uncaught_exceptions() > 0 ? ncclCommAbort(communicator_) : ncclCommDestroy(communicator_);
  }

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }
  int local_size() const override { return host_.local_size(); }
  int local_rank() const override { return host_.local_rank(); }

  std::unique_ptr<Work> batch_isend_irecv(int tag, const std::vector<Message>& sends,
                                          const std::vector<Message>& receives) override {
    // A link failure is reported only by this call.
    ncclResult_t async_error = ncclSuccess;
    check(ncclCommGetAsyncError(communicator_, &async_error));
    check(async_error);
    auto work = std::make_unique<NcclWork>();
    std::vector<Message> host_sends = sends, host_receives = receives;
    const auto on_gpu = [](const Message& message) { return message.on_gpu; };
    if (std::erase_if(host_sends, on_gpu) + std::erase_if(host_receives, on_gpu) > 0) {
      c10::cuda::CUDAEvent compute_event;
      compute_event.record(c10::cuda::getCurrentCUDAStream());
      compute_event.block(stream_);
      check(ncclGroupStart());
      for (const auto& [peer, data, bytes, is_gpu_message] : sends) {
        if (is_gpu_message && bytes > 0)
          check(ncclSend(data, bytes, ncclUint8, peer, communicator_, stream_));
      }
      for (const auto& [peer, data, bytes, is_gpu_message] : receives) {
        if (is_gpu_message && bytes > 0)
          check(ncclRecv(data, bytes, ncclUint8, peer, communicator_, stream_));
      }
      check(ncclGroupEnd());
      work->completion_event.record(stream_);
    }
    work->host_work = host_.batch_isend_irecv(tag, host_sends, host_receives);
    return work;
  }

 private:
  distributed::Transport& host_;
  c10::cuda::CUDAStream stream_ = c10::cuda::getStreamFromPool(/*isHighPriority=*/true);
  ncclComm_t communicator_ = nullptr;
};

}  // namespace
#endif

std::unique_ptr<distributed::Transport> create_gpu_transport(distributed::Transport* host,
                                                             DeviceKind kind) {
  // An emulated GPU's tensors are sent as the CPU's are.
  if (host == nullptr || is_gpu(c10::kCPU)) return nullptr;
  const distributed::ProcessGroup world = distributed::DeviceMesh(host, 1).world;
  const int device_count = kind == DeviceKind::kCpu ? 0 : get_gpu_count();
  if (world.all_reduce_max(device_count) == 0) return nullptr;
  const bool share_gpus = device_count > 0 && io::get_env("TANDEM_SHARE_GPUS") == "1";
  const int device_index = share_gpus ? host->local_rank() % device_count : host->local_rank();
  if (const int64_t rank = world.all_reduce_max(device_index < device_count ? -1 : world.rank());
      rank >= 0) {
    throw UserError(
        "rank {} has no dedicated GPU; start at most one rank per GPU on each host, make all GPUs "
        "visible to each rank, or use the device cpu",
        rank);
  }
  // NCCL rejects two ranks on one GPU unless they have different host IDs.
  if (share_gpus) ::setenv("NCCL_HOSTID", std::to_string(world.rank()).c_str(), /*replace=*/1);
  set_gpu_index(device_index);
  resolve_device(kind, Precision::kAuto);
#if TANDEM_CUDA
  return std::make_unique<NcclTransport>(*host, world);
#else
  return nullptr;
#endif
}

}  // namespace tandem::runtime
