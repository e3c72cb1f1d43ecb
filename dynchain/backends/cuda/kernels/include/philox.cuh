// Philox4x32-10 (Salmon et al., 2011). A draw is named by its key, {seed, counter}: see runtime/philox.py.

// The four random words numbered `block` of a draw.
__device__ inline Pack<unsigned, 4> philox(const Index* key, Index block) {
    using Wide = unsigned long long;
    unsigned k0 = key[0], k1 = Wide(key[0]) >> 32;
    Pack<unsigned, 4> c = {{unsigned(block), unsigned(Wide(block) >> 32), unsigned(key[1]), unsigned(Wide(key[1]) >> 32)}};
    UNROLL for (int round = 0; round < 10; round++) {
        Wide low = Wide(0xD2511F53u) * c[0], high = Wide(0xCD9E8D57u) * c[2];
        c = {{unsigned(high >> 32) ^ c[1] ^ k0, unsigned(high), unsigned(low >> 32) ^ c[3] ^ k1, unsigned(low)}};
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    return c;
}

// The word at `position` of a draw. Neighbours that are known to share a block compute it once.
template <class P> __device__ inline unsigned random_word(Index seed, Index counter, P position) {
    Index key[2] = {seed, counter};
    auto words = philox(key, position >> 2);
    return position & 2 ? (position & 1 ? words[3] : words[2]) : position & 1 ? words[1] : words[0];
}

// Uniform in the open interval (0, 1), so that a logarithm of either it or its complement is finite.
__device__ inline float unit_float(unsigned word) { return ((word >> 9) + 0.5f) * 0x1p-23f; }
__device__ inline double unit_double(unsigned high, unsigned low) {
    return (double(Index(high) << 20 | low >> 12) + 0.5) * 0x1p-52;
}
