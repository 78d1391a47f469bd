#include "tandem/tokenizer/chat_template.h"

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/hash.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {
namespace {

using enum ChatTemplate::TemplateKind;

constexpr auto kChatMlTemplate =
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' + turn.content }}<|im_end|>{{ "
    "'\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}";
constexpr auto kLlama3Template =
    "<|begin_of_text|>{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>"
    "{{ '\\n\\n' + turn.content.strip() }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% "
    "endif %}";

// Hash prefixes of published templates, with any default system message removed. test_chat.py
// checks each against Jinja.
constexpr std::pair<std::string_view, ChatTemplate::TemplateKind> kKnownTemplates[] = {
    {"214702a813e0fbed", kChatMl},  // SmolLM2, Qwen2
    {"4da748170a815478", kChatMl},  // Qwen2.5
    {"aff0ed09e469332f", kChatMl},
    {"cc9ddd5a40bc1c0c", kChatMl},  // Qwen3 Instruct 2507
    {"0fab82ce8f4d5175", kQwen3},
    {"4457e3d12b367a86", kQwen3},
    {"4b47592ab47e566c", kQwen3},
    {"09facc0e4aa94318", kLlama3},
    {"9ddcd6cd71f96dd7", kLlama31},
    {"573e1bcc8c56f178", kLlama31},  // 3.2, whose date defaults to today's
};

// Python's whitespace has four control characters more than Unicode's.
std::string_view trim(std::string_view text) {
  constexpr std::string_view kControls = "\x1C\x1D\x1E\x1F";
  for (size_t size = 0; std::exchange(size, text.size()) != text.size();) {
    text = text.substr(0, skip_spaces_left(text, text.find_last_not_of(kControls) + 1));
    text.remove_prefix(
        skip_spaces_right(text, std::min(text.size(), text.find_first_not_of(kControls))));
  }
  return text;
}

// The literal text of a complete system turn in the template, if it has one.
std::string find_default_system_message(const std::string& text) {
  for (const std::string_view start : {"<|im_start|>system\n", "<|im_start|>system\\n"}) {
    for (size_t position = 0; (position = text.find(start, position)) != std::string::npos;) {
      position += start.size();
      const size_t end = std::min(text.size(), text.find_first_of("'\"\\{<", position));
      if (end > position && text.compare(end, 10, "<|im_end|>") == 0)
        return text.substr(position, end - position);
    }
  }
  return "";
}

ChatTemplate::TemplateKind identify_template(const std::string& text,
                                             const std::string& system_message) {
  if (text == kChatMlTemplate) return kChatMl;
  if (text == kLlama3Template) return kLlama3;
  const std::string hash =
      io::Hash()
          .add(trim(system_message.empty() ? text : replace_all(text, system_message, "")))
          .to_hex();
  for (const auto& [hash_prefix, kind] : kKnownTemplates) {
    if (hash.starts_with(hash_prefix)) return kind;
  }
  throw UserError(
      "the tokenizer {}; those of SmolLM2, Qwen 2 to 3 and Llama 3 to 3.2 are known. To train with "
      "a plain template instead, set data.chat_template to chatml or llama3",
      text.empty() ? "has no chat template" : "has a chat template that is not known");
}

std::string_view strip_newlines(std::string_view text, bool right) {
  if (right) text = text.substr(0, text.find_last_not_of('\n') + 1);
  return text.substr(std::min(text.size(), text.find_first_not_of('\n')));
}

// Qwen3 drops the reasoning of turns before the last user message, and always includes a reasoning
// block, even an empty one, in a final assistant turn.
void normalize_reasoning(Conversation& messages) {
  constexpr std::string_view kOpen = "<think>", kClose = "</think>";
  size_t last_user_index = messages.size() - 1;
  for (size_t i = 0; i < messages.size(); ++i) {
    const std::string& content = messages[i].content;
    if (messages[i].role == "user" &&
        !(content.starts_with("<tool_response>") && content.ends_with("</tool_response>")))
      last_user_index = i;
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].role != "assistant") continue;
    std::string_view response = messages[i].content, reasoning;
    if (const size_t close = response.find(kClose); close != std::string_view::npos) {
      reasoning = response.substr(0, close);
      if (const size_t open = reasoning.rfind(kOpen); open != std::string_view::npos)
        reasoning.remove_prefix(open + kOpen.size());
      reasoning = strip_newlines(reasoning, /*right=*/true);
      response =
          strip_newlines(response.substr(response.rfind(kClose) + kClose.size()), /*right=*/false);
    }
    const bool include_reasoning =
        i > last_user_index && (i + 1 == messages.size() || !reasoning.empty());
    messages[i].content = include_reasoning
                              ? std::format("{}\n{}\n{}\n\n{}", kOpen, reasoning, kClose,
                                            strip_newlines(response, /*right=*/false))
                              : std::string(response);
  }
}

}  // namespace

