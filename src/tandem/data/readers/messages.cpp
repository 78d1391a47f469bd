#include "tandem/data/readers/messages.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"

namespace tandem::data {
namespace {

constexpr std::pair<std::string_view, std::string_view> kRoleNames[] = {
    {"system", "system"},   {"developer", "system"},    {"user", "user"},
    {"human", "user"},      {"assistant", "assistant"}, {"gpt", "assistant"},
    {"model", "assistant"}, {"chatgpt", "assistant"},   {"bot", "assistant"}};

// Message keys that never carry training content.
constexpr std::string_view kMessageMetadataKeys[] = {"id",   "index",    "timestamp", "created_at",
                                                     "lang", "language", "model"};

constexpr std::string_view kToolAndReasoningKeys[] = {
    "tool_calls", "tool_call_id", "function_call", "reasoning_content", "reasoning", "thinking"};

class MessageParser {
 public:
  MessageParser(const DataOptions& options, const std::string& location)
      : options_(options), location_(location) {}

  tokenizer::Message parse(const nlohmann::json& message) const {
    if (!message.is_object()) throw_malformed(message);
    const nlohmann::json *role = nullptr, *content = nullptr;
    std::optional<bool> is_trained;
    for (const auto& [stored_key, value] : message.items()) {
      const std::string key = to_lower(stored_key);
      if (value.is_null() || std::ranges::contains(options_.ignore_fields, stored_key)) continue;
      if (options_.is_legacy() && stored_key != "role" && stored_key != "content") continue;
      if ((key == "role" || key == "from") && role == nullptr) {
        role = &value;
      } else if ((key == "content" || key == "value") && content == nullptr) {
        content = &value;
      } else if (key == "weight" || key == "train") {
        is_trained = parse_flag(stored_key, value) && is_trained.value_or(true);
      } else if (!is_empty_value(value) && !std::ranges::contains(kMessageMetadataKeys, key)) {
        throw_unused_key(stored_key);
      }
    }
    if (role == nullptr || !role->is_string() || content == nullptr) throw_malformed(message);
    tokenizer::Message parsed{parse_role(*role), parse_content(*content),
                              is_trained.value_or(true)};
    if (is_trained == true && parsed.role != "assistant") {
      throw UserError(
          "{}: a {} message has `weight: 1` or `train: true`, but only assistant messages can be "
          "in the loss; remove the key from it",
          location_, parsed.role);
    }
    return parsed;
  }

 private:
  std::string parse_role(const std::string& role) const {
    for (const auto& [stored_name, name] : kRoleNames) {
      if (equals_ignore_case(role, stored_name)) return std::string(name);
    }
    throw UserError(
        "{}: the role '{}' is not supported; the roles are system, user and assistant, and tool "
        "calls cannot be rendered",
        location_, make_excerpt(role));
  }

  std::string parse_content(const nlohmann::json& content) const {
    if (content.is_string()) return content;
    if (content.is_number()) return content.dump();
    if (!content.is_array()) throw_malformed(content);
    std::string text;
    for (const nlohmann::json& part : content) {
      if (!part.is_object() || !part.contains("type")) throw_malformed(part);
      const nlohmann::json& type = part["type"];
      if (type != "text" && type != "input_text" && type != "output_text") {
        throw UserError("{}: a content part has the type {}; only text parts are supported",
                        location_, make_excerpt(type.dump()));
      }
      if (!part.contains("text") || !part["text"].is_string()) throw_malformed(part);
      for (const auto& [key, value] : part.items()) {
        if (key == "type" || key == "text" || is_empty_value(value)) continue;
        if (!std::ranges::contains(options_.ignore_fields, key)) throw_unused_key(key);
      }
      text += part["text"].get_ref<const std::string&>();
    }
    return text;
  }

  bool parse_flag(const std::string& key, const nlohmann::json& value) const {
    if (value.is_boolean()) return value;
    if (value == 0 || value == 1) return value == 1;
    throw UserError("{}: a message's `{}` is {}; it must be 0, 1, false or true", location_, key,
                    make_excerpt(value.dump()));
  }

  [[noreturn]] void throw_unused_key(const std::string& key) const {
    if (std::ranges::contains(kToolAndReasoningKeys, to_lower(key))) {
      throw UserError(
          "{}: a message has `{}`, but tool calls and reasoning cannot be rendered; write them "
          "into the message's content",
          location_, key);
    }
    throw UserError(
        "{}: a message has the key `{}`, which would be discarded; write it into the message's "
        "content, or if it is only metadata, add it to data.ignore_fields",
        location_, make_excerpt(key));
  }

  [[noreturn]] void throw_malformed(const nlohmann::json& value) const {
    throw UserError(
        "{}: `{}` is not a valid message; it must have a `role` and a text `content`, or `from` "
        "and `value`",
        location_, make_excerpt(value.dump()));
  }

  const DataOptions& options_;
  const std::string& location_;
};

}  // namespace

bool is_empty_value(const nlohmann::json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

tokenizer::Conversation parse_messages(const nlohmann::json& messages, const DataOptions& options,
                                       const std::string& location) {
  // CSV files, and Arrow files without the JSON extension type, store a list or a message as text.
  const auto is_json_text = [](const nlohmann::json& value, char opening) {
    return value.is_string() && value.get_ref<const std::string&>().starts_with(opening);
  };
  const auto parse_text = [&](const nlohmann::json& value) {
    return io::parse_json(value.get_ref<const std::string&>(), location + ": the messages");
  };
  if (is_json_text(messages, '[')) return parse_messages(parse_text(messages), options, location);
  if (is_empty_value(messages)) return {};
  const MessageParser parser(options, location);
  if (messages.is_object() && !options.is_legacy()) return {parser.parse(messages)};
  tokenizer::Conversation conversation;
  for (const nlohmann::json& message : messages) {
    conversation.push_back(is_json_text(message, '{') ? parser.parse(parse_text(message))
                                                      : parser.parse(message));
  }
  return conversation;
}

}  // namespace tandem::data
