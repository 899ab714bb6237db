#include <array>
#include <optional>

#include "core/text.h"
#include "data/jinja/program.h"

namespace zrun::jinja {
namespace {

struct Infix {
  std::string_view spelling;
  int precedence;
  Operator operation;
};

constexpr int comparison_precedence = 0;
constexpr int highest_precedence = 4;

// In Jinja, all of these are left-associative, even **.
constexpr auto infixes = std::to_array<Infix>({
    {"==", 0, Operator::equal},
    {"!=", 0, Operator::unequal},
    {"<", 0, Operator::less},
    {"<=", 0, Operator::at_most},
    {">", 0, Operator::greater},
    {">=", 0, Operator::at_least},
    {"in", 0, Operator::in},
    {"+", 1, Operator::add},
    {"-", 1, Operator::subtract},
    {"~", 2, Operator::join},
    {"*", 3, Operator::multiply},
    {"/", 3, Operator::divide},
    {"//", 3, Operator::floor_divide},
    {"%", 3, Operator::modulo},
    {"**", 4, Operator::power},
});

void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > max_expression_height) {
    refuse_at(parent.line, "an expression chains more than {} operations; split it", max_expression_height);
  }
  parent.operands.push_back(std::move(operand));
}

// Makes `expression` the first operand of a new one, which takes its place.
void wrap(Expression& expression, Form form, int line) {
  Expression parent{.form = form, .line = line};
  add_operand(parent, std::move(expression));
  expression = std::move(parent);
}

