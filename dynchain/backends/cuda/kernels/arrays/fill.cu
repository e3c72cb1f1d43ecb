// Stands for a memset. Each thread takes the bytes that lie within one aligned run of 16.
KERNEL fill(unsigned char* to, Index bytes, unsigned pattern) {
    Index first = thread_index() * 16 - Index(to) % 16;
    if (first >= 0 && first + 16 <= bytes) {
        store(reinterpret_cast<unsigned*>(to + first), Pack<unsigned, 4>{{pattern, pattern, pattern, pattern}});
        return;
    }
    for (int i = 0; i < 16; i++)
        if (first + i >= 0 && first + i < bytes) to[first + i] = pattern >> i % 4 * 8;
}
