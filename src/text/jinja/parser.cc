#include "text/jinja/parser.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <utility>

#include "base/error.h"
#include "text/jinja/lexer.h"
#include "text/unicode.h"

namespace strait::jinja {
namespace {

using NodeKind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

constexpr int kMaxNesting = 200;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(lex(source)) {}

  Node run() { return block({}); }

 private:
  // Bounds the parser's own recursion.
  class Nested {
   public:
    explicit Nested(Parser& parser) : depth_(parser.depth_) { parser.check_nesting(++depth_); }
    ~Nested() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }

  bool sees(Words words, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
           std::find(words.begin(), words.end(), token.text) != words.end();
  }

  bool accept(std::string_view word) {
    if (!sees({word})) return false;
    ++at_;
    return true;
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    fail_syntax(peek().line, fmt::format("expected {}, found {:?}", wanted, peek().text));
  }

  void expect(std::string_view word) {
    if (!accept(word)) unexpected(word);
  }

  const std::string& take() { return tokens_[at_++].text; }

  const std::string& name() {
    if (peek().kind != Token::Kind::kName) unexpected("a name");
    return take();
  }

  void check_nesting(int depth) const {
    if (depth > kMaxNesting)
      fail_syntax(peek().line, fmt::format("it nests deeper than {} levels", kMaxNesting));
  }

  void adopt(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    check_nesting(parent.height);
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node node(NodeKind kind, std::string_view name = {}, Children... children) const {
    Node result{kind, peek().line, 0, std::string(name),
                name.empty() ? Value() : Value::of_string(name)};
    (adopt(result, std::move(children)), ...);
    return result;
  }

  Node constant(Value value) const {
    Node result = node(NodeKind::kConstant);
    result.value = std::move(value);
    return result;
  }

  // Statements, up to and including the "{%" of a tag named in `ends`, or else to the very end.
  Node block(Words ends) {
    const Nested nested(*this);
    Node result = node(NodeKind::kBlock);
    while (peek().kind != Token::Kind::kEnd) {
      if (peek().kind == Token::Kind::kText) {
        adopt(result, node(NodeKind::kPrint, {}, constant(Value::of_string(take()))));
      } else if (accept("{{")) {
        adopt(result, node(NodeKind::kPrint, {}, tuple(&Parser::expression)));
        expect("}}");
      } else {
        expect("{%");
        if (sees(ends)) return result;
        adopt(result, statement());
        expect("%}");
      }
    }
    if (ends.size() > 0) unexpected(*ends.begin());
    return result;
  }

  // Closes the present tag, and reads the block after it.
  Node body(Words ends) {
    expect("%}");
    return block(ends);
  }

  Node body_through(std::string_view end) {
    Node result = body({end});
    expect(end);
    return result;
  }

  Node statement() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro_statement();
    if (accept("generation")) return node(NodeKind::kPrint, {}, body_through("endgeneration"));
    if (accept("break")) return node(NodeKind::kBreak);
    if (accept("continue")) return node(NodeKind::kContinue);
    fail_syntax(peek().line,
                fmt::format("the tag {:?} is misplaced or not supported", peek().text));
  }

  Node if_statement() {
    Node result = node(NodeKind::kIf);
    do {
      adopt(result, expression());
      adopt(result, body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      adopt(result, constant(Value::of_bool(true)));
      adopt(result, body({"endif"}));
    }
    expect("endif");
    return result;
  }

  Node for_statement() {
    Node result = node(NodeKind::kFor, {}, tuple(&Parser::target));
    expect("in");
    adopt(result, tuple(&Parser::disjunction));
    adopt(result, accept("if") ? expression() : constant(Value::of_bool(true)));
    adopt(result, body({"endfor", "else"}));
    adopt(result, accept("else") ? body({"endfor"}) : node(NodeKind::kBlock));
    expect("endfor");
    return result;
  }

  Node set_statement() {
    Node result = node(NodeKind::kSet, {}, tuple(&Parser::target));
    adopt(result, accept("=") ? tuple(&Parser::expression) : body_through("endset"));
    return result;
  }

  Node macro_statement() {
    Node result = node(NodeKind::kMacro, name());
    expect("(");
    while (another_item(")", result.children.empty())) {
      Node parameter = node(NodeKind::kKeyword, name());
      adopt(parameter, accept("=") ? expression() : constant({}));
      adopt(result, std::move(parameter));
    }
    adopt(result, body_through("endmacro"));
    return result;
  }

  Node target() {
    const Nested nested(*this);
    if (accept("(")) return parenthesized(&Parser::target);
    Node variable = node(NodeKind::kVariable, name());
    if (!accept(".")) return variable;
    return node(NodeKind::kAttribute, name(), std::move(variable));
  }

  // Steps through a list with commas, and takes `closing` at its end.
  bool another_item(std::string_view closing, bool first) {
    if (!first && !sees({closing})) expect(",");
    return !accept(closing);
  }

  // One item, or a tuple if there is a comma.
  Node tuple(Node (Parser::*item)()) {
    Node first = (this->*item)();
    if (!sees({","})) return first;
    Node result = node(NodeKind::kTuple, {}, std::move(first));
    while (accept(",") && !sees({")", "%}", "}}"})) adopt(result, (this->*item)());
    return result;
  }

  Node parenthesized(Node (Parser::*item)()) {
    Node result = sees({")"}) ? node(NodeKind::kTuple) : tuple(item);
    expect(")");
    return result;
  }

  // Expressions, from the loosest binding to the tightest.

  Node expression() {
    const Nested nested(*this);
    Node result = disjunction();
    while (accept("if")) {
      Node choice = node(NodeKind::kConditional, {}, disjunction(), std::move(result));
      adopt(choice, accept("else") ? expression() : constant({}));
      result = std::move(choice);
    }
    return result;
  }

  Node chain(NodeKind kind, Words operators, Node (Parser::*operand)()) {
    Node result = (this->*operand)();
    while (sees(operators)) {
      const std::string& symbol = take();
      result = node(kind, symbol, std::move(result), (this->*operand)());
    }
    return result;
  }

  Node disjunction() { return chain(NodeKind::kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(NodeKind::kAnd, {"and"}, &Parser::negation); }

  Node negation() {
    if (!accept("not")) return comparison();
    const Nested nested(*this);
    return node(NodeKind::kNot, {}, negation());
  }

  bool sees_comparison() const {
    return sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1));
  }

