#pragma once

#include <CLI/CLI.hpp>

// Each function adds a subcommand to `app`, whose callback runs it.
namespace tandem::cli {

void add_train_command(CLI::App& app);
void add_generate_command(CLI::App& app);
void add_eval_command(CLI::App& app);
void add_tokenize_command(CLI::App& app);
void add_train_tokenizer_command(CLI::App& app);
void add_prepare_command(CLI::App& app);
void add_export_command(CLI::App& app);
void add_report_command(CLI::App& app);
void add_bench_command(CLI::App& app);
void add_doctor_command(CLI::App& app);
void add_translate_command(CLI::App& app);
void add_completion_command(CLI::App& app);
void add_swarm_command(CLI::App& app);

}  // namespace tandem::cli
