#include <oneapi/dnnl/dnnl.hpp>

#include "tandem/kernels/cpu/gemm/gemm.h"
#include "tandem/kernels/cpu/scratch.h"

namespace tandem::kernels::cpu {
namespace {

using dnnl::memory;

memory::desc make_descriptor(GemmOperand operand, int64_t rows, int64_t columns) {
  const int64_t stride = operand.matrix.stride;
  return {{rows, columns},
          operand.matrix.type == Type::kFloat32 ? memory::data_type::f32 : memory::data_type::bf16,
          operand.transposed ? memory::dims{1, stride} : memory::dims{stride, 1}};
}

}  // namespace

// oneDNN keeps its own bounded cache of the kernels that it has generated.
void run_gemm_onednn(const Gemm& gemm) {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto [m, n, k] = gemm.shape;
  const Matrix bias(Type::kFloat32, gemm.bias, n);
  const auto a = make_descriptor(gemm.a, m, k);
  const auto b = make_descriptor({gemm.b.matrix, !gemm.b.transposed}, k, n);
  const auto c = bias.data != nullptr ? make_descriptor({bias}, 1, n) : memory::desc();
  const auto out = make_descriptor({gemm.out}, m, n);

  dnnl::post_ops post_ops;
  if (gemm.accumulate) post_ops.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(post_ops);
  attributes.set_deterministic(true);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::matmul::primitive_desc plan(engine, a, b, c, out, attributes);

  Scratch scratch;
  const auto scratchpad = plan.scratchpad_desc();
  dnnl::stream stream(engine);
  dnnl::matmul(plan).execute(
      stream, {{DNNL_ARG_SRC, {a, engine, gemm.a.matrix.data}},
               {DNNL_ARG_WEIGHTS, {b, engine, gemm.b.matrix.data}},
               {DNNL_ARG_BIAS, {c, engine, bias.data}},
               {DNNL_ARG_DST, {out, engine, gemm.out.data}},
               {DNNL_ARG_SCRATCHPAD,
                {scratchpad, engine, scratch.allocate<std::byte>(scratchpad.get_size())}}});
  stream.wait();
}

bool has_matrix_unit(Type type) {
  // The value of an instruction set has the bits of those that it includes.
  const auto amx = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_amx);
  return type == Type::kBFloat16 &&
         (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & amx) == amx;
}

}  // namespace tandem::kernels::cpu
