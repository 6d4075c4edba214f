// How a cache holds keys, for attention and for the indexer.

namespace strait::cpu::HWY_NAMESPACE {

// What a cache of T holds for an element. Only one of FP8 is scaled.
template <class T, class From>
T as_cached(From element, float scale) {
  if constexpr (std::is_same_v<T, From>) {
    return element;
  } else {
    return Fp8{float_to_fp8(to_float(element) / scale)};
  }
}

// `width` keys as the weights of a tile, whose terms are their elements. A last element that has no
// partner to form a pair with follows them, key by key.
template <class T>
struct KeyPanel {
  static constexpr int kTogether = terms_together(kDType<T>);

  int depth() const { return size - size % kTogether; }
  T* terms(int first) const { return data + first * width; }
  T* unpaired() const { return terms(depth()); }

  template <class From>
  void write(int column, const From* key, float scale = 1) const {
    for (int i = 0; i < depth(); i += kTogether) {
      T together[kTogether];
      for (int j = 0; j < kTogether; ++j) together[j] = as_cached<T>(key[i + j], scale);
      std::memcpy(terms(i) + column * kTogether, together, sizeof(together));
    }
    if (depth() < size) unpaired()[column] = as_cached<T>(key[size - 1], scale);
  }

  // Adds to a query's scores what the tiles leave out.
  template <class Query>
  void add_unpaired(const Query* query, float* scores) const {
    if constexpr (kTogether == 2) {
      for (int column = 0; column < width; ++column) {
        scores[column] += to_float(query[size - 1]) * to_float(unpaired()[column]);
      }
    }
  }

  T* data;
  int size;
  int width;
};

}  // namespace strait::cpu::HWY_NAMESPACE
