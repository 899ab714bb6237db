// The conformance cases of the memory-bound operations.

#include "compute/check/case_list.h"

namespace zrun::check {
namespace {

using Forms = std::vector<Form>;
// Performs one variant of an operation, given the form of its main tensor.
using Variant = std::function<void(Trial&, Form)>;

// Sizes on both sides of a SIMD vector, a warp and a block, then rows too long for a block's registers.
constexpr std::array awkward_widths{1, 7, 8, 9, 31, 33, 63, 65, 255, 256, 257, 1023, 1025, 1536, 8200, 8203};

// More rows than a grid has blocks in its second dimension.
constexpr int64_t very_many_rows = 66'000;

Forms matrices(DType type, std::initializer_list<std::array<int64_t, 2>> more = {}) {
  Forms forms{{type, 1, 1}, {type, 33, 16}, {type, very_many_rows, 2}};
  for (const int64_t width : awkward_widths) forms.push_back({type, width > 1000 ? 2 : 3, width});
  for (const auto& [rows, columns] : more) forms.push_back({type, rows, columns});
  return forms;
}

Forms vectors(DType type, int64_t longest) {
  Forms forms{{type, 1, longest}};
  for (const int64_t width : awkward_widths) forms.push_back({type, 1, width});
  return forms;
}

// For a variant that differs from another in a flag: one form that vectors fit, and one that they do not.
Forms few(DType type, int64_t rows = 5) { return {{type, rows, 48}, {type, rows, 37}}; }

void add_forms(CaseList& list, std::string_view flags, const Forms& forms, const Variant& variant) {
  for (const Form form : forms) {
    list.add(
        fmt::format("{}, {} x {}{}", type_name(form.type), form.rows, form.columns, flags),
        [=](Trial& trial) { variant(trial, form); }, form.rows >= very_many_rows);
  }
}

void add_forms_and_views(CaseList& list, std::string_view flags, const Forms& forms, const Variant& variant) {
  add_forms(list, flags, forms, variant);
  const Form form{forms.front().type, std::min<int64_t>(std::ranges::max(forms, {}, &Form::rows).rows, 3),
                  48};
  list.add_in_views(fmt::format("{}, {} x {}{}", type_name(form.type), form.rows, form.columns, flags),
                    [=](Trial& trial) { variant(trial, form); });
}

Form as(DType type, Form form) { return {type, form.rows, form.columns}; }
Form one_row(Form form) { return {form.type, 1, form.columns}; }
Form floats(int64_t count) { return {DType::f32, 1, count}; }

std::vector<float> random_values(Trial& trial, Form form, float deviation = 1) {
  return trial.bench().random_values(form.rows * form.columns, deviation);
}

Tensor output_or_sum(Trial& trial, std::string_view name, Form form, bool accumulate,
                     std::optional<Tolerance> tolerance = {}) {
  return accumulate ? trial.updated(name, form, tolerance) : trial.output(name, form, tolerance);
}

// Adding n terms one by one in fp32 errs by about sqrt(n) 2^-24, which for very many rows is above 1e-5.
Tensor column_sums(Trial& trial, std::string_view name, Form of, bool accumulate) {
  const Tolerance tolerance = of.rows < very_many_rows ? fp32_tolerance : Tolerance{1e-4};
  return output_or_sum(trial, name, floats(of.columns), accumulate, tolerance);
}

void zero_cases(CaseList& list, DType type) {
  add_forms_and_views(list, "", matrices(type, {{1, 0}, {0, 8}, {1, 40001}}),
                      [](Trial& trial, Form form) { trial.run(op::Zero{trial.output("out", form, exact)}); });
}

void copy_cases(CaseList& list, DType type) {
  add_forms(list, "", {{type, 1, 0}, {type, 3, 37}, {DType::int8, 1, 700}}, [](Trial& trial, Form form) {
    trial.run(op::Copy{trial.input("in", form), trial.output("out", form, exact)});
  });
}

void convert_cases(CaseList& list, DType type) {
  for (const DType to : float_types) {
    const Variant convert = [to](Trial& trial, Form form) {
      trial.run(op::Convert{trial.input("in", form), trial.output("out", as(to, form), exact)});
    };
    const std::string flags = fmt::format(", into {}", type_name(to));
    add_forms_and_views(list, flags, to == type ? few(type) : matrices(type, {{1, 0}, {0, 8}}), convert);
    if (type == DType::f32 && to == DType::bf16) add_forms(list, flags, {floats(400'003)}, convert);
  }
  if (type == DType::bf16) return;
  add_forms(list, ", ties into bf16", few(type), [](Trial& trial, Form form) {
    std::vector<float> ties = random_values(trial, form);
    for (float& tie : ties) {
      tie = std::bit_cast<float>((std::bit_cast<uint32_t>(tie) & 0xffff0000U) | 0x8000U);
    }
    trial.run(op::Convert{trial.input("in", form, ties), trial.output("out", as(DType::bf16, form), exact)});
  });
}

void dequantize_cases(CaseList& list, DType type) {
  for (const DType from : {DType::nf4, DType::nf4_f32_scales, DType::int8_weights}) {
    add_forms(
        list, fmt::format(", from {}", type_name(from)),
        {{type, 1, 1}, {type, 3, 37}, {type, 64, 64}, {type, 5, 8203}}, [from](Trial& trial, Form form) {
          const Tensor in = trial.input("in", {from, 1, form.rows * form.columns});
          trial.run(op::Dequantize{in.shaped(form.rows, form.columns), trial.output("out", form, exact)});
        });
  }
}

void add_noise_cases(CaseList& list, DType type) {
  add_forms_and_views(list, "", {{type, 150, 301}, {type, 1, 1}, {type, 2, 8203}},
                      [](Trial& trial, Form form) {
                        trial.run(op::AddNoise{trial.updated("out", form), 0.7F, 0x1234567890abcdef});
                      });
}

void scale_cases(CaseList& list, DType type) {
  constexpr DropoutMask mask{0x1234567890abcdef, 20'000, 77};
  add_forms_and_views(list, ", dropping and adding", {{type, 150, 301}, {type, 1, 1}, {type, 2, 8203}},
                      [=](Trial& trial, Form form) {
                        const Tensor sum = trial.updated("out", form);
                        trial.run(op::Scale{trial.input("in", form), sum, 1.5F, sum, mask});
                      });
  add_forms(list, ", in place", few(type), [=](Trial& trial, Form form) {
    const Tensor values = trial.updated("out", form);
    trial.run(op::Scale{.in = values, .out = values, .factor = 3, .mask = mask});
  });
  add_forms(list, ", from fp32", few(type), [](Trial& trial, Form form) {
    trial.run(op::Scale{trial.input("in", as(DType::f32, form)), trial.output("out", form), 0.3F});
  });
  add_forms(list, ", adding to fp32", few(type), [](Trial& trial, Form form) {
    const Tensor sum = trial.updated("out", as(DType::f32, form));
    trial.run(op::Scale{trial.input("in", form), sum, 0.2F, sum});
  });
}

void sum_columns_cases(CaseList& list, DType type) {
  const auto sum = [](bool accumulate) -> Variant {
    return [=](Trial& trial, Form form) {
      trial.run(
          op::SumColumns{trial.input("in", form), column_sums(trial, "out", form, accumulate), accumulate});
    };
  };
  add_forms_and_views(list, "", matrices(type, {{150, 301}, {1103, 24}}), sum(false));
  add_forms(list, ", accumulating", {{type, 5, 48}, {type, 1103, 9}}, sum(true));
}

void gather_cases(CaseList& list, DType type) {
  add_forms_and_views(list, "", matrices(type, {{150, 301}}), [](Trial& trial, Form form) {
    trial.run(op::GatherRows{trial.input("table", {form.type, 5, form.columns}),
                             trial.indices("indices", trial.bench().random_indices(form.rows, 5)),
                             trial.output("out", form, exact)});
  });
}

// Most rows go to one index, and index 3 is skipped. With whole numbers no sum is rounded, even in bf16.
void scatter_to_hot_index(Trial& trial, Form form, DType table_type) {
  const Form table{table_type, 40, form.columns};
  const auto whole_numbers = [&](Form of) {
    std::vector<float> values = random_values(trial, of);
    for (float& value : values) value = std::round(value);
    return values;
  };
  std::vector<int32_t> indices = trial.bench().random_indices(form.rows, 3 * table.rows);
  for (int32_t& index : indices) index = index < table.rows ? index : 17;
  indices.front() = 3;
  trial.run(op::ScatterAddRows{trial.input("in", form, whole_numbers(form)),
                               trial.indices("indices", indices),
                               trial.updated("table", table, exact, whole_numbers(table)), 3});
}

void scatter_cases(CaseList& list, DType type) {
  add_forms_and_views(
      list, ", into 5 rows of fp32", matrices(type, {{150, 301}}), [](Trial& trial, Form form) {
        trial.run(op::ScatterAddRows{trial.input("in", form),
                                     trial.indices("indices", trial.bench().random_indices(form.rows, 5)),
                                     trial.updated("table", {DType::f32, 5, form.columns}), 3});
      });
  add_forms_and_views(list, ", each index once", few(type, 33), [](Trial& trial, Form form) {
    std::vector<int32_t> indices(form.rows);
    for (int32_t row = 0; row < form.rows; ++row) indices[row] = row * 7 % 41;
    trial.run(op::ScatterAddRows{trial.input("in", form), trial.indices("indices", indices),
                                 trial.updated("table", {form.type, 41, form.columns})});
  });
  for (const DType table_type : float_types) {
    if (table_type == DType::bf16 && type == DType::f32) continue;
    add_forms(list, fmt::format(", a hot index of {}", type_name(table_type)),
              {{type, 1, 8}, {type, 257, 33}, {type, 1103, 16}},
              [=](Trial& trial, Form form) { scatter_to_hot_index(trial, form, table_type); });
  }
}

void norm_cases(CaseList& list, DType type) {
  const auto norm = [](bool adds) -> Variant {
    return [=](Trial& trial, Form form) {
      trial.run(op::RmsNorm{trial.input("x", form), trial.input("weight", one_row(form)),
                            trial.output("out", form), trial.output("inverse_rms", floats(form.rows)), 0.01F,
                            adds ? trial.input("addend", form) : Tensor{}});
    };
  };
  add_forms_and_views(list, ", with an addend", matrices(type, {{131, 3}, {131, 48}, {131, 601}}),
                      norm(true));
  add_forms(list, "", few(type), norm(false));
  add_forms(list, ", inverse_rms with room to spare", few(type), [](Trial& trial, Form form) {
    trial.run(op::RmsNorm{trial.input("x", form), trial.input("weight", one_row(form)),
                          trial.output("out", form), trial.updated("inverse_rms", floats(form.rows + 9)),
                          1e-6F});
  });
}

void norm_backward_cases(CaseList& list, DType type) {
  const auto backward = [](bool in_place, bool accumulate_d_x, bool accumulate_d_weight) -> Variant {
    return [=](Trial& trial, Form form) {
      std::vector<float> scales = random_values(trial, floats(form.rows + 2), 0.2F);
      for (float& scale : scales) scale += 1;
      const Tensor d_x = output_or_sum(trial, "d_x", form, in_place || accumulate_d_x);
      trial.run(op::RmsNormBackward{trial.input("x", form), trial.input("weight", one_row(form)),
                                    trial.input("inverse_rms", floats(form.rows + 2), scales),
                                    in_place ? d_x : trial.input("d_out", form), d_x,
                                    column_sums(trial, "d_weight", form, accumulate_d_weight), accumulate_d_x,
                                    accumulate_d_weight});
    };
  };
  add_forms(list, ", in place", matrices(type, {{131, 3}, {131, 48}, {131, 601}, {1103, 8}}),
            backward(true, false, false));
  add_forms(list, ", in place, accumulating d_weight", few(type), backward(true, false, true));
  // On a GPU these take several turns of each block, and two passes over the partial sums.
  add_forms(list, ", accumulating both", {{type, 7001, 8}, {type, 195, 8192}}, backward(false, true, true));
  add_forms(list, "", few(type), backward(false, false, false));
  add_forms(list, ", of a frozen weight", few(type), [](Trial& trial, Form form) {
    trial.run(op::RmsNormBackward{trial.input("x", form), trial.input("weight", one_row(form)),
                                  trial.input("inverse_rms", floats(form.rows)), trial.input("d_out", form),
                                  trial.output("d_x", form)});
  });
  add_forms(list, ", accumulating d_x", few(type), backward(false, true, false));
  add_forms_and_views(list, ", accumulating both", {{type, 70, 37}, {type, 2, 8200}},
                      backward(false, true, true));
}

// Whole numbers and a table of quarters keep every product exact, so all devices round the same values.
void rotate_and_sum(Trial& trial, Form form, int64_t heads, int64_t unrotated, bool accumulate) {
  const int64_t head_size = form.columns / heads;
  const Form table{DType::f32, 7, head_size - unrotated};
  const auto multiples = [&](Form of, float deviation, float unit) {
    std::vector<float> values = random_values(trial, of, deviation);
    for (float& value : values) value = std::round(value) * unit;
    return values;
  };
  trial.run(op::Rope{trial.updated("x", form, exact, multiples(form, 100, 1)),
                     trial.indices("positions", trial.bench().random_indices(form.rows, 7)),
                     trial.input("table", table, multiples(table, 2, 0.25F)), head_size, true,
                     column_sums(trial, "column_sums", form, accumulate), accumulate});
}

void rope_cases(CaseList& list, DType type) {
  const auto summing = [](int64_t heads, int64_t unrotated, bool accumulate) -> Variant {
    return [=](Trial& trial, Form form) { rotate_and_sum(trial, form, heads, unrotated, accumulate); };
  };
  add_forms_and_views(list, ", 3 heads, summed", {{type, 1, 48}, {type, 19, 30}, {type, 4301, 48}},
                      summing(3, 0, true));
  add_forms(list, ", 35 heads, summed", {{type, 5, 4480}}, summing(35, 0, false));
  add_forms(list, ", 3 heads, partial, summed", {{type, 19, 192}}, summing(3, 16, false));
  for (const bool inverse : {false, true}) {
    const auto rotate = [=](int64_t unrotated) -> Variant {
      return [=](Trial& trial, Form form) {
        const int64_t head_size = form.columns / 3;
        trial.run(op::Rope{trial.updated("x", form),
                           trial.indices("positions", trial.bench().random_indices(form.rows, 7)),
                           trial.input("table", {DType::f32, 7, head_size - unrotated}), head_size, inverse});
      };
    };
    Forms forms{{type, 1, 6}, {type, very_many_rows, 6}, {type, 2, 8208}};
    for (const int64_t half : {1, 4, 5, 12, 32, 40, 64}) forms.push_back({type, 19, 6 * half});
    add_forms_and_views(list, inverse ? ", 3 heads, inverse" : ", 3 heads", forms, rotate(0));
    add_forms(list, inverse ? ", 3 heads, partial, inverse" : ", 3 heads, partial",
              {{type, 19, 54}, {type, 19, 192}}, rotate(16));
  }
}

// A deviation of 200 reaches far into both tails of the sigmoid.
void swiglu_cases(CaseList& list, DType type) {
  const auto activate = [](float deviation) -> Variant {
    return [=](Trial& trial, Form form) {
      trial.run(op::SwiGlu{trial.input("gate", form, random_values(trial, form, deviation)),
                           trial.input("up", form), trial.output("out", form)});
    };
  };
  add_forms_and_views(list, "", matrices(type, {{700, 71}}), activate(1));
  add_forms(list, ", huge gates", {{type, 700, 71}, {type, 9, 64}}, activate(200));
}

void swiglu_backward_cases(CaseList& list, DType type) {
  const auto backward = [](float deviation) -> Variant {
    return [=](Trial& trial, Form form) {
      trial.run(op::SwiGluBackward{trial.updated("gate", form, {}, random_values(trial, form, deviation)),
                                   trial.updated("up", form), trial.updated("d_out", form)});
    };
  };
  add_forms_and_views(list, "", matrices(type, {{700, 71}}), backward(1));
  add_forms(list, ", huge gates", {{type, 700, 71}, {type, 9, 64}}, backward(200));
}

enum class Gradient { none, separate, in_place };

// The form is that of d_logits.
void cross_entropy_cases(CaseList& list, DType type) {
  const auto loss = [](Gradient gradient, float deviation, bool weighted = false) -> Variant {
    return [=](Trial& trial, Form form) {
      const std::vector<float> values = random_values(trial, form, deviation);
      std::vector<int32_t> targets = trial.bench().random_indices(form.rows, form.columns);
      targets.front() = 0;
      targets.back() = static_cast<int32_t>(form.columns - 1);
      const Form logits = gradient == Gradient::separate ? as(DType::f32, form) : form;
      op::CrossEntropy op{.logits = gradient == Gradient::in_place
                                        ? trial.updated("logits", logits, {}, values)
                                        : trial.workspace("logits", logits, values),
                          .targets = trial.indices("targets", targets),
                          .losses = trial.output("losses", floats(form.rows)),
                          .scale = 0.25F};
      if (weighted) op.weights = trial.input("weights", floats(form.rows));
      if (gradient == Gradient::in_place) op.d_logits = op.logits;
      if (gradient == Gradient::separate) op.d_logits = trial.output("d_logits", form);
      trial.run(op);
    };
  };
  add_forms_and_views(list, "", matrices(type, {{29, 2}, {29, 101}, {29, 5003}}),
                      loss(Gradient::separate, 1));
  add_forms(list, ", huge logits", {{type, 29, 2}, {type, 29, 101}, {type, 29, 5003}, {type, 3, 8200}},
            loss(Gradient::separate, 60));
  add_forms(list, ", weighted", few(type), loss(Gradient::separate, 1, true));
  add_forms_and_views(list, ", in place", {{type, 5, 37}, {type, 3, 8200}, {type, 2, 40'008}},
                      loss(Gradient::in_place, 1));
  // Rows that end in a GPU's registers, in its shared memory, and beyond both.
  if (type == DType::bf16) {
    add_forms(list, ", in place", {{type, 2, 106'496}, {type, 2, 131'080}, {type, 3, 170'008}},
              loss(Gradient::in_place, 1));
  }
  add_forms(list, ", in place, weighted, huge logits", few(type), loss(Gradient::in_place, 60, true));
  add_forms(list, ", no gradient", few(type), loss(Gradient::none, 1));
}

// Whole-number logits make many ties. A few tokens hold all the probability, so rounding decides no draw.
void draw_cases(CaseList& list, DType type) {
  const auto draw = [](op::TokenFilter filter, bool ties = false) -> Variant {
    return [=](Trial& trial, Form form) {
      std::vector<float> logits = random_values(trial, form, 3);
      for (float& logit : logits) logit = ties ? std::round(logit / 3) : logit;
      std::vector<int32_t> draws = trial.bench().random_indices(form.rows, int64_t{1} << 31);
      if (form.rows > 5) {
        draws[0] = 0;
        logits[(2 * form.columns) - 1] = std::numeric_limits<float>::quiet_NaN();
        logits[2 * form.columns] = std::numeric_limits<float>::infinity();
        logits[3 * form.columns] = -std::numeric_limits<float>::infinity();
      }
      trial.run(op::DrawTokens{trial.workspace("logits", form, logits), trial.indices("draws", draws),
                               trial.output_indices("tokens", form.rows), filter});
    };
  };
  const Forms forms{{type, 1, 1}, {type, 9, 37}, {type, 3, 300}};
  add_forms_and_views(list, "", {{type, 1, 1}, {type, 29, 37}, {type, 3, 1025}, {type, 1, 4203}}, draw({}));
  add_forms(list, ", greedy, with ties", forms, draw({std::numeric_limits<float>::max()}, true));
  add_forms(list, ", top 5, with ties", forms, draw({0.5F, 5}, true));
  add_forms(list, ", top 0.6", forms, draw({0.4F, 0, 0.6F}));
  add_forms(list, ", top 20, then 0.8", forms, draw({0.3F, 20, 0.8F}));
}

void fold_cases(CaseList& list, DType type) {
  const auto fold = [](bool accumulate, std::optional<int64_t> own_row) -> Variant {
    return [=](Trial& trial, Form form) {
      trial.run(op::Fold{trial.input("pieces", as(DType::f32, form)),
                         output_or_sum(trial, "sum", one_row(form), accumulate, exact),
                         accumulate,
                         own_row ? trial.input("own_piece", floats(form.columns)) : Tensor{},
                         own_row.value_or(0),
                         {0x1234567890abcdef, 7, 3'000'000'001}});
    };
  };
  Forms forms{{type, 5, 40001}};
  for (const int64_t width : awkward_widths) forms.push_back({type, 3, width});
  for (const bool accumulate : {false, true}) {
    const std::string flag = accumulate ? ", accumulating" : "";
    add_forms_and_views(list, flag + ", own row 2", forms, fold(accumulate, 2));
    add_forms(list, flag + ", own row 0", few(type, 1), fold(accumulate, 0));
    // As on a rank that has no micro-batch in this round.
    add_forms(list, flag + ", own row beyond the pieces", few(type, 2), fold(accumulate, 4));
    add_forms(list, flag, {{type, 1, 48}, {type, 33, 37}}, fold(accumulate, {}));
  }
  if (type == DType::f32) return;
  add_forms(list, ", into fp32", few(type, 1), [](Trial& trial, Form form) {
    trial.run(op::Fold{trial.input("pieces", form), trial.updated("sum", floats(form.columns), exact), true});
  });
}

void row_squares_cases(CaseList& list, DType type) {
  add_forms_and_views(list, "", matrices(type, {{5, 301}, {9, 4096}}), [](Trial& trial, Form form) {
    const Tolerance tolerance{form.columns < 1024 ? 1e-6 : 1e-5};
    trial.run(op::SumRowSquares{trial.input("in", form), trial.output("out", floats(form.rows), tolerance)});
  });
}

void sum_cases(CaseList& list, DType type) {
  add_forms_and_views(list, "", vectors(type, 40001), [](Trial& trial, Form form) {
    // The ends cancel, and would swallow the low bits of the rest in fp32.
    std::vector<float> values = random_values(trial, form);
    values.front() = 1e6F;
    values.back() = -1e6F;
    trial.run(op::Sum{trial.input("in", form, values), trial.output("out", floats(1), Tolerance{1e-6})});
  });
}

// Every back end has the same arithmetic and the same noise, and so the same bits.
void adamw_cases(CaseList& list, DType type) {
  const auto update = [](DType state_type, bool has_master, DType gradient_type = DType::f32) -> Variant {
    return [=](Trial& trial, Form form) {
      std::vector<float> squares = random_values(trial, form);
      for (float& value : squares) value *= value;
      const std::vector<float> master = random_values(trial, floats(form.columns));
      std::vector<float> weights = master;
      for (size_t edited = 2; edited < weights.size(); edited += 3) weights[edited] /= 2;
      trial.run(op::AdamW{
          .gradient = trial.input("gradient", as(gradient_type, form)),
          .weights = trial.updated("weights", form, exact, weights),
          .master = has_master ? trial.updated("master", floats(form.columns), exact, master) : Tensor{},
          .exp_avg = trial.updated("exp_avg", as(state_type, form), exact),
          .exp_avg_sq = trial.updated("exp_avg_sq", as(state_type, form), exact, squares),
          .coefficients = {0.7F, 0.9F, 0.1F, 0.95F, 0.05F, 1e-3F, 0.99F, 0.02F, 1.3F},
          .random_key = 0x1234567890abcdef,
          .first_element = 3'000'000'001});
    };
  };
  add_forms_and_views(list, "", vectors(type, 40001), update(type, false));
  add_forms_and_views(list, ", int8 state", vectors(type, 40001), update(DType::int8, false));
  add_forms(list, ", bf16 gradient and state", few(type, 1), update(DType::bf16, false, DType::bf16));
  add_forms(list, ", int8 state, bf16 gradient", few(type, 1), update(DType::int8, false, DType::bf16));
  add_forms(list, ", bf16 gradient", {{type, 1, 1025}}, update(DType::f32, type == DType::bf16, DType::bf16));
  if (type == DType::bf16) {
    add_forms_and_views(list, ", fp32 state and a master", vectors(type, 40001), update(DType::f32, true));
    add_forms(list, ", fp32 state", few(type, 1), update(DType::f32, false));
  } else {
    add_forms(list, ", bf16 state", few(type, 1), update(DType::bf16, false));
  }
}

void random_normal_cases(CaseList& list, DType type) {
  add_forms_and_views(list, "", vectors(type, 40001), [](Trial& trial, Form form) {
    trial.run(op::RandomNormal{trial.output("out", form), 0.02F, 0x1234567890abcdef, 3'000'000'001});
  });
}

}  // namespace

std::vector<Case> conformance_cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* operation, void (*add_cases)(CaseList&, DType), bool fp32_only = false) {
    CaseList list(cases, operation);
    add_cases(list, DType::f32);
    if (!fp32_only) add_cases(list, DType::bf16);
  };
  add("Zero", zero_cases);
  add("Copy", copy_cases, true);
  add("Convert", convert_cases);
  add("Dequantize", dequantize_cases);
  add("AddNoise", add_noise_cases);
  add("Scale", scale_cases);
  add("Matmul", add_matmul_cases);
  add("Matmul", add_epilogue_cases);
  add("SumColumns", sum_columns_cases);
  add("GatherRows", gather_cases);
  add("ScatterAddRows", scatter_cases);
  add("RmsNorm", norm_cases);
  add("RmsNormBackward", norm_backward_cases);
  add("Rope", rope_cases);
  add("Attention", add_attention_cases);
  add("CachedAttention", add_cached_attention_cases);
  add("SwiGlu", swiglu_cases);
  add("SwiGluBackward", swiglu_backward_cases);
  add("CrossEntropy", cross_entropy_cases);
  add("DrawTokens", draw_cases, true);
  add("Fold", fold_cases);
  add("SumRowSquares", row_squares_cases);
  add("Sum", sum_cases, true);
  add("AdamW", adamw_cases);
  add("RandomNormal", random_normal_cases);
  return cases;
}

}  // namespace zrun::check
