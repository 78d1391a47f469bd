#include "tandem/train/config/foreign_keys.h"

#include <algorithm>
#include <ranges>
#include <string_view>

namespace tandem::train {
namespace {

struct ForeignKeys {
  // Separated by spaces. A name matches a key's last component, or with a dot, the entire key.
  std::string_view names;
  std::string_view advice;
};

constexpr ForeignKeys kForeignKeys[] = {
    {"gradient_accumulation_steps gradient_accumulation grad_accum accumulate_grad_batches "
     "accumulation_steps",
     "gradients are accumulated automatically: set train.batch to the sequences per optimizer step "
     "(batch size x accumulation steps x devices), and optionally train.micro_batch"},
    {"per_device_train_batch_size micro_batch_size",
     "use train.micro_batch for the sequences per forward pass, and train.batch for those per "
     "optimizer step"},
    {"batch_size global_batch_size train_batch_size",
     "use train.batch, the sequences per optimizer step over all ranks"},
    {"num_train_epochs num_epochs max_epochs", "use train.epochs"},
    {"max_steps max_iters num_train_steps", "use train.steps"},
    {"learning_rate", "use optimizer.lr"},
    {"min_lr", "use schedule.end_lr"},
    {"lr_scheduler_type lr_scheduler", "use schedule.name"},
    {"warmup_steps warmup_iters num_warmup_steps", "use schedule.warmup"},
    {"warmup_ratio", "use schedule.warmup, which counts optimizer steps"},
    {"max_grad_norm grad_clip gradient_clipping gradient_clip_val", "use optimizer.clip_norm"},
    {"optim", "use optimizer.name"},
    {"adam_beta1", "use optimizer.beta1"},
    {"adam_beta2", "use optimizer.beta2"},
    {"betas", "use optimizer.beta1 and optimizer.beta2"},
    {"adam_epsilon", "use optimizer.eps"},
    {"gradient_checkpointing activation_checkpointing", "use train.recompute"},
    {"bf16 fp16 mixed_precision dtype torch_dtype", "use train.precision"},
    {"max_length max_seq_length max_seq_len seq_len seq_length sequence_len block_size cutoff_len",
     "use data.length"},
    {"packing sample_packing",
     "examples are always packed, and attend only to themselves; remove it"},
    {"train_on_inputs completion_only_loss assistant_only_loss",
     "data.objective decides which tokens are in the loss"},
    {"dataset datasets dataset_name train_file data_files", "use data.train"},
    {"validation_file eval_dataset", "use data.validation"},
    {"val_set_size val_size", "use data.holdout"},
    {"validation_split_percentage", "use data.holdout, which is a fraction"},
    {"dataset_text_field text_column", "use data.field"},
    {"model_name_or_path base_model model_name model.name model.path", "use model.from"},
    {"tokenizer_name", "use tokenizer"},
    {"output_dir out_dir", "use output"},
    {"resume_from_checkpoint",
     "the same command resumes a run; to continue another run, use start.from"},
    {"save_steps save_interval", "use checkpoint.every"},
    {"save_total_limit", "use checkpoint.keep_last"},
    {"eval_steps eval_interval", "use eval.every"},
    {"early_stopping_patience", "use eval.patience"},
    {"metric_for_best_model", "use eval.best"},
    {"logging_steps log_interval", "use log.every"},
    {"report_to wandb_project", "use log.wandb.project or log.tensorboard"},
    {"lora_r lora_rank lora.r", "use lora.rank"},
    {"lora_alpha", "use lora.alpha"},
    {"lora_target_modules target_modules lora_target", "use lora.targets"},
    {"modules_to_save lora_modules_to_save", "use lora.train"},
    {"lora_dropout lora.dropout",
     "adapters have no dropout, and no option is equivalent; remove it"},
    {"load_in_4bit load_in_8bit",
     "frozen weights are not quantized, and no option is equivalent; remove it"},
    {"nproc_per_node num_processes", "use parallel.processes"},
    {"tensor_parallel_size", "use parallel.tensor"}};

}  // namespace

std::string find_foreign_key_advice(const std::string& key) {
  const std::string_view last_component = std::string_view(key).substr(key.rfind('.') + 1);
  for (const auto& [names, advice] : kForeignKeys) {
    for (const auto range : std::views::split(names, ' ')) {
      const std::string_view name(range);
      if (name == key || name == last_component) return std::string(advice);
    }
  }
  return "";
}

}  // namespace tandem::train
