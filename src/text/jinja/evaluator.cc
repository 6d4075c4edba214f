#include "text/jinja/evaluator.h"

#include <utility>

#include "base/error.h"
#include "text/jinja/filters.h"
#include "text/jinja/functions.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/work.h"

namespace strait::jinja {
namespace {

using NodeKind = Node::Kind;

// Of expressions, blocks and macro calls together.
constexpr int kMaxDepth = 600;
// A step, or an item of a new list, counts as so many bytes of text.
constexpr size_t kStepWork = 32;

struct Scope {
  Scope* parent = nullptr;
  Dict variables;

  // The innermost scope that has the name, or else the outermost.
  Scope& owner(const Value& name) {
    return !parent || variables.contains(name) ? *this : parent->owner(name);
  }
};

enum class Flow { kNext, kBreak, kContinue };

Value loop_state(const List& items, int64_t index) {
  static const List kKeys = [] {
    List keys;
    for (const char* key : {"first", "last", "index0", "index", "previtem", "nextitem", "length",
                            "revindex0", "revindex"}) {
      keys.push_back(Value::of_string(key));
    }
    return keys;
  }();
  const int64_t left = std::ssize(items) - index;
  Value values[] = {Value::of_bool(index == 0),
                    Value::of_bool(left == 1),
                    Value::of_int(index),
                    Value::of_int(index + 1),
                    index > 0 ? items[index - 1] : Value(),
                    left > 1 ? items[index + 1] : Value(),
                    Value::of_int(std::ssize(items)),
                    Value::of_int(left - 1),
                    Value::of_int(left)};
  return Value::of_dict(Dict(kKeys, values));
}

class Evaluator {
 public:
  int line() const { return line_; }

  // What a block prints, in a scope of its own.
  Value capture(const Node& block, Scope scope) {
    MarkedText out;
    if (execute(block, scope, out) != Flow::kNext) fail("break or continue is outside a loop");
    return Value::of_text(std::move(out));
  }

 private:
  class Step {
   public:
    Step(Evaluator& evaluator, const Node& node) : depth_(evaluator.depth_) {
      evaluator.line_ = node.line;
      evaluator.charge(kStepWork);
      if (++depth_ > kMaxDepth) fail("it recurses deeper than {} levels", kMaxDepth);
    }
    ~Step() { --depth_; }

   private:
    int& depth_;
  };

  void charge(size_t work) { work_.charge(work); }

  Flow execute(const Node& node, Scope& scope, MarkedText& out) {
    const Step step(*this, node);
    const auto& parts = node.children;
    switch (node.kind) {
      case NodeKind::kBlock:
        for (const Node& statement : parts) {
          if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
        }
        break;
      case NodeKind::kIf:
        for (size_t at = 0; at < parts.size(); at += 2) {
          if (evaluate(parts[at], scope).truthy()) return execute(parts[at + 1], scope, out);
        }
        break;
      case NodeKind::kFor:
        return loop(node, scope, out);
      case NodeKind::kSet:
        assign(parts[0], evaluate(parts[1], scope), scope);
        break;
      case NodeKind::kMacro:
        scope.variables.set(node.value, Value::of_macro(node));
        break;
      case NodeKind::kBreak:
        return Flow::kBreak;
      case NodeKind::kContinue:
        return Flow::kContinue;
      default:
        print(evaluate(parts[0], scope), out);
    }
    return Flow::kNext;
  }

  Flow loop(const Node& node, Scope& scope, MarkedText& out) {
    static const Value kLoop = Value::of_string("loop");
    const auto& parts = node.children;
    const auto scope_for = [&](const Value& item) {
      Scope inner{&scope};
      assign(parts[0], item, inner);
      return inner;
    };
    List items = evaluate(parts[1], scope).iterate().list();
    charge(kStepWork * items.size());
    if (const Node& condition = parts[2];
        condition.kind != NodeKind::kConstant || !condition.value.truthy()) {
      std::erase_if(items, [&](const Value& item) {
        Scope inner = scope_for(item);
        return !evaluate(condition, inner).truthy();
      });
    }
    if (items.empty()) {
      Scope inner{&scope};
      return execute(parts[4], inner, out);
    }
    for (int64_t index = 0; index < std::ssize(items); ++index) {
      Scope inner = scope_for(items[index]);
      const Value state = loop_state(items, index);
      charge(kStepWork * state.dict().entries().size());
      inner.variables.set(kLoop, state);
      if (execute(parts[3], inner, out) == Flow::kBreak) break;
    }
    return Flow::kNext;
  }

  void assign(const Node& target, const Value& value, Scope& scope) {
    if (target.kind == NodeKind::kVariable) return scope.variables.set(target.value, value);
    if (target.kind == NodeKind::kAttribute) {
      return evaluate(target.children[0], scope).set_attribute(target.name, value);
    }
    const List items = value.iterate().list();
    if (items.size() != target.children.size()) {
      fail("cannot unpack {} values into {} names", items.size(), target.children.size());
    }
    for (size_t at = 0; at < items.size(); ++at) assign(target.children[at], items[at], scope);
  }

  Value evaluate(const Node& node, Scope& scope) {
    const Step step(*this, node);
    Value value = compute(node, scope);
    // A list that is only looked up is free, or messages|length in a loop would cost a square.
    const bool is_lookup = node.kind == NodeKind::kVariable || node.kind == NodeKind::kAttribute ||
                           node.kind == NodeKind::kItem;
    if (value.is_string()) charge(value.weight());
    if (value.is_list() && !is_lookup) charge(kStepWork * value.list().size());
    return value;
  }

