#include "tandem/data/objectives/chat.h"

#include "tandem/data/readers/schema_reader.h"

namespace tandem::data {
namespace {

class ChatTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    std::vector<tokenizer::Conversation> conversations;
    size_t bytes = 0;
    while (bytes < kTextBatchSize && (reader_ || !sources_.empty())) {
      if (!reader_) reader_.emplace(take_source(), options_);
      if (!reader_->next()) {
        reader_.reset();
      } else if (auto messages = reader_->get_conversation(); messages.empty()) {
        ++skipped_count_;
      } else {
        for (const tokenizer::Message& message : conversations.emplace_back(std::move(messages)))
          bytes += message.role.size() + message.content.size();
      }
    }
    if (conversations.empty()) return std::nullopt;
    return TextBatch{bytes,
                     [this, conversations = std::move(conversations)](TokenizedBatch& encoded) {
                       for (const tokenizer::Conversation& messages : conversations) {
                         const tokenizer::ChatIds chat = tokenizer_.encode_chat(messages);
                         encoded.add_document(chat.ids);
                         encoded.add_document(chat.loss_mask);
                       }
                     }};
  }

 private:
  std::optional<SchemaReader> reader_;
};

}  // namespace

std::unique_ptr<TokenizationSource> make_chat_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer) {
  return std::make_unique<ChatTokenizationSource>(sources, options, tokenizer);
}

}  // namespace tandem::data
