"""A tiny pretrained Llama with a byte-level tokenizer, and its loss in Tandem and transformers."""

import json

import torch
import transformers
from program import run_program
from runs import EOS_TOKEN_ID, compute_mean_loss
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

TEXT = "the small cat sees a red ball and runs."
LLAMA_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
CHAT_MARKERS = ["<|im_start|>", "<|im_end|>"]


def save_byte_tokenizer(directory, special_tokens=(), chat_template=None):
    """The ids of the `bytes` tokenizer, followed by `special_tokens`."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *special_tokens])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=chat_template
    ).save_pretrained(directory)


def make_llama(seed=0, **settings):
    torch.manual_seed(seed)
    defaults = {
        "vocab_size": EOS_TOKEN_ID + 1,
        "bos_token_id": EOS_TOKEN_ID,
        "eos_token_id": EOS_TOKEN_ID,
    }
    config = transformers.LlamaConfig(**defaults | LLAMA_SIZES | settings, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval()


def save_llama(directory, dtype=torch.float32, seed=0, **settings):
    model = make_llama(seed, **settings)
    model.to(dtype).save_pretrained(directory)
    save_byte_tokenizer(directory)
    return directory


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval()


def compute_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([[*TEXT.encode(), EOS_TOKEN_ID]])).logits


def assert_same_logits(actual_model, expected_model):
    actual, expected = compute_logits(actual_model), compute_logits(expected_model)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def compute_text_loss(model):
    with torch.no_grad():
        return compute_mean_loss(model.eval(), [[*TEXT.encode(), EOS_TOKEN_ID]]).item()


def evaluate_text_loss(directory, scratch_directory, **options):
    data_file = scratch_directory / "text.txt"
    data_file.write_text(TEXT)
    arguments = ["--data", data_file, "--json", "--precision=fp32", "--device=cpu"]
    (metrics,) = json.loads(run_program("eval", directory, *arguments, **options).stdout).values()
    return metrics["loss"]


def update_json(path, remove=(), **entries):
    values = json.loads(path.read_text()) | entries
    path.write_text(json.dumps({key: values[key] for key in values if key not in remove}))


def fine_tune(training_run, source, *arguments, **options):
    settings = ["train.precision=fp32", "schedule={name: constant, warmup: 0}", "optimizer.lr=0.01"]
    return training_run.train(f"model.from={source}", *settings, *arguments, **options)
