#include "engine/prefix_tree.h"

#include <algorithm>
#include <utility>

namespace strait {

PrefixTree::Place PrefixTree::find(CacheKey key) const {
  const auto root = roots_.find(key.root);
  if (root == roots_.end()) return {};
  Place place;
  for (const Node* above = root->second; place.length == above->end && above->end < key.length();
       above = place.node) {
    const auto child = above->children.find(key.tokens[place.length]);
    if (child == above->children.end()) break;
    Node& node = *child->second;
    const auto run =
        std::span(node.tokens).subspan(node.start % kPageTokens, node.end - node.start);
    const auto differing = std::ranges::mismatch(run, key.tokens.subspan(node.start)).in1;
    place = {&node, node.start + static_cast<int>(differing - run.begin())};
  }
  return place;
}

void PrefixTree::list_pages(Place place, std::vector<int32_t>& pages) {
  pages.resize(pages_for(place.length));
  // Of the nodes within one page, only the last is sure to have all the entries.
  const Node* node = place.node;
  for (int index = pages_for(place.length) - 1; index >= 0; --index) {
    while (node->start / kPageTokens > index) node = node->parent;
    pages[index] = node->page;
  }
}

PrefixTree::Node& PrefixTree::insert(CacheKey key, std::span<const int32_t> pages) {
  const Place known = find(key);
  Node* node = known.node != nullptr ? known.node : &root_of(key.root);
  if (known.length < node->end) node = &split(*node, known.length);
  if (node->end < key.length() && node->children.empty()) leaves_.erase(node->last_use);
  while (node->end < key.length()) node = &append(*node, key, pages[node->end / kPageTokens]);
  touch(*node);
  return *node;
}

void PrefixTree::touch(Node& node) {
  ++clock_;
  if (node.children.empty()) {
    leaves_.erase(node.last_use);
    leaves_.emplace_hint(leaves_.end(), clock_, &node);
  }
  for (Node* above = &node; above->parent != nullptr; above = above->parent) {
    above->last_use = clock_;
  }
}

PrefixTree::Node* PrefixTree::remove(Node& leaf) {
  std::pmr::polymorphic_allocator<> allocator(&memory_);
  Node* parent = leaf.parent;
  leaves_.erase(leaf.last_use);
  parent->children.erase(leaf.first_token());
  pages_.drop(leaf.page);
  allocator.delete_object(&leaf);

  const bool is_root = parent->parent == nullptr;
  if (parent->children.empty() && is_root) {
    roots_.erase(roots_.find(parent->root));
    allocator.delete_object(parent);
  } else if (parent->children.empty()) {
    leaves_.emplace(parent->last_use, parent);
  }
  return is_root ? nullptr : parent;
}

PrefixTree::Node& PrefixTree::make_node() {
  return *std::pmr::polymorphic_allocator<>(&memory_).new_object<Node>(
      Node{.children = std::pmr::map<int32_t, Node*>(&memory_)});
}

PrefixTree::Node& PrefixTree::root_of(std::string_view name) {
  auto& [kept_name, root] = *roots_.emplace(name, nullptr).first;
  if (root == nullptr) {
    root = &make_node();
    root->root = kept_name;
  }
  return *root;
}

// The node keeps its end, and with it its children and its state. Returns the new one above it.
PrefixTree::Node& PrefixTree::split(Node& node, int position) {
  Node& upper = make_node();
  upper.parent = std::exchange(node.parent, &upper);
  upper.start = std::exchange(node.start, position);
  upper.end = position;
  upper.page = node.page;
  upper.last_use = node.last_use;
  upper.tokens = node.tokens;
  upper.parent->children[upper.first_token()] = &upper;
  upper.children[node.first_token()] = &node;
  pages_.keep(upper.page);
  return upper;
}

PrefixTree::Node& PrefixTree::append(Node& parent, CacheKey key, int32_t page) {
  const int page_start = parent.end / kPageTokens * kPageTokens;
  Node& node = make_node();
  node.parent = &parent;
  node.start = parent.end;
  node.end = std::min(page_start + kPageTokens, key.length());
  node.page = page;
  std::ranges::copy(key.tokens.subspan(page_start, node.end - page_start), node.tokens.begin());
  parent.children[node.first_token()] = &node;
  pages_.keep(page);

  // A page that was copied in order to go on is of no more use, unless another branch has it.
  for (Node* above = &parent; above->end > page_start && above->children.size() == 1;
       above = above->parent) {
    pages_.keep(page);
    pages_.drop(std::exchange(above->page, page));
  }
  return node;
}

}  // namespace strait
