// Run under mpirun: every rank exchanges seeded messages with every other and checks each byte.
//   probe_transport BYTES...   one message of each size in each direction
#include <algorithm>
#include <chrono>
#include <format>
#include <iostream>
#include <thread>

#include "tandem/distributed/job.h"

namespace {

using namespace tandem::distributed;

std::vector<uint8_t> make_pattern(int from, int to, int64_t bytes) {
  std::vector<uint8_t> values(bytes);
  for (int64_t i = 0; i < bytes; ++i) values[i] = i + (i >> 8) + (i >> 24) + 3 * from + 5 * to;
  return values;
}

// Returns whether the bytes arrived while this thread made no calls to the transport.
bool exchange_all(Transport& transport, int tag, int64_t bytes) {
  const int rank = transport.rank();
  std::vector<std::vector<uint8_t>> send_buffers(transport.size()),
      receive_buffers(transport.size());
  std::vector<Message> sends, receives;
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == rank) continue;
    send_buffers[peer] = make_pattern(rank, peer, bytes);
    receive_buffers[peer] = make_pattern(peer, rank, bytes);
    for (uint8_t& value : receive_buffers[peer]) ++value;
    sends.push_back({peer, send_buffers[peer].data(), bytes});
    receives.push_back({peer, receive_buffers[peer].data(), bytes});
  }
  const auto has_received_all = [&] {
    return std::ranges::all_of(receives, [&](const Message& m) {
      return receive_buffers[m.peer] == make_pattern(m.peer, rank, bytes);
    });
  };
  const auto work = transport.batch_isend_irecv(tag, sends, receives);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!has_received_all() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  const bool received_in_background = has_received_all();
  work->wait();
  return received_in_background && work->is_completed();
}

}  // namespace

int main(int argc, char** argv) try {
  if (!get_launched_world_size()) {
    std::cout << "alone\n";
    return 0;
  }
  const auto transport = std::make_unique<Job>(FailureHandlers{
      [](const Failure& failure) { std::cerr << "error: " + failure.message + '\n'; }, std::_Exit});
  transport->set_timeouts({});
  for (int i = 1; i < argc; ++i) {
    if (!exchange_all(*transport, i % 16, std::stoll(argv[i]))) return 1;
  }
  std::cout << std::format("rank {} of {}, {} here\n", transport->rank(), transport->size(),
                           transport->local_size());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
