// Jinja settles what a name means before it renders. The top, a macro, each pass of a loop and every other
// block but `if` is a scope, and an assignment never leaves its scope. A name starts there with the value
// that it has around it. The exception is a name that is first met in an assignment outside any `if`, and
// that no enclosing scope mentions: it starts undefined, and so hides the caller's variable even from blocks
// that run earlier.

#include <optional>

#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/program.h"

namespace zrun::jinja {
namespace {

struct Scope {
  const Scope* outer;
  Block& block;
  bool allows_break = false;
  bool is_callable = false;  // Within a macro or a generation block.
  std::unordered_map<std::string_view, size_t> slots;
};

std::optional<size_t> find_slot(const Scope* scope, std::string_view name) {
  for (; scope != nullptr; scope = scope->outer) {
    const auto found = scope->slots.find(name);
    if (found != scope->slots.end()) return found->second;
  }
  return std::nullopt;
}

Scope inner_scope(const Scope& outer, Block& block) {
  return {.outer = &outer, .block = block, .is_callable = outer.is_callable};
}

void require_no_names(const Expression& expression) {
  if (expression.form == Form::name) refuse_lacking("a variable in the filter of a block", expression.line);
  for (const Expression& operand : expression.operands) require_no_names(operand);
}

// A list such as ['user', 'tool'] then costs no memory, however often a loop meets it.
void fold_constant_items(Expression& array) {
  for (const Expression& item : array.operands) {
    if (item.form != Form::constant) return;
  }
  for (const Expression& item : array.operands) array.constant_items.push_back(item.constant);
  array.constant = items_value(array.form == Form::list ? Kind::list : Kind::tuple, array.constant_items);
  array.form = Form::constant;
}

class Resolver {
 public:
  explicit Resolver(Program& program) : program_(program) {}

  void resolve(Scope& scope, int line) {
    const Descent descent(depth_, max_scope_depth, "scopes", line);
    declare_names(scope, scope.block, false);
    link_block(scope, scope.block, false);
  }

 private:
  size_t variable_index(const Expression& name) {
    const auto [entry, is_new] = variable_indices_.try_emplace(name.text, program_.variables.size());
    if (is_new) program_.variables.push_back({.name = name.text, .line = name.line});
    return entry->second;
  }

  void declare(Scope& scope, const Expression& name, bool reads_variable) {
    Binding binding{
        .name = name.text, .slot = program_.slots++, .source = Binding::Source::nothing, .index = 0};
    if (const std::optional<size_t> outer = find_slot(scope.outer, name.text)) {
      binding.source = Binding::Source::outer_slot;
      binding.index = *outer;
    } else if (reads_variable) {
      binding.source = Binding::Source::variable;
      binding.index = variable_index(name);
    }
    scope.slots[name.text] = binding.slot;
    scope.block.bindings.push_back(binding);
  }

  void declare_reads(Scope& scope, const Expression& expression) {
    if (expression.form == Form::name && !find_slot(&scope, expression.text)) {
      declare(scope, expression, true);
    }
    for (const Expression& operand : expression.operands) declare_reads(scope, operand);
  }

  void declare_target(Scope& scope, const Expression& target, bool is_conditional) {
    if (target.form == Form::attribute) return declare_reads(scope, target);
    for (const Expression& part : target.operands) declare_target(scope, part, is_conditional);
    if (target.form != Form::name) return;
    if (target.text == "loop") refuse_lacking("assigning to 'loop'", target.line);
    if (!scope.slots.contains(target.text)) declare(scope, target, is_conditional);
  }

  // The first pass over a scope, which leaves the scopes within it out.
  void declare_names(Scope& scope, const Block& block, bool is_conditional) {
    for (const Statement& statement : block.statements) {
      const std::vector<Expression>& expressions = statement.expressions;
      switch (statement.action) {
        case Action::print: declare_reads(scope, expressions[0]); break;
        case Action::branch:
          for (const Expression& condition : expressions) declare_reads(scope, condition);
          for (const Block& branch : statement.blocks) declare_names(scope, branch, true);
          break;
        case Action::loop:
        case Action::sieve_loop: declare_reads(scope, expressions[1]); break;
        case Action::assign: declare_reads(scope, expressions[1]); [[fallthrough]];
        case Action::capture:
        case Action::macro: declare_target(scope, expressions[0], is_conditional); break;
        default: break;
      }
    }
  }