void set_chat_style(Tokenizer& tokenizer, ChatStyle style) {
  if (style == ChatStyle::kChatMl) {
    tokenizer.add_special_tokens({"<|im_start|>", "<|im_end|>"});
    tokenizer.set_chat_template(kChatMlTemplate);
  } else if (style == ChatStyle::kLlama3) {
    tokenizer.add_special_tokens(
        {"<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"});
    tokenizer.set_chat_template(kLlama3Template);
  }
}

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer)
    : tokenizer_(&tokenizer),
      default_system_message_(find_default_system_message(tokenizer.get_chat_template())) {
  kind_ = identify_template(tokenizer.get_chat_template(), default_system_message_);
  const auto get_token_id = [&](std::string_view token) {
    if (const auto found = tokenizer.find_token_id(token)) return *found;
    throw UserError(
        "the chat template needs the token {}, which the tokenizer lacks; add it to "
        "model.special_tokens",
        token);
  };
  header_start_id_ = get_token_id(is_llama() ? "<|start_header_id|>" : "<|im_start|>");
  end_of_turn_id_ = get_token_id(is_llama() ? "<|eot_id|>" : "<|im_end|>");
  if (!is_llama()) return;
  bos_id_ = get_token_id("<|begin_of_text|>");
  header_end_id_ = get_token_id("<|end_header_id|>");
}

void ChatTemplate::preprocess_messages(Conversation& messages) const {
  if (messages[0].role != "system" && (kind_ == kLlama31 || !default_system_message_.empty())) {
    messages.insert(messages.begin(), {"system", default_system_message_});
  }
  for (Message& message : messages) {
    if (is_llama()) message.content = std::string(trim(message.content));
  }
  if (kind_ == kLlama31)
    messages[0].content.insert(
        0, "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n");
  if (kind_ == kQwen3) normalize_reasoning(messages);
}

ChatIds ChatTemplate::encode(Conversation messages, SpecialText special,
                             bool add_generation_prompt) const {
  preprocess_messages(messages);
  if (add_generation_prompt) messages.push_back({"assistant", ""});
  ChatIds chat;
  std::vector<int32_t>& ids = chat.ids;
  if (is_llama()) ids.push_back(bos_id_);
  for (const Message& message : messages) {
    ids.push_back(header_start_id_);
    if (is_llama()) {
      tokenizer_->encode_continuation(message.role, special, ids);
      ids.push_back(header_end_id_);
    }
    // The header's last token may merge with the content's first, and then contributes to the loss.
    const std::string header_text = is_llama() ? "\n\n" : message.role + '\n';
    std::vector<int32_t> header, turn;
    tokenizer_->encode_continuation(header_text, special, header);
    tokenizer_->encode_continuation(header_text + message.content, special, turn);
    chat.loss_mask.resize(ids.size() + (std::ranges::mismatch(turn, header).in1 - turn.begin()), 0);
    ids.insert(ids.end(), turn.begin(), turn.end());
    if (add_generation_prompt && &message == &messages.back()) break;
    ids.push_back(end_of_turn_id_);
    chat.loss_mask.resize(ids.size(), message.role == "assistant" && message.is_trained ? 1 : 0);
    if (!is_llama()) tokenizer_->encode_continuation("\n", special, ids);
  }
  chat.loss_mask.resize(ids.size(), 0);
  return chat;
}

}  // namespace tandem::tokenizer
