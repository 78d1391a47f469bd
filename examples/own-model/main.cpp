#include <tandem/cli/program.h>
#include <tandem/models/family.h>

using namespace tandem;
using namespace tandem::models;

class Shallow final : public Model {  // one layer of attention, and no positions
 public:
  using Model::Model;
  Tensor forward(const Batch& batch, Context context) const override {
    Residual x(ops::embed(batch.ids, *tokens_, nullptr, {}, batch.rows));
    x += attention_(first_(x, context), context);
    return last_(x, context);
  }
  ops::Head head() const override { return {tokens_}; }
  Dimensions dimensions() const override {
    return {.vocabulary = size_,
            .context = 256,
            .usual_context = 256,
            .width = width_,
            .head_width = width_,
            .stack = {.layers = 1, .attention = heads_}};
  }

 private:
  int64_t size_ = config().size("vocab_size", 257), width_ = config().size("hidden_size", 64);
  AttentionShape heads_{.heads = 4, .head_size = 16, .scale = 0.25, .dropout = 0};
  ParameterScope root_{parameters()};
  Parameter* tokens_ = declare_table(root_, "tokens", size_, width_, {0.02});
  SublayerConfig sublayer_{
      .hidden_size = width_, .input_init = {0.02}, .output_init = {0.02}, .is_stored_fused = true};
  Attention attention_{root_ / "attention", sublayer_, heads_};
  Norm first_{root_ / "first_norm", {width_, 1e-5}}, last_{root_ / "last_norm", {width_, 1e-5}};
};

int main(int argc, char** argv) {
  register_family({.model_type = "shallow",
                   .architecture = "Shallow",
                   .objectives = {data::Objective::kCausal},
                   .create = make<Shallow>});
  return cli::run(argc, argv);
}