  Value compute(const Node& node, Scope& scope) {
    // Operands are evaluated in order, since a macro may change a namespace.
    const auto part = [&](size_t index) { return evaluate(node.children[index], scope); };
    switch (node.kind) {
      case NodeKind::kConstant:
        return node.value;
      case NodeKind::kVariable: {
        for (const Scope* outer = &scope; outer; outer = outer->parent) {
          if (const Value* value = outer->variables.find(node.value)) return *value;
        }
        return is_builtin(node.name) ? Value::of_builtin(node.name) : Value();
      }
      case NodeKind::kAttribute: {
        const Value object = part(0);
        const bool is_method = object.is_dict() && is_dict_method(node.name);
        return is_method ? Value::of_builtin(node.name) : get_item(object, node.value);
      }
      case NodeKind::kBinary: {
        Value left = part(0);
        const Value right = part(1);
        // A chain of additions grows one string.
        if (node.name == "+" && left.extend(right)) return left;
        return apply_operator(node.name, left, right);
      }
      case NodeKind::kFilter: {
        const Value subject = part(0);
        return apply_filter(node.name, subject, arguments(node, 1, scope));
      }
      case NodeKind::kTest: {
        const Value subject = part(0);
        return Value::of_bool(apply_test(node.name, subject, arguments(node, 1, scope)));
      }
      case NodeKind::kNot:
        return Value::of_bool(!part(0).truthy());
      case NodeKind::kAnd:
      case NodeKind::kOr: {
        const Value left = part(0);
        return left.truthy() == (node.kind == NodeKind::kOr) ? left : part(1);
      }
      case NodeKind::kConditional:
        return part(part(0).truthy() ? 1 : 2);
      case NodeKind::kCall:
        return call(node, scope);
      case NodeKind::kBlock:
        return capture(node, Scope{&scope});
      default:
        return combine(node, arguments(node, 0, scope));
    }
  }

  // The expressions that need the values of all their parts.
  static Value combine(const Node& node, Arguments operands) {
    List& values = operands.positional;
    switch (node.kind) {
      case NodeKind::kList:
        return Value::of_list(std::move(values));
      case NodeKind::kTuple:
        return Value::of_list(std::move(values), Value::Kind::kTuple);
      case NodeKind::kDict: {
        Dict entries;
        for (size_t at = 0; at < values.size(); at += 2) entries.set(values[at], values[at + 1]);
        return Value::of_dict(std::move(entries));
      }
      case NodeKind::kItem:
        return get_item(values[0], values[1]);
      default:
        return get_slice(values[0], values[1], values[2], values[3]);
    }
  }

  Arguments arguments(const Node& node, size_t first, Scope& scope) {
    Arguments result;
    result.positional.reserve(node.children.size() - first);
    for (size_t at = first; at < node.children.size(); ++at) {
      const Node& argument = node.children[at];
      if (argument.kind == NodeKind::kKeyword) {
        result.named.set(argument.value, evaluate(argument.children[0], scope));
      } else {
        result.positional.push_back(evaluate(argument, scope));
      }
    }
    return result;
  }

  Value call(const Node& node, Scope& scope) {
    const Node& callee = node.children[0];
    Value function;
    if (callee.kind == NodeKind::kAttribute) {
      const Value object = evaluate(callee.children[0], scope);
      if (object.is_string())
        return call_string_method(callee.name, object.text(), arguments(node, 1, scope));
      if (object.is_dict() && is_dict_method(callee.name)) {
        return call_dict_method(callee.name, object, arguments(node, 1, scope));
      }
      function = get_item(object, callee.value);
    } else {
      function = evaluate(callee, scope);
    }
    if (!function.is_defined())
      fail("the function {:?} is undefined or not supported", callee.name);
    if (function.kind() == Value::Kind::kBuiltin)
      return call_builtin(function.str(), arguments(node, 1, scope));
    // A macro sees the variables of the scope that defines it, and not those of its caller.
    const Node& macro = function.macro();
    return call_macro(macro, arguments(node, 1, scope), scope.owner(macro.value));
  }

  Value call_macro(const Node& macro, const Arguments& given, Scope& home) {
    Scope scope{&home};
    const size_t parameters = macro.children.size() - 1;
    size_t used = 0;
    for (size_t at = 0; at < parameters; ++at) {
      const Node& parameter = macro.children[at];
      const bool is_given = at < given.positional.size() || given.named.contains(parameter.value);
      scope.variables.set(parameter.value, is_given ? given.get(at, parameter.name)
                                                    : evaluate(parameter.children[0], scope));
      used += is_given;
    }
    if (used != given.positional.size() + given.named.entries().size()) {
      fail("the macro {:?} got an argument that it does not take", macro.name);
    }
    return capture(macro.children.back(), std::move(scope));
  }

  int line_ = 1;
  int depth_ = 0;
  WorkLimit work_;
};

}  // namespace

MarkedText render(const Node& root, Dict variables) {
  Evaluator evaluator;
  try {
    return evaluator.capture(root, Scope{nullptr, std::move(variables)}).text();
  } catch (const Refusal&) {
    throw;
  } catch (const Error& error) {
    fail(
        "line {} of the chat template failed: {}; check that the messages have the form it expects",
        evaluator.line(), error.what());
  }
}

}  // namespace strait::jinja
