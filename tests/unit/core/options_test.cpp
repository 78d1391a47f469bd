#include "tandem/core/options.h"

#include <cmath>

#include "support/files.h"
#include "tandem/core/random.h"

namespace tandem {
namespace {

using testing::throws_user_error;

struct Values {
  enum class Shape { kFlat, kCosine };

  bool shuffle = true;
  int64_t steps = 10;
  double lr = 0.5, offset = 0;
  std::string output = "out";
  std::optional<int64_t> batch;
  std::optional<std::string> device;
  Strings files;
  NamedStrings validation;
  Shape shape = Shape::kFlat;

  bool operator==(const Values&) const = default;
};

Options make_options(Values& values) {
  Options options;
  options.add("data.shuffle", values.shuffle, "");
  options.add("data.files", values.files, "");
  options.add("data.validation", values.validation, "");
  options.add("train.steps", values.steps, "Steps.").at_least(1).at_most(1e6);
  options.add("train.batch", values.batch, "").at_least(1);
  options.add("train.device", values.device, "");
  options.add("optimizer.lr", values.lr, "").above(0).below(1);
  options.add("optimizer.offset", values.offset, "");
  options.add_choice("optimizer.shape", values.shape,
                     {{"flat", Values::Shape::kFlat}, {"cosine", Values::Shape::kCosine}}, "");
  options.add("output", values.output, "").allow_change_on_resume();
  return options;
}

Values parse(const std::string& yaml, const Strings& assignments = {}) {
  Values values;
  Options options = make_options(values);
  options.read(yaml, "r.yaml");
  for (const std::string& assignment : assignments) options.assign(assignment);
  return values;
}

TEST(Options, OverridesOneMapEntry) {
  EXPECT_EQ(parse("data: {validation: {a: x, b: y}}", {"data.validation.b=[z, w]"}).validation,
            (NamedStrings{{"a", {"x"}}, {"b", {"z", "w"}}}));
}

TEST(Options, NumberMapRoundTrips) {
  NamedNumbers weights;
  Options options;
  options.add("data.weights", weights, "");
  options.read("data: {weights: {a: 1e-7, b: 2}}", "r.yaml");
  options.assign("data.weights.b=0.5");
  options.read(options.to_yaml(), "r.yaml");
  EXPECT_EQ(weights, (NamedNumbers{{"a", 1e-7}, {"b", 0.5}}));
  EXPECT_THROW(options.assign("data.weights=[1, 2]"), UserError);
  EXPECT_THROW(options.assign("data.weights={a: much}"), UserError);
}

TEST(Options, AcceptsCrLineEndingsAndATrailingDocumentMarker) {
  EXPECT_EQ(parse("---\rtrain:\r  steps: 3\r---\r"), Values{.steps = 3});
}

TEST(Options, ReadEachType) {
  EXPECT_EQ(parse("# nothing\ntrain:\n"), Values{});
  EXPECT_EQ(parse("data: {shuffle: no, files: a, validation: [b, c]}\n"
                  "train: {steps: 1_000, batch: 1e2, device: auto}\n"
                  "optimizer: {lr: 3e-4, shape: cosine}\n"
                  "output: 12\n"),
            (Values{.shuffle = false,
                    .steps = 1000,
                    .lr = 3e-4,
                    .output = "12",
                    .batch = 100,
                    .files = {"a"},
                    .validation = {{"validation", {"b", "c"}}},
                    .shape = Values::Shape::kCosine}));
}

TEST(Options, IgnoreABomAndCrlf) {
  EXPECT_EQ(parse("\xEF\xBB\xBFoutput: a\r\n\r\ntrain:\r\n  steps: 3\r\n"),
            (Values{.steps = 3, .output = "a"}));
}

TEST(Options, ErrorsNameTheLocationValueAndFix) {
  const std::pair<std::string, std::string> cases[] = {
      {"\ntrain:\n  steps: 1.5", "r.yaml:3: train.steps is '1.5'; it must be an integer"},
      {"train: {steps: 0}", "at least 1, at most 1000000"},
      {"train: {steps: 1000001}", "at most 1000000"},
      {"train: {steps: }", "train.steps is empty"},
      {"train: {batch: 0}", "at least 1"},
      {"train: {batch: 1e30}", "below 2^53"},
      {"optimizer: {lr: 0}", "above 0, below 1"},
      {"optimizer: {lr: 1}", "above 0, below 1"},
      {"optimizer: {offset: .nan}", "must be a number"},
      {"optimizer: {shape: round}", "one of flat, cosine"},
      {"data: {shuffle: 2}", "true or false"},
      {"data: {files: [[a]]}", "a flat list"},
      {"data: {validation: {a: b, a: c}}", "without duplicate names"},
      {"output: [a]", "is a list; it must be text"},
      {"train: 3", "a map of options, such as train.steps"},
      {"- a", "the file is a list"},
      {"train: {stesp: 1}", "unknown option train.stesp; did you mean train.steps?"},
      {"trian: {steps: 1}", "did you mean train?"},
      {"train: {lr: 1}", "did you mean optimizer.lr?"},
      {"train: {batch_size: 1}", "did you mean train.batch?"},
      {"colour: red", "lists them all"},
      {"output: a\noutput: b", "r.yaml:2: 'output' is set twice"},
      {"train: {steps: 1}\ntrain.steps: 2", "r.yaml:2: 'train.steps' is set twice"},
      {"output: a\n---\noutput: b", "r.yaml:3: a second document"},
      {"{output: a},", "r.yaml:1: a second document"},
      {",", "r.yaml:1: a second document"},
      {"train:\n\tsteps: 1", "not tabs"},
      {"train: &a {steps: *a}", "train.steps is a map"},
      {"output: [", "not valid YAML"},
      {std::string(100'000, '['), "nests deeper than 500"}};
  for (const auto& test_case : cases) {
    EXPECT_THAT([&] { parse(test_case.first); }, throws_user_error(test_case.second));
  }
}

TEST(Options, OverridesTakePrecedenceAndAreParsedVerbatim) {
  EXPECT_EQ(
      parse("train: {steps: 2, batch: 3}\ndata: {files: [a, b]}",
            {"train.steps=5", "train.batch=auto", "output=*a: b=c #d", "data.files=[c]",
             "data.validation={x: y}"}),
      (Values{.steps = 5, .output = "*a: b=c #d", .files = {"c"}, .validation = {{"x", {"y"}}}}));
  EXPECT_THAT([] { parse("", {"steps"}); }, throws_user_error("key.path=value"));
  EXPECT_THAT([] { parse("", {"train.steps=x"}); },
              throws_user_error("command line: train.steps is 'x'"));
  EXPECT_THAT([] { parse("", {"data.files=[a"}); }, throws_user_error("not valid YAML"));
}

TEST(Options, RoundTripThroughYaml) {
  const Strings fragments{"",    "a", " ",   "\n",   "\r", "\t", "null", "~", ": ",
                          " #",  "'", "\"",  "\\",   "é",  "*",  "[",    ",", "-",
                          "1e3", "?", "---", "\x01", "&",  "!",  "|",    "%"};
  for (uint64_t trial = 0; trial < 1000; ++trial) {
    const RandomKey key(trial);
    const auto make_text = [&](uint64_t index) {
      std::string result;
      for (uint64_t i = 0; i <= trial % 3; ++i)
        result += fragments[(key / index).uniform_int(i, fragments.size())];
      return result;
    };
    Values values{.offset = std::ldexp(key.uniform(0) - 0.5, key.uniform_int(1, 400) - 200),
                  .output = make_text(0),
                  .device = make_text(1),
                  .files = {make_text(2), make_text(3)},
                  .validation = {{make_text(4), {make_text(5)}}}};
    const std::string yaml = make_options(values).to_yaml();
    ASSERT_EQ(parse(yaml), values) << yaml;
  }
}

TEST(Options, GeneratesYamlImmutableValuesAndMarkdown) {
  Values values{.lr = 1e-5};
  const Options options = make_options(values);
  EXPECT_EQ(parse(options.to_yaml()), values);
  EXPECT_EQ(options.get_immutable_values().at("optimizer.lr"), "1.0e-05");
  EXPECT_FALSE(options.get_immutable_values().contains("output"));
  EXPECT_THAT(options.to_markdown_table(),
              ::testing::HasSubstr(
                  "| `train.steps` | `10` | an integer, at least 1, at most 1000000 | Steps. |"));
}

}  // namespace
}  // namespace tandem
