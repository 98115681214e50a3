// The tuner's test data. `bound` 0 asks for poison, which shows elements that nothing wrote;
// otherwise floats are uniform in (-1, 1) and integers in [0, bound), wrapped to their type.

KERNEL fill(Element* data, int64 count, int64 seed, int64 bound) {
  ForEach(count, [&](int64 i) {
    uint64 bits = (i + (seed << 40)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9ull;
    const uint32 random = bits >> 32;
    if constexpr (kIsFloat) {
      data[i] = Number(bound ? int(random) * 0x1p-31f : __uint_as_float(0x7fc00000));
    } else {
      // Poison differs with the seed, so that two unwritten results disagree.
      data[i] = Number(bound ? random % uint32(bound) : random);
    }
  });
}