  // Jinja lets an unknown filter or test pass under a condition, until it is reached.
  static void link(const Scope& scope, Expression& expression, bool is_conditional) {
    const std::string& text = expression.text;
    for (Expression& operand : expression.operands) {
      link(scope, operand, is_conditional || expression.form == Form::choice);
    }
    for (const std::string& keyword : expression.keywords) {
      expression.constant_items.push_back(text_value(keyword));
    }
    if (expression.form == Form::name) {
      if (text == "self" ||
          (scope.is_callable && (text == "caller" || text == "varargs" || text == "kwargs"))) {
        refuse_lacking("the special name " + in_quotes(text), expression.line);
      }
      expression.slot = find_slot(&scope, text).value_or(0);
    } else if (expression.form == Form::filter || expression.form == Form::test) {
      expression.builtin = expression.form == Form::filter ? find_filter(text) : find_test(text);
      if (expression.builtin == nullptr && !is_conditional) refuse_unknown_builtin(expression);
    } else if (expression.form == Form::string) {
      expression.constant = text_value(text);
      expression.form = Form::constant;
    } else if (expression.form == Form::list || expression.form == Form::tuple) {
      fold_constant_items(expression);
    }
  }

  void link_block(const Scope& scope, Block& block, bool is_conditional) {
    for (Statement& statement : block.statements) {
      switch (statement.action) {
        case Action::print:
        case Action::assign:
          for (Expression& expression : statement.expressions) link(scope, expression, is_conditional);
          break;
        case Action::branch:
          for (Expression& condition : statement.expressions) link(scope, condition, true);
          for (Block& branch : statement.blocks) link_block(scope, branch, true);
          break;
        case Action::loop:
        case Action::sieve_loop:
          link(scope, statement.expressions[1], is_conditional);
          resolve_loop(scope, statement);
          break;
        case Action::macro: resolve_macro(scope, statement); break;
        case Action::leave_loop:
        case Action::next_item:
          if (!scope.allows_break) {
            refuse_lacking("'break' or 'continue' that is not directly in a loop", statement.line);
          }
          break;
        default: resolve_captured(scope, statement);
      }
    }
  }

  void resolve_loop(const Scope& scope, Statement& loop) {
    std::vector<Expression>& expressions = loop.expressions;
    Scope body = inner_scope(scope, loop.blocks[0]);
    body.allows_break = true;
    body.slots["loop"] = loop.first_slot = program_.slots++;
    declare_target(body, expressions[0], false);
    link(body, expressions[0], false);
    resolve(body, loop.line);

    Scope otherwise = inner_scope(scope, loop.blocks[1]);
    otherwise.allows_break = scope.allows_break;
    resolve(otherwise, loop.line);

    if (loop.action != Action::sieve_loop) return;
    Scope sieve = inner_scope(scope, loop.blocks[2]);
    declare_target(sieve, expressions[2], false);
    declare_reads(sieve, expressions[3]);
    link(sieve, expressions[2], false);
    link(sieve, expressions[3], false);
  }

  // A macro at the top sees only its own slots and the top's, so a call has just its own to save.
  void resolve_macro(const Scope& scope, Statement& macro) {
    if (scope.outer != nullptr) refuse_lacking("a macro defined inside a loop or another block", macro.line);
    link(scope, macro.expressions[0], false);
    macro.first_slot = program_.slots;
    Scope body = inner_scope(scope, macro.blocks[0]);
    body.is_callable = true;
    for (size_t index = 1; index < macro.expressions.size(); ++index) {
      const Expression& expression = macro.expressions[index];
      if (index > macro.parameters) {
        declare_reads(body, expression);
      } else if (body.slots.contains(expression.text)) {
        refuse_syntax(expression.line, "two parameters are named " + in_quotes(expression.text));
      } else {
        declare_target(body, expression, false);
      }
    }
    resolve(body, macro.line);
    for (size_t index = 1; index < macro.expressions.size(); ++index) {
      link(body, macro.expressions[index], false);
    }
    macro.end_slot = program_.slots;
  }

  void resolve_captured(const Scope& scope, Statement& statement) {
    Scope body = inner_scope(scope, statement.blocks[0]);
    if (statement.action == Action::generation) {
      body.is_callable = true;
      program_.has_generation_blocks = true;
    } else {
      require_no_names(statement.expressions.back());
    }
    resolve(body, statement.line);
    for (Expression& expression : statement.expressions) link(scope, expression, false);
  }

  Program& program_;
  std::unordered_map<std::string_view, size_t> variable_indices_;
  int depth_ = 0;
};

}  // namespace

void refuse_unknown_builtin(const Expression& use) {
  refuse_lacking((use.form == Form::filter ? "the filter " : "the test ") + in_quotes(use.text), use.line);
}

void resolve_names(Program& program) {
  Scope top{.outer = nullptr, .block = program.top};
  Resolver(program).resolve(top, 1);
}

}  // namespace zrun::jinja
