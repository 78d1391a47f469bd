// probe_averaging VALUES CODEC ROUNDS PORT...: a swarm's averaging with no model, one process per
// port. For each round, each process prints the seconds from encoding its update to decoding the
// sum, and the maximum error of that sum.
#include <spdlog/spdlog.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <format>
#include <iostream>

#include "tandem/swarm/protocol/compressor.h"
#include "tandem/swarm/transport/node_runner.h"

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

void run_averaging_peer(const Strings& arguments, const swarm::Credentials& authority,
                        size_t index) {
  const int64_t size = std::stoll(arguments[0]), rounds = std::stoll(arguments[2]);
  const Strings ports(arguments.begin() + 3, arguments.end());
  train::SwarmOptions settings;
  Options options;
  settings.register_options(options);
  options.assign("swarm.codec=" + arguments[1]);
  settings.shared.min_trainer_count = std::ssize(ports);

  std::vector<float> update(size), sum(size);
  for (int64_t i = 0; i < size; ++i) update[i] = RandomKey().uniform(i) - 0.5;
  swarm::Compressor compressor({{1, size}}, settings.shared, rounds);
  const std::string address = "127.0.0.1:" + ports[index];
  // One sample per peer and round.
  swarm::NodeRunner node_runner(
      "probe-" + ports[index],
      {.credentials = swarm::issue_certificate(authority, ports[index], 3600),
       .listen = address,
       .announce = address,
       .address_book = {{"127.0.0.1:" + ports[0]}}},
      {.sample_count = rounds * std::ssize(ports),
       .samples_per_round = std::ssize(ports),
       .get_layout = [&](int64_t round) -> const swarm::ChunkLayout& {
         return compressor.get_layout(round);
       },
       .options = settings.shared},
      {.head = swarm::Head()});

  Clock::time_point start;
  while (!node_runner.is_done()) {
    const auto task = node_runner.take_task();
    if (!task) continue;
    swarm::TaskResult result;
    if (std::holds_alternative<swarm::ComputeTask>(*task)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    } else if (const auto* encode = std::get_if<swarm::EncodeTask>(&*task)) {
      start = Clock::now();
      auto [chunks, norm] = compressor.encode_update(encode->round, update.data());
      result = {std::move(chunks), norm, {.target_count = 1}};
    } else if (const auto* apply = std::get_if<swarm::ApplyTask>(&*task)) {
      compressor.decode_sum(apply->head.round, apply->sums, apply->is_included, sum.data());
      const std::chrono::duration<double> seconds = Clock::now() - start;
      const size_t contributor_count = apply->commit.contributors.size();
      float error = 0;
      for (int64_t i = 0; i < size; i += 997)
        error = std::max(error, std::abs(sum[i] / contributor_count - update[i]));
      std::cout << std::format(R"({{"round": {}, "terms": {}, "seconds": {}, "error": {}}})"
                               "\n",
                               apply->head.round, contributor_count, seconds.count(), error)
                << std::flush;
    }
    node_runner.finish_task(*task, std::move(result));
  }
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) try {
  spdlog::set_level(spdlog::level::off);
  const tandem::Strings arguments(argv + 1, argv + argc);
  const auto authority = tandem::swarm::create_authority();
  for (size_t index = 0; index + 3 < arguments.size(); ++index) {
    if (::fork() != 0) continue;
    tandem::run_averaging_peer(arguments, authority, index);
    return 0;
  }
  int status = 0;
  while (::wait(&status) > 0 && status == 0) {
  }
  return status == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