void require_target(const Expression& target) {
  if (target.form != Form::name && target.form != Form::tuple) {
    refuse_syntax(target.line, "only names can be assigned to");
  }
  for (const Expression& part : target.operands) require_target(part);
}

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(split_into_tokens(source)) {}

  Block parse_block(std::initializer_list<std::string_view> endings) {
    const Descent descent = descend();
    const int first_line = line();
    Block block;
    while (peek().kind != TokenKind::end) {
      Statement statement{.line = line()};
      if (peek().kind == TokenKind::text) {
        statement.expressions.push_back({.form = Form::string, .line = statement.line, .text = take().text});
      } else if (skip("{{")) {
        statement.expressions.push_back(parse_sequence(&Parser::parse_choice));
        require("}}");
      } else {
        require("{%");
        for (const std::string_view ending : endings) {
          if (at(ending)) return block;
        }
        parse_statement(statement);
        require("%}");
      }
      block.statements.push_back(std::move(statement));
    }
    if (!std::empty(endings)) refuse_syntax(first_line, "this block has no " + in_quotes(*endings.begin()));
    return block;
  }

 private:
  using Rule = Expression (Parser::*)();

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  const Token& take() { return tokens_[std::min(next_++, tokens_.size() - 1)]; }
  int line() const { return peek().line; }
  Descent descend() { return {depth_, max_syntax_depth, "blocks and brackets", line()}; }

  bool at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == TokenKind::symbol || token.kind == TokenKind::name) && token.text == word;
  }

  bool skip(std::string_view word) {
    if (!at(word)) return false;
    ++next_;
    return true;
  }

  [[noreturn]] void refuse_token(std::string_view wanted) const {
    refuse_syntax(line(), fmt::format("expected {} but found {}", wanted, in_quotes(peek().text)));
  }

  void require(std::string_view word) {
    if (!skip(word)) refuse_token(in_quotes(word));
  }

  std::string take_name() {
    if (peek().kind != TokenKind::name) refuse_token("a name");
    return take().text;
  }

  // Whether another item of a list follows. It passes the comma or the closing bracket.
  bool has_item(bool is_first, std::string_view closing) {
    if (!is_first && !at(closing)) require(",");
    return !skip(closing);
  }

  // The first ending is the one that closes the statement. The word that is found stays to be read.
  void parse_body(Statement& statement, std::initializer_list<std::string_view> endings) {
    skip(":");
    require("%}");
    statement.blocks.push_back(parse_block(endings));
  }

  void parse_last_body(Statement& statement, std::string_view ending) {
    parse_body(statement, {ending});
    require(ending);
  }

  void parse_statement(Statement& statement) {
    const std::string tag = take_name();
    if (tag == "if") return parse_if(statement);
    if (tag == "for") return parse_for(statement);
    if (tag == "set") return parse_set(statement);
    if (tag == "macro") return parse_macro(statement);
    if (tag == "break" || tag == "continue") {
      statement.action = tag == "break" ? Action::leave_loop : Action::next_item;
    } else if (tag == "generation") {
      statement.action = Action::generation;
      parse_last_body(statement, "endgeneration");
    } else if (tag == "filter") {
      statement.action = Action::filter;
      statement.expressions.push_back(parse_block_filters(true));
      parse_last_body(statement, "endfilter");
    } else if (tag.starts_with("end") || tag == "else" || tag == "elif") {
      refuse_syntax(statement.line, "unexpected " + in_quotes(tag));
    } else {
      refuse_lacking("the tag " + in_quotes(tag), statement.line);
    }
  }

  void parse_if(Statement& statement) {
    statement.action = Action::branch;
    do {
      statement.expressions.push_back(parse_sequence(&Parser::parse_or));
      parse_body(statement, {"endif", "elif", "else"});
    } while (skip("elif"));
    if (skip("else")) parse_body(statement, {"endif"});
    require("endif");
  }

  void parse_for(Statement& statement) {
    statement.action = Action::loop;
    const Expression target = parse_target();
    statement.expressions.push_back(target);
    require("in");
    statement.expressions.push_back(parse_sequence(&Parser::parse_or));
    if (skip("if")) {
      statement.action = Action::sieve_loop;
      statement.expressions.push_back(target);
      statement.expressions.push_back(parse_choice());
    }
    if (at("recursive")) refuse_lacking("a recursive loop", line());
    parse_body(statement, {"endfor", "else"});
    if (skip("else")) parse_body(statement, {"endfor"});
    require("endfor");
    statement.blocks.resize(statement.action == Action::loop ? 2 : 3);
  }

  void parse_set(Statement& statement) {
    if (at(".", 1)) {
      Expression& target = statement.expressions.emplace_back(parse_variable());
      wrap(target, Form::attribute, take().line);
      target.text = take_name();
    } else {
      statement.expressions.push_back(parse_target());
    }
    if (skip("=")) {
      statement.action = Action::assign;
      statement.expressions.push_back(parse_sequence(&Parser::parse_choice));
      return;
    }
    statement.action = Action::capture;
    statement.expressions.push_back(parse_block_filters(skip("|")));
    parse_last_body(statement, "endset");
  }

  void parse_macro(Statement& statement) {
    statement.action = Action::macro;
    statement.expressions.push_back(parse_variable());
    std::vector<Expression> defaults;
    require("(");
    for (; !skip(")"); ++statement.parameters) {
      if (statement.parameters > 0) require(",");
      require_few_arguments(statement.parameters);
      statement.expressions.push_back(parse_variable());
      if (!defaults.empty() && !at("=")) refuse_token("a default");
      if (skip("=")) defaults.push_back(parse_choice());
    }
    for (Expression& fallback : defaults) statement.expressions.push_back(std::move(fallback));
    parse_last_body(statement, "endmacro");
  }

  Expression parse_block_filters(bool has_filter) {
    Expression value{.form = Form::captured, .line = line()};
    for (; has_filter; has_filter = skip("|")) parse_filter(value);
    return value;
  }

  Expression parse_variable() {
    if (peek().kind != TokenKind::name) refuse_token("a name");
    return parse_target_part();
  }

  Expression parse_target_part() {
    Expression target = parse_primary();
    require_target(target);
    return target;
  }

  Expression parse_target() { return parse_sequence(&Parser::parse_target_part); }

  // One expression, or a tuple without brackets.
  Expression parse_sequence(Rule rule) {
    Expression result = (this->*rule)();
    if (at(",")) wrap(result, Form::tuple, line());
    while (skip(",") && !at(")") && !at("}}") && !at("%}")) add_operand(result, (this->*rule)());
    return result;
  }

  Expression parse_choice() {
    const Descent descent = descend();
    Expression result = parse_or();
    while (at("if")) {
      wrap(result, Form::choice, take().line);
      add_operand(result, parse_or());
      add_operand(result, skip("else") ? parse_choice() : Expression{.line = line()});
    }
    return result;
  }

  Expression parse_logic(std::string_view word, Form form, Rule rule) {
    Expression result = (this->*rule)();
    while (at(word)) {
      wrap(result, form, take().line);
      add_operand(result, (this->*rule)());
    }
    return result;
  }

  Expression parse_or() { return parse_logic("or", Form::disjunction, &Parser::parse_and); }
  Expression parse_and() { return parse_logic("and", Form::conjunction, &Parser::parse_not); }

  Expression parse_not() {
    if (!skip("not")) return parse_infix(comparison_precedence);
    const Descent descent = descend();
    Expression result = parse_not();
    wrap(result, Form::negation, result.line);
    return result;
  }

  std::optional<Operator> take_operator(int precedence) {
    if (precedence == comparison_precedence && at("not") && at("in", 1)) {
      next_ += 2;
      return Operator::not_in;
    }
    for (const Infix& infix : infixes) {
      if (infix.precedence == precedence && skip(infix.spelling)) return infix.operation;
    }
    return std::nullopt;
  }

  Expression parse_infix(int precedence) {
    if (precedence > highest_precedence) return parse_filtered();
    const bool compares = precedence == comparison_precedence;
    Expression result = parse_infix(precedence + 1);
    for (bool is_first = true;; is_first = false) {
      const int operator_line = line();
      const std::optional<Operator> operation = take_operator(precedence);
      if (!operation) return result;
      if (is_first || !compares) wrap(result, compares ? Form::comparison : Form::arithmetic, operator_line);
      result.operators.push_back(*operation);
      add_operand(result, parse_infix(precedence + 1));
    }
  }

  Expression parse_filtered() {
    Expression result = parse_signed();
    for (;;) {
      if (skip("|")) {
        parse_filter(result);
      } else if (skip("is")) {
        parse_test(result);
      } else {
        return result;
      }
    }
  }

  void parse_filter(Expression& subject) {
    wrap(subject, Form::filter, line());
    subject.text = take_name();
    if (skip("(")) parse_arguments(subject);
  }

  void parse_test(Expression& subject) {
    const bool negates = skip("not");
    wrap(subject, Form::test, line());
    subject.text = take_name();
    const bool starts_value = peek().kind != TokenKind::symbol || at("[") || at("{");
    if (skip("(")) {
      parse_arguments(subject);
    } else if (starts_value && !at("else") && !at("or") && !at("and")) {
      if (at("is")) refuse_syntax(line(), "a test follows a test");
      add_operand(subject, parse_postfixed());
    }
    if (negates) wrap(subject, Form::negation, subject.line);
  }

  void require_few_arguments(size_t count) const {
    if (count >= max_arguments) {
      refuse_at(line(), "there are more than {} arguments; pass a list or a dict", max_arguments);
    }
  }

  void parse_arguments(Expression& call) {
    while (has_item(call.operands.size() == 1, ")")) {
      require_few_arguments(call.operands.size() - 1);
      if (call.unpacks) refuse_token("')'");
      call.unpacks = call.form == Form::call && skip("**");
      if (at("*") || at("**")) refuse_lacking(in_quotes(peek().text) + " before this argument", line());
      if (!call.unpacks && (at("=", 1) || !call.keywords.empty())) {
        std::string keyword = take_name();
        require_plain_keyword(keyword, line());
        if (std::ranges::count(call.keywords, keyword) > 0) {
          refuse_syntax(line(), in_quotes(keyword) + " is given twice");
        }
        call.keywords.push_back(std::move(keyword));
        require("=");
      }
      add_operand(call, parse_choice());
    }
  }

  Expression parse_signed() {
    if (!at("-") && !at("+")) return parse_postfixed();
    const Descent descent = descend();
    const Token& sign = take();
    Expression result = parse_signed();
    wrap(result, sign.text == "-" ? Form::negative : Form::positive, sign.line);
    return result;
  }

  Expression parse_postfixed() {
    Expression result = parse_primary();
    for (;;) {
      if (at("(")) {
        wrap(result, Form::call, take().line);
        parse_arguments(result);
      } else if (at("[")) {
        wrap(result, Form::item, take().line);
        parse_subscript(result);
      } else if (at(".") && peek(1).kind == TokenKind::integer) {
        wrap(result, Form::item, take().line);
        add_operand(result, parse_primary());
      } else if (at(".")) {
        wrap(result, Form::attribute, take().line);
        result.text = take_name();
      } else {
        return result;
      }
    }
  }

  void parse_subscript(Expression& access) {
    if (at("]")) refuse_token("an index");
    const auto add_bound = [&](bool may_be_given) {
      const bool is_given = may_be_given && !at(":") && !at("]");
      add_operand(access, is_given ? parse_choice() : Expression{.line = line(), .constant = none_value()});
    };
    add_bound(true);
    if (skip(":")) {
      access.form = Form::slice;
      add_bound(true);
      add_bound(skip(":"));
    }
    require("]");
  }

  Expression parse_primary() {
    Expression result{.line = line()};
    const TokenKind kind = peek().kind;
    if (kind == TokenKind::integer || kind == TokenKind::real) {
      result.constant = parse_numeral();
    } else if (kind == TokenKind::string) {
      result.form = Form::string;
      while (peek().kind == TokenKind::string) result.text += take().text;
    } else if (skip("true") || skip("True")) {
      result.constant = boolean_value(true);
    } else if (skip("false") || skip("False")) {
      result.constant = boolean_value(false);
    } else if (skip("none") || skip("None")) {
      result.constant = none_value();
    } else if (kind == TokenKind::name) {
      result.form = Form::name;
      result.text = take().text;
    } else {
      parse_brackets(result);
    }
    return result;
  }

  Value parse_numeral() {
    const Token& token = take();
    if (token.kind == TokenKind::integer) {
      if (const auto integer = parse_number<int64_t>(token.text)) return integer_value(*integer);
    } else if (const auto real = parse_number<double>(token.text)) {
      return real_value(*real);
    }
    refuse_lacking("a number beyond 64 bits", token.line);
  }

  void parse_brackets(Expression& result) {
    if (skip("(")) {
      result.form = Form::tuple;
      if (!at(")")) result = parse_sequence(&Parser::parse_choice);
      require(")");
    } else if (skip("[")) {
      result.form = Form::list;
      while (has_item(result.operands.empty(), "]")) add_operand(result, parse_choice());
    } else if (skip("{")) {
      result.form = Form::dict;
      while (has_item(result.operands.empty(), "}")) {
        add_operand(result, parse_choice());
        const Form key = result.operands.back().form;
        if (key == Form::list || key == Form::dict) refuse_syntax(line(), "a list or a dict cannot be a key");
        require(":");
        add_operand(result, parse_choice());
      }
    } else {
      refuse_token("a value");
    }
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace

Block parse_template(std::string_view source) { return Parser(source).parse_block({}); }

}  // namespace zrun::jinja