  Node comparison() {
    Node left = sum();
    if (!sees_comparison()) return left;
    // a < b < c is a < b and b < c, so b is read a second time.
    const bool negated = accept("not");
    const std::string& symbol = take();
    const size_t middle = at_;
    Node result = node(NodeKind::kBinary, symbol, std::move(left), sum());
    if (negated) result = node(NodeKind::kNot, {}, std::move(result));
    if (!sees_comparison()) return result;
    reread_ += at_ - middle;
    if (reread_ > 2 * tokens_.size()) fail_syntax(peek().line, "its comparisons nest too deeply");
    at_ = middle;
    const Nested nested(*this);
    return node(NodeKind::kAnd, {}, std::move(result), comparison());
  }

  Node sum() { return chain(NodeKind::kBinary, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(NodeKind::kBinary, {"~"}, &Parser::product); }
  Node product() { return chain(NodeKind::kBinary, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(NodeKind::kBinary, {"**"}, &Parser::filtered); }

  Node filtered() {
    Node result = signed_operand();
    while (sees({"|", "is"})) {
      if (take() == "is") {
        result = test(std::move(result));
      } else {
        result = node(NodeKind::kFilter, name(), std::move(result));
        if (accept("(")) arguments(result);
      }
    }
    return result;
  }

  Node test(Node subject) {
    const bool negated = accept("not");
    Node result = node(NodeKind::kTest, name(), std::move(subject));
    if (accept("(")) {
      arguments(result);
    } else if (sees({"[", "{"}) ||
               (peek().kind != Token::Kind::kSymbol && !sees({"else", "or", "and"}))) {
      adopt(result, postfixed());
    }
    if (negated) return node(NodeKind::kNot, {}, std::move(result));
    return result;
  }

  Node signed_operand() {
    if (!sees({"-", "+"})) return postfixed();
    const Nested nested(*this);
    const std::string& sign = take();
    return node(NodeKind::kBinary, sign, constant(Value::of_int(0)), signed_operand());
  }

  Node postfixed() {
    Node result = primary();
    while (true) {
      if (accept(".")) {
        result = peek().kind == Token::Kind::kNumber
                     ? node(NodeKind::kItem, {}, std::move(result), number())
                     : node(NodeKind::kAttribute, name(), std::move(result));
      } else if (accept("[")) {
        result = subscript(std::move(result));
      } else if (accept("(")) {
        result = node(NodeKind::kCall, {}, std::move(result));
        arguments(result);
      } else {
        return result;
      }
    }
  }

  Node subscript(Node object) {
    const auto bound = [&] { return sees({":", "]"}) ? constant(Value::none()) : expression(); };
    Node result = node(NodeKind::kItem, {}, std::move(object), bound());
    if (accept(":")) {
      result.kind = NodeKind::kSlice;
      adopt(result, bound());
      accept(":");
      adopt(result, bound());
    }
    expect("]");
    return result;
  }

  void arguments(Node& call) {
    while (another_item(")", call.children.size() == 1)) {
      if (sees({"="}, 1)) {
        const std::string& keyword = name();
        expect("=");
        adopt(call, node(NodeKind::kKeyword, keyword, expression()));
      } else {
        adopt(call, expression());
      }
    }
  }

  Node number() {
    const std::string_view text = take();
    int64_t integer = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), integer);
    if (end == text.end() && error == std::errc()) return constant(Value::of_int(integer));
    double real = 0;
    std::from_chars(text.begin(), text.end(), real);
    return constant(Value::of_float(real));
  }

  Node primary() {
    if (peek().kind == Token::Kind::kNumber) return number();
    if (peek().kind == Token::Kind::kString) {
      std::string text;
      while (peek().kind == Token::Kind::kString) text += take();
      return constant(Value::of_string(text));
    }
    if (accept("true") || accept("True")) return constant(Value::of_bool(true));
    if (accept("false") || accept("False")) return constant(Value::of_bool(false));
    if (accept("none") || accept("None")) return constant(Value::none());
    if (peek().kind == Token::Kind::kName) return node(NodeKind::kVariable, take());
    if (accept("(")) return parenthesized(&Parser::expression);
    if (!sees({"[", "{"})) unexpected("a value");
    const bool is_dict = take() == "{";
    Node result = node(is_dict ? NodeKind::kDict : NodeKind::kList);
    while (another_item(is_dict ? "}" : "]", result.children.empty())) {
      adopt(result, expression());
      if (!is_dict) continue;
      expect(":");
      adopt(result, expression());
    }
    return result;
  }

  std::vector<Token> tokens_;
  size_t at_ = 0;
  size_t reread_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes)
    fail("the chat template is larger than 1 MiB; use the model's original template");
  require_utf8(source, "the chat template");
  return Parser(source).run();
}

}  // namespace strait::jinja
