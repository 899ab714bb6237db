#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/program.h"

namespace zrun::jinja {

// It lives on the stack. No expression yields it, so it cannot outlive its loop.
struct Loop {
  const Statement& statement;
  Value source;  // A list or a range.
  size_t index = 0;
  size_t tried = 0;           // How many of the source's items have been tested, if the loop has a condition.
  std::vector<Value> sieved;  // The items that met the condition.
};

namespace {

enum class Flow { onward, leave_loop, next_item };

class Interpreter {
 public:
  Interpreter(const Program& program, Workspace& work, Values variables)
      : work_(work), variables_(variables), slots_(program.slots) {}

  int line() const { return line_; }

  Flow run_scope(const Block& block, Writer& out) {
    enter_scope(block);
    return run_block(block, out);
  }

 private:
  Descent descend() { return {depth_, max_render_depth, "blocks and expressions"}; }

  void enter_scope(const Block& block) {
    work_.spend(1 + block.bindings.size());
    for (const Binding& binding : block.bindings) {
      switch (binding.source) {
        case Binding::Source::nothing: slots_[binding.slot] = undefined_value(binding.name); break;
        case Binding::Source::outer_slot: slots_[binding.slot] = slots_[binding.index]; break;
        case Binding::Source::variable: slots_[binding.slot] = variables_[binding.index]; break;
      }
    }
  }

