// DALL-E as dalle-hivemind trains it: a caption followed by an image's codes, with reversible
// residual layers.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <sstream>

#include "tandem/models/dalle/dalle.h"
#include "tandem/models/dalle/positions.h"
#include "tandem/models/image_model.h"
#include "tandem/ops/autograd.h"

namespace tandem::models::dalle {
namespace {

struct Settings {
  explicit Settings(const Config& c)
      : vocab_size(c.size("vocab_size", 32100)),
        text_length(c.size("text_length", 256)),
        codebook_size(c.size("image_codes", 8192)),
        grid_size(c.size("image_side", 32)),
        hidden_size(c.size("hidden_size", 1024)),
        layer_count(c.get_layer_count("num_hidden_layers", 64)),
        head_count(c.size("num_attention_heads", 16)),
        head_size(c.size("head_dim", 64)),
        mlp{c.size("intermediate_size", 4 * hidden_size), ops::ActivationKind::kGelu,
            /*gated=*/true},
        dropout(c.get_probability("dropout", 0)),
        image_weight(c.get_positive_double("image_loss_weight", 7)),
        share_layers(c.get_bool("share_layers", true)) {
    if (hidden_size % 4 != 0) c.throw_config_error("hidden_size", "it must be a multiple of 4");
    if (head_size < 6) c.throw_config_error("head_dim", "it must be at least 6");
    if (grid_size > 256) c.throw_config_error("image_side", "the limit is 256");
    const int64_t radius = c.size("window", 5) / 2;
    const std::map<std::string, kernels::LocalMask2d> masks_by_name = {
        {"row", {.grid_size = grid_size, .left = grid_size}},
        {"column", {.grid_size = grid_size, .up = grid_size}},
        {"window", {.grid_size = grid_size, .up = radius, .left = radius, .right = radius}},
        {"corner", {.grid_size = grid_size, .up = 2 * radius, .left = 2 * radius}},
        {"full", {}}};
    const auto read_masks = [&](const char* key, const char* default_value) {
      std::vector<kernels::LocalMask2d> masks;
      std::istringstream stream(c.get_string(key, default_value));
      for (std::string name; stream >> name; masks.push_back(masks_by_name.at(name))) {
        if (!masks_by_name.contains(name))
          c.throw_config_error(key, "the valid names are row, column, window, corner and full");
      }
      if (masks.empty()) c.throw_config_error(key, "it must name a kind of attention");
      return masks;
    };
    mask_cycle = read_masks("attention_cycle", "row column row row");
    last_mask = read_masks("last_attention", "window")[0];
  }

  // The standard deviation of PyTorch's default initialization.
  static InitConfig make_init_config(int64_t fan_in, bool bias = true) {
    return {1 / std::sqrt(3 * fan_in), bias};
  }
  AttentionShape make_attention_shape(const kernels::LocalMask2d& local_mask) const {
    return {.heads = head_count,
            .head_size = head_size,
            .scale = 1 / std::sqrt(head_size),
            .sight = local_mask};
  }

  int64_t vocab_size, text_length, codebook_size, grid_size, hidden_size, layer_count, head_count,
      head_size;
  MlpConfig mlp;
  double dropout, image_weight;
  bool share_layers;
  std::vector<kernels::LocalMask2d> mask_cycle;
  kernels::LocalMask2d last_mask;
};

// The weights that layers share.
struct SharedWeights {
  SharedWeights(const Settings& s, const kernels::LocalMask2d& local_mask,
                const ParameterScope& scope)
      : attention(scope / "attention",
                  {.hidden_size = s.hidden_size,
                   .input_init = s.make_init_config(s.hidden_size, /*bias=*/false),
                   .output_init = s.make_init_config(s.head_count * s.head_size),
                   .output_dropout = s.dropout,
                   .is_stored_fused = true},
                  s.make_attention_shape(local_mask)),
        mlp(scope / "mlp",
            {.hidden_size = s.hidden_size,
             .input_init = s.make_init_config(s.hidden_size),
             .output_init = s.make_init_config(s.mlp.intermediate_size),
             .output_dropout = s.dropout,
             .is_stored_fused = true},
            s.mlp) {}

  Attention attention;
  Mlp mlp;
};

// scale * function(shift(norm(x)))
class Sublayer {
 public:
  using Function = std::function<SublayerOutput(const Tensor&, const Context&)>;

  Sublayer(const Settings& s, int64_t layer, const ParameterScope& scope, Function function)
      : grid_size_(s.grid_size),
        norm_(scope / "norm", {s.hidden_size, 1e-5}),
        scale_(
            scope.declare("scale", {.shape = {s.hidden_size},
                                    .init_mean = layer < 18 ? 0.1 : (layer < 24 ? 1e-5 : 1e-6)})),
        function_(std::move(function)) {}

  Tensor operator()(const Tensor& x, const ops::TokenShift& shift, const Context& context) const {
    const Tensor shifted = shift(prepend_history(norm_(x, context), context));
    return apply_bias_dropout(function_(shifted, context), context)
        .mul(ops::get_master_with_grad(*scale_));
  }

 private:
  Tensor prepend_history(const Tensor& x, const Context& context) const {
    if (context.cache == nullptr) return x;
    Tensor& history = context.cache->layers[{this, 0}];
    if (!history.defined()) {
      history = x.new_zeros({grid_size_ * std::ssize(context.layout.segments), x.size(1)});
      return x;
    }
    Tensor all = at::cat({history, x});
    history = all.slice(0, x.size(0));
    return all;
  }

