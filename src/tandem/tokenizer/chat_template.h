// Tokenizes conversations. No Jinja is run: the template must be one of the known kinds.
#pragma once

#include "tandem/tokenizer/tokenizer.h"

namespace tandem::tokenizer {

struct Message {
  std::string role, content;  // the role is system, user or assistant
  bool is_trained = true;     // false keeps an assistant turn out of the loss
};
using Conversation = std::vector<Message>;

struct ChatIds {
  std::vector<int32_t> ids;
  std::vector<int32_t> loss_mask;  // 1 for assistant content and its end-of-turn token, else 0
};

enum class ChatStyle { kFromTokenizer, kChatMl, kLlama3 };

// Sets the tokenizer's chat template to that of `style`, and adds the special tokens that it needs.
void set_chat_style(Tokenizer& tokenizer, ChatStyle style);

class ChatTemplate {
 public:
  // Throws UserError if the template is missing or unknown. `tokenizer` must outlive this object.
  explicit ChatTemplate(const Tokenizer& tokenizer);

  // The same ids as apply_chat_template, for one or more `messages`. With `add_generation_prompt`,
  // appends the header of an assistant turn.
  ChatIds encode(Conversation messages, SpecialText special, bool add_generation_prompt) const;
  int32_t end_of_turn_id() const { return end_of_turn_id_; }

  enum class TemplateKind { kChatMl, kQwen3, kLlama3, kLlama31 };

 private:
  bool is_llama() const {
    return kind_ == TemplateKind::kLlama3 || kind_ == TemplateKind::kLlama31;
  }
  void preprocess_messages(Conversation& messages) const;

  const Tokenizer* tokenizer_;
  TemplateKind kind_;
  std::string default_system_message_;
  int32_t bos_id_ = 0, header_start_id_, header_end_id_ = 0, end_of_turn_id_;
};

}  // namespace tandem::tokenizer