  Flow run_block(const Block& block, Writer& out) {
    const Descent descent = descend();
    for (const Statement& statement : block.statements) {
      line_ = statement.line;
      work_.spend(1);
      const Flow flow = run_statement(statement, out);
      if (flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run_statement(const Statement& statement, Writer& out) {
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.action) {
      case Action::print: print_value(out, evaluate(expressions[0])); break;
      case Action::branch:
        for (size_t index = 0; index < statement.blocks.size(); ++index) {
          if (index == expressions.size() || is_true(evaluate(expressions[index]))) {
            return run_block(statement.blocks[index], out);
          }
        }
        break;
      case Action::loop:
      case Action::sieve_loop: return run_loop(statement, out);
      case Action::assign: assign(expressions[0], evaluate(expressions[1])); break;
      case Action::capture: assign(expressions[0], capture(statement)); break;
      case Action::filter: {
        const Value text = capture(statement);
        out.add(text.is_text() ? text.text() : as_string(text));
        break;
      }
      case Action::generation: {
        const int64_t begin = out.size();
        const Flow flow = run_scope(statement.blocks[0], out);
        out.mark_from(begin);
        return flow;
      }
      case Action::macro: assign(expressions[0], {.kind = Kind::macro, .macro = &statement}); break;
      case Action::leave_loop: return Flow::leave_loop;
      case Action::next_item: return Flow::next_item;
    }
    return Flow::onward;
  }

  Value capture(const Statement& statement) {
    Writer out(work_);
    run_scope(statement.blocks[0], out);
    captured_ = out.keep();
    return evaluate(statement.expressions.back());
  }

  void assign(const Expression& target, const Value& value) {
    line_ = target.line;
    work_.spend(1);
    if (target.form == Form::name) {
      slots_[target.slot] = value;
    } else if (target.form == Form::attribute) {
      set_attribute(work_, slots_[target.operands[0].slot], target.text, value);
    } else {
      const Values parts = elements_of(work_, value);
      if (parts.size() != target.operands.size()) {
        refuse_misuse(
            fmt::format("cannot unpack {} values into {} names", parts.size(), target.operands.size()));
      }
      for (size_t index = 0; index < parts.size(); ++index) assign(target.operands[index], parts[index]);
    }
  }

  // An item is tested no sooner than it is needed, because the body may change what the condition reads.
  bool reaches(Loop& loop, size_t index) {
    const Statement& statement = loop.statement;
    if (statement.action == Action::loop) return index < loop.source.size;
    while (loop.sieved.size() <= index && loop.tried < loop.source.size) {
      enter_scope(statement.blocks[2]);
      assign(statement.expressions[2], element_at(loop.source, loop.tried++));
      if (!is_true(evaluate(statement.expressions[3]))) continue;
      work_.spend_bytes(sizeof(Value));
      loop.sieved.push_back(evaluate(statement.expressions[2]));  // An unpacked item comes back as a tuple.
    }
    return index < loop.sieved.size();
  }

  static Value loop_item(const Loop& loop, size_t index) {
    return loop.statement.action == Action::loop ? element_at(loop.source, index) : loop.sieved[index];
  }

  int64_t loop_length(Loop& loop) {
    reaches(loop, loop.source.size);
    return loop.statement.action == Action::loop ? loop.source.size : std::ssize(loop.sieved);
  }

  Flow run_loop(const Statement& statement, Writer& out) {
    const Value source = evaluate(statement.expressions[1]);
    Loop loop{
        .statement = statement,
        .source = source.is(Kind::range) ? source : items_value(Kind::list, elements_of(work_, source))};
    // As in Jinja, a pass that ends in break or continue does not rule `else` out.
    bool finished_a_pass = false;
    for (; reaches(loop, loop.index); ++loop.index) {
      enter_scope(statement.blocks[0]);
      slots_[statement.first_slot] = {.kind = Kind::loop, .loop = &loop};
      assign(statement.expressions[0], loop_item(loop, loop.index));
      const Flow flow = run_block(statement.blocks[0], out);
      if (flow == Flow::leave_loop) break;
      if (flow == Flow::onward) finished_a_pass = true;
    }
    slots_[statement.first_slot] = {};
    return finished_a_pass ? Flow::onward : run_scope(statement.blocks[1], out);
  }

  Value loop_attribute(Loop& loop, std::string_view name) {
    const auto index = static_cast<int64_t>(loop.index);
    if (name == "index0") return integer_value(index);
    if (name == "index") return integer_value(index + 1);
    if (name == "first") return boolean_value(index == 0);
    if (name == "last") return boolean_value(!reaches(loop, index + 1));
    if (name == "length") return integer_value(loop_length(loop));
    if (name == "revindex") return integer_value(loop_length(loop) - index);
    if (name == "revindex0") return integer_value(loop_length(loop) - index - 1);
    if (name == "previtem") return index > 0 ? loop_item(loop, index - 1) : undefined_value(name);
    if (name == "nextitem") {
      return reaches(loop, index + 1) ? loop_item(loop, index + 1) : undefined_value(name);
    }
    if (name == "depth" || name == "depth0") return integer_value(name == "depth" ? 1 : 0);
    refuse_lacking(fmt::format("the attribute {} of a loop", in_quotes(name)));
  }

  Value evaluate(const Expression& expression) {
    line_ = expression.line;
    work_.spend(1);
    if (expression.form == Form::constant) return expression.constant;
    if (expression.form == Form::name) {
      if (slots_[expression.slot].is(Kind::loop)) refuse_lacking("'loop' other than in loop.NAME");
      return slots_[expression.slot];
    }
    const Descent descent = descend();
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.form) {
      case Form::captured: return captured_;
      case Form::attribute: return attribute_of(evaluate_owner(expression), expression.text);
      case Form::call: return evaluate_call(expression);
      case Form::comparison: return boolean_value(evaluate_comparison(expression));
      case Form::negation: return boolean_value(!is_true(evaluate(operands[0])));
      case Form::conjunction:
      case Form::disjunction: {
        const Value left = evaluate(operands[0]);
        return is_true(left) == (expression.form == Form::disjunction) ? left : evaluate(operands[1]);
      }
      case Form::choice: return evaluate(operands[is_true(evaluate(operands[1])) ? 0 : 2]);
      default: return evaluate_strictly(expression);
    }
  }

  // For the forms that need all their operands. Few need the heap for them.
  Value evaluate_strictly(const Expression& expression) {
    const size_t count = expression.operands.size();
    std::array<Value, 4> few;
    std::vector<Value> many(count > few.size() ? count : 0);
    const std::span<Value> values(many.empty() ? few.data() : many.data(), count);
    for (size_t index = 0; index < count; ++index) values[index] = evaluate(expression.operands[index]);
    line_ = expression.line;
    switch (expression.form) {
      case Form::list: return work_.keep(Kind::list, values);
      case Form::tuple: return work_.keep(Kind::tuple, values);
      case Form::dict: return make_dict(work_, values);
      case Form::item: return get_item(work_, values[0], values[1]);
      case Form::slice: return get_slice(work_, values[0], values[1], values[2], values[3]);
      case Form::negative:
      case Form::positive: return apply_sign(values[0], expression.form == Form::negative);
      case Form::arithmetic: return calculate(work_, expression.operators[0], values[0], values[1]);
      default:
        if (expression.builtin == nullptr) refuse_unknown_builtin(expression);
        return call_builtin(work_, *expression.builtin, values[0],
                            arguments_of(expression, values.subspan(1)));
    }
  }

  Arguments unpack_arguments(const Expression& call, Values values) {
    const Value& dict = values.back();
    if (!dict.is(Kind::dict)) refuse_kind(dict, "a dict after **");
    const Value written = items_value(Kind::list, call.constant_items);
    for (const Value& keyword : dict.span()) {
      work_.scan(keyword.size);
      require_plain_keyword(as_string(keyword), call.line);
      if (relation_holds(work_, Operator::in, keyword, written)) {
        refuse_misuse(in_quotes(keyword.text()) + " is given twice");
      }
    }
    const auto joined = [&](Values first, Values second) {
      return work_.concatenate(items_value(Kind::list, first), items_value(Kind::list, second)).span();
    };
    const size_t positional = values.size() - 1 - written.size;
    return {.positional = values.first(positional),
            .keywords = joined(written.span(), dict.span()),
            .named = joined(values.subspan(positional, written.size), dict.dict_values())};
  }

  Arguments arguments_of(const Expression& call, Values values) {
    if (call.unpacks) return unpack_arguments(call, values);
    const size_t named = call.keywords.size();
    return {.positional = values.first(values.size() - named),
            .keywords = call.constant_items,
            .named = values.last(named)};
  }

  // The one place that may hold a loop.
  Value evaluate_owner(const Expression& attribute) {
    const Expression& owner = attribute.operands[0];
    const Value value = owner.form == Form::name ? slots_[owner.slot] : evaluate(owner);
    line_ = attribute.line;
    return value;
  }

  Value attribute_of(const Value& owner, std::string_view name) {
    return owner.is(Kind::loop) ? loop_attribute(*owner.loop, name) : get_attribute(work_, owner, name);
  }

  bool evaluate_comparison(const Expression& comparison) {
    Value left = evaluate(comparison.operands[0]);
    for (size_t index = 0; index < comparison.operators.size(); ++index) {
      const Value right = evaluate(comparison.operands[index + 1]);
      line_ = comparison.line;
      if (!relation_holds(work_, comparison.operators[index], left, right)) return false;
      left = right;
    }
    return true;
  }

  Value evaluate_call(const Expression& call) {
    const Expression& named = call.operands[0];
    const bool has_owner = named.form == Form::attribute;
    const Value owner = has_owner ? evaluate_owner(named) : Value();
    const Builtin* const method = find_method(owner.kind, named.text);
    Value callee{.kind = Kind::function, .function = method};
    if (method == nullptr) callee = has_owner ? attribute_of(owner, named.text) : evaluate(named);
    std::vector<Value> values(call.operands.size() - 1);
    for (size_t index = 0; index < values.size(); ++index) values[index] = evaluate(call.operands[index + 1]);
    line_ = call.line;
    if (callee.is(Kind::function)) {
      return call_builtin(work_, *callee.function, owner, arguments_of(call, values));
    }
    if (callee.is(Kind::method)) refuse_lacking("this call of " + describe_kind(callee));
    if (is_mutating_method(owner.kind, named.text)) {
      refuse("{} would change {}, which transformers forbids; build a new one in a namespace",
             in_quotes(named.text), describe_kind(owner));
    }
    if (!callee.is(Kind::macro)) refuse_kind(callee, "a macro or a function");
    const Value text = call_macro(*callee.macro, arguments_of(call, values));
    line_ = call.line;
    return text;
  }

  // One for each parameter, and null where none is given.
  std::vector<const Value*> match_parameters(const Statement& macro, const Arguments& arguments) {
    const std::string& name = macro.expressions[0].text;
    if (arguments.positional.size() > macro.parameters) {
      refuse("{} has too many arguments; correct the template", in_quotes(name));
    }
    std::vector<const Value*> given(macro.parameters);
    for (size_t index = 0; index < arguments.positional.size(); ++index) {
      given[index] = &arguments.positional[index];
    }
    for (size_t named = 0; named < arguments.keywords.size(); ++named) {
      const std::string_view keyword = arguments.keywords[named].text();
      work_.scan(macro.parameters * keyword.size());
      size_t index = arguments.positional.size();
      while (index < macro.parameters && macro.expressions[index + 1].text != keyword) ++index;
      if (index == macro.parameters) {
        refuse("{} cannot take the argument {}; correct the template", in_quotes(name), in_quotes(keyword));
      }
      given[index] = &arguments.named[named];
    }
    return given;
  }

  Value call_macro(const Statement& macro, const Arguments& arguments) {
    const Descent descent(macro_depth_, max_macro_depth, "calls of macros");
    const std::vector<const Value*> given = match_parameters(macro, arguments);
    const std::span<Value> own_slots =
        std::span(slots_).subspan(macro.first_slot, macro.end_slot - macro.first_slot);
    work_.spend(own_slots.size());
    const std::vector<Value> callers_slots(own_slots.begin(), own_slots.end());

    enter_scope(macro.blocks[0]);
    for (size_t index = 0; index < macro.parameters; ++index) {
      const Expression& parameter = macro.expressions[index + 1];
      slots_[parameter.slot] = given[index] != nullptr ? *given[index] : undefined_value(parameter.text);
    }
    const size_t defaults = macro.expressions.size() - 1 - macro.parameters;
    for (size_t index = macro.parameters - defaults; index < macro.parameters; ++index) {
      if (given[index] == nullptr) {
        assign(macro.expressions[index + 1], evaluate(macro.expressions[index + 1 + defaults]));
      }
    }
    Writer out(work_);
    run_block(macro.blocks[0], out);
    std::ranges::copy(callers_slots, own_slots.begin());
    return out.keep();
  }

  Workspace& work_;
  Values variables_;
  std::vector<Value> slots_;
  Value captured_;
  int line_ = 1;
  int depth_ = 0;
  int macro_depth_ = 0;
};

}  // namespace

Rendering run_program(const Program& program, Workspace& work, Values variables) {
  Interpreter interpreter(program, work, variables);
  Writer out(work);
  try {
    interpreter.run_scope(program.top, out);
  } catch (Refusal& refusal) {
    refusal.line = interpreter.line();
    throw;
  }
  return out.release();
}

}  // namespace zrun::jinja