  int64_t grid_size_;
  Norm norm_;
  Parameter* scale_;
  Function function_;
};

class Dalle final : public ImageGenerator {
 public:
  explicit Dalle(const Config& config) : ImageGenerator(config), settings_(config) {
    const int64_t period = std::ssize(settings_.mask_cycle);
    for (int64_t layer = 0; layer < settings_.layer_count; ++layer) {
      const bool is_last = layer + 1 == settings_.layer_count,
                 reuses = settings_.share_layers && layer >= period && !is_last;
      if (!reuses) {
        shared_weights_.emplace_back(
            settings_, is_last ? settings_.last_mask : settings_.mask_cycle[layer % period],
            root_ / "bodies" / std::to_string(shared_weights_.size()));
      }
      const SharedWeights& weights =
          reuses ? shared_weights_[layer % period] : shared_weights_.back();
      const ParameterScope scope = root_ / "layers" / std::to_string(layer);
      sublayers_.emplace_back(settings_, layer, scope / "attention", std::cref(weights.attention));
      sublayers_.emplace_back(settings_, layer, scope / "mlp", std::cref(weights.mlp));
    }
  }

  Tensor forward(const Batch& batch, Context context) const override {
    const bool is_decoding = context.cache != nullptr && !context.cache->layers.empty();
    const ops::TokenShift shift = make_shift(batch.rows, settings_.grid_size, is_decoding);
    context.rope = make_rope(batch.rows, settings_.grid_size, settings_.head_size);
    std::vector<ops::ResidualFunction> residual_functions;
    for (const Sublayer& sublayer : sublayers_) {
      context.reuse_index = residual_functions.size();
      residual_functions.emplace_back(
          [&sublayer, shift, context](const Tensor& x) { return sublayer(x, shift, context); });
    }
    const Tensor is_code = batch.type_ids.unsqueeze(1).to(at::kBool),
                 code_ids = batch.ids.mul(batch.type_ids);
    const Tensor x = ops::embed(code_ids, *code_embedding_, nullptr, {}, batch.rows)
                         .where(is_code, ops::embed(batch.ids.sub(code_ids), *token_embedding_,
                                                    nullptr, {}, batch.rows));
    return final_norm_(
        ops::run_reversible_layers(residual_functions, x, /*reconstruct_inputs=*/context.recompute),
        context);
  }

  Predictions predict(const Batch& batch, const Context& context) const override {
    const Tensor hidden_states = forward(batch, context);
    return {.targets = {select_target_states(hidden_states, batch), head()},
            .labels = HeadInput{hidden_states.index_select(0, batch.labels.value().token_indices),
                                {token_embedding_, text_bias_}}};
  }

  double get_image_loss_weight() const override {
    return settings_.image_weight / (settings_.image_weight + 1);
  }

  ImageShape get_image_shape() const override {
    return {.token_count = settings_.grid_size * settings_.grid_size,
            .vocab_size = settings_.codebook_size};
  }

  ops::Head head() const override { return {code_embedding_, code_bias_}; }

  Dimensions dimensions() const override {
    const int64_t max_sequence_length =
        settings_.text_length + settings_.grid_size * settings_.grid_size;
    return {.vocabulary = settings_.vocab_size,
            .context = max_sequence_length,
            .usual_context = max_sequence_length,
            .width = settings_.hidden_size,
            .head_width = settings_.hidden_size,
            .stack = {.layers = settings_.layer_count,
                      .attention = settings_.make_attention_shape({}),
                      .mlp = settings_.mlp,
                      .reversible = true}};
  }

 private:
  Settings settings_;
  ParameterScope root_{parameters()};
  Parameter* token_embedding_ =
      declare_table(root_, "tokens", settings_.vocab_size, settings_.hidden_size,
                    settings_.make_init_config(settings_.hidden_size));
  Parameter* code_embedding_ =
      declare_table(root_, "codes", settings_.codebook_size, settings_.hidden_size,
                    settings_.make_init_config(settings_.hidden_size), TableRows::kOther);
  std::deque<SharedWeights> shared_weights_;
  std::deque<Sublayer> sublayers_;
  Norm final_norm_{root_ / "final_norm", {settings_.hidden_size, 1e-5}};
  Parameter* text_bias_ = declare_head_bias(root_, "head_bias", settings_.vocab_size);
  Parameter* code_bias_ =
      declare_head_bias(root_, "code_bias", settings_.codebook_size, TableRows::kOther);
};

void match_image_tokenizer(Config& config, const ImageAutoencoder& tokenizer) {
  for (const auto& [key, value] : {std::pair("image_side", tokenizer.grid_size()),
                                   {"image_codes", tokenizer.codebook_size()}}) {
    if (config.size(key, value) != value)
      config.throw_config_error(key, std::format("the image tokenizer's is {}", value));
    config.set(key, value);
  }
}

}  // namespace

Family make_family() {
  return {.model_type = "dalle",
          .architecture = "Dalle",
          .objectives = {data::Objective::kCaptioned},
          .dropout_keys = {"dropout"},
          .create = make<Dalle>,
          .match_image_tokenizer = match_image_tokenizer};
}

}  // namespace tandem::models::dalle
