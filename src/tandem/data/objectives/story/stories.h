// The token sequences of stories. With B <|startoftext|>, C <|startofcond|>, D <|endofcond|>, the
// EOS token E, paragraphs p, and keywords K that are joined by <|sepofcond|>:
//   b0   B prompt E story E
//   b1   B prompt C K D E story E
//   m    B prompt C K1 D E p1 C K2 D p2 ... E
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/options.h"

namespace tandem::data {

// The keywords of each paragraph.
using Outline = std::vector<Strings>;

struct StoryPrompt {
  // Up to and including the first E.
  std::vector<int32_t> ids;
  // C. The `n`th time that the model samples it, `forced_tokens[n]` follows: keywords, and D.
  int32_t trigger_token_id = 0;
  std::vector<std::vector<int32_t>> forced_tokens;
};

// The kind b0 does not use `outline`. Throws UserError if `tokenizer` lacks the special tokens.
StoryPrompt make_story_prompt(std::string_view prompt, const Outline& outline, StoryKind kind,
                              const TokenizerCallbacks& tokenizer);

// A story to train on, with an outline extracted from it.
struct EncodedStory {
  // Each ends in E.
  std::vector<int32_t> prompt, story;
};

EncodedStory encode_story(std::string_view prompt, const Strings& paragraphs, StoryKind kind,
                          const TokenizerCallbacks& tokenizer);

}  // namespace tandem::data
