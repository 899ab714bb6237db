#pragma once

#include "core/text.h"
#include "data/jinja/operators.h"
#include "data/jinja/value.h"

// A template's tokens and its tree, and the passes over them.
namespace zrun::jinja {

// A symbol is an operator, a bracket, or one of {{ }} {% %}.
enum class TokenKind { text, symbol, name, string, integer, real, end };

struct Token {
  TokenKind kind;
  int line;
  std::string text;  // A string's escapes are decoded.
};

// Drops comments and the white space that trim_blocks, lstrip_blocks and "-" remove. The last token is `end`.
std::vector<Token> split_into_tokens(std::string_view source);

// Each comment lists the operands.
enum class Form {
  constant,
  string,
  name,
  captured,     // The text of the block that a filter applies to.
  list,         // items...
  tuple,        // items...
  dict,         // key, value...
  attribute,    // object
  item,         // object, key
  slice,        // object, start, stop, step
  call,         // callee, arguments...
  filter,       // subject, arguments...
  test,         // subject, arguments...
  negative,     // number
  positive,     // number
  arithmetic,   // left, right
  comparison,   // first, others...
  negation,     // condition
  conjunction,  // left, right
  disjunction,  // left, right
  choice,       // value, condition, alternative
};

struct Expression {
  Form form = Form::constant;
  int line = 0;
  int height = 1;
  std::string text;  // A string, or the name of a variable, an attribute, a filter or a test.
  Value constant;
  std::vector<Expression> operands;
  std::vector<Operator> operators;    // One between each two operands.
  std::vector<std::string> keywords;  // The names of the keyword arguments, which come last.
  std::vector<Value> constant_items;  // The keywords as values, or the items of a constant list or tuple.
  bool unpacks = false;               // The last argument of a call follows **.
  const Builtin* builtin = nullptr;
  size_t slot = 0;
};

// Where a name gets its value whenever its scope is entered.
struct Binding {
  enum class Source { nothing, outer_slot, variable };
  std::string_view name;
  size_t slot;
  Source source;
  size_t index;
};

struct Block {
  std::vector<Statement> statements;
  std::vector<Binding> bindings;
};

// Each comment lists the expressions, then the blocks.
enum class Action {
  print,       // value
  branch,      // conditions...; one for each, and perhaps `else`
  loop,        // target, items; body, else
  sieve_loop,  // target, items, target again, condition; body, else, the condition's scope
  assign,      // target, value
  capture,     // target, value made of what is captured; body
  filter,      // value made of what is captured; body
  generation,  // ; body
  macro,       // name, parameters..., defaults...; body
  leave_loop,
  next_item,
};

struct Statement {
  Action action = Action::print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  size_t parameters = 0;  // A macro's number of parameters.
  size_t first_slot = 0;  // A loop's `loop`, or the start of the slots of a macro.
  size_t end_slot = 0;
};

// A name that the template may take from the caller.
struct Variable {
  std::string_view name;
  int line;
};

struct Program {
  std::string origin;
  Block top;
  std::vector<Variable> variables;
  size_t slots = 0;
  bool has_generation_blocks = false;
};

Block parse_template(std::string_view source);

// Gives each name its slot and each filter its code. The tree must not move afterwards.
void resolve_names(Program& program);

// Rejects the keyword arguments that Jinja reserves.
inline void require_plain_keyword(std::string_view keyword, int line) {
  if (keyword == "_loop_vars" || keyword == "_block_vars" || keyword.find("__") != std::string_view::npos) {
    refuse_lacking("the keyword " + in_quotes(keyword), line);
  }
}

[[noreturn]] void refuse_unknown_builtin(const Expression& use);

// There is a value for each of the program's variables.
Rendering run_program(const Program& program, Workspace& work, Values variables);

}  // namespace zrun::jinja
