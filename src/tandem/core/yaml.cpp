#include "tandem/core/yaml.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "tandem/core/error.h"

namespace tandem {
namespace {

// Records the line where a document starts and whether it has any content.
struct DocumentInfo final : YAML::EventHandler {
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(Mark mark) override { line = mark.line; }
  void OnScalar(Mark mark, Text, Anchor, Text) override { record_content(mark); }
  void OnSequenceStart(Mark mark, Text, Anchor, Style) override { record_content(mark); }
  void OnMapStart(Mark mark, Text, Anchor, Style) override { record_content(mark); }
  void OnNull(Mark, Anchor) override {}
  void OnAlias(Mark, Anchor) override {}
  void OnSequenceEnd() override {}
  void OnMapEnd() override {}
  void OnDocumentEnd() override {}

  void record_content(Mark mark) {
    if (is_empty) line = mark.line;
    is_empty = false;
  }

  int line = 0;
  bool is_empty = true;
};

// The line of any content after the first document, other than one closing `---`. YAML::LoadAll
// would parse a stray comma as an infinite sequence of documents.
std::optional<int> find_second_document_line(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  DocumentInfo first, second, third;
  if (!parser.HandleNextDocument(first) || !parser.HandleNextDocument(second)) return std::nullopt;
  if (second.is_empty && !parser.HandleNextDocument(third)) return std::nullopt;
  return second.line;
}

// yaml-cpp stops at this depth, but only after it has queued a token for every open bracket.
constexpr int kMaxDepth = 500;

bool exceeds_max_bracket_depth(const std::string& text) {
  int depth = 0;
  return std::ranges::any_of(text, [&](char c) {
    if (c == '[' || c == '{') ++depth;
    if ((c == ']' || c == '}') && depth > 0) --depth;
    return depth > kMaxDepth;
  });
}

}  // namespace

YAML::Node parse_yaml(std::string text, const std::string& source) {
  // YAML also treats a lone carriage return as a line break, which yaml-cpp does not support.
  if (!text.contains('\n')) std::ranges::replace(text, '\r', '\n');
  const UserError depth_error("{} nests deeper than {} levels", source, kMaxDepth);
  if (exceeds_max_bracket_depth(text)) throw UserError(depth_error);
  try {
    if (const auto line = find_second_document_line(text)) {
      throw UserError("{}:{}: a second document starts here; remove the `---` or `,` before it",
                      source, *line + 1);
    }
    return YAML::Load(text);
  } catch (const YAML::DeepRecursion&) {
    throw UserError(depth_error);
  } catch (const YAML::Exception& error) {
    const bool has_tabs = text.contains("\n\t");
    throw UserError("{}:{}: not valid YAML: {}{}", source, error.mark.line + 1, error.msg,
                    has_tabs ? "; indent with spaces, not tabs" : "");
  }
}

}  // namespace tandem
