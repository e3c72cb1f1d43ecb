// Rounds three float32 arrays to T, one after the other in y. b and c start there at multiples of VEC.
// Parameters: T; VEC, elements to a thread.

KERNEL round_together(
    const float* a, const float* b, const float* c, T* y,
    Index a_size, Index b_size, Index c_size, Index b_start, Index c_start) {
    Index at = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * VEC;
    const float* x = at >= c_start ? c : at >= b_start ? b : a;
    Index from = at - (at >= c_start ? c_start : at >= b_start ? b_start : 0);
    Index left = (at >= c_start ? c_size : at >= b_start ? b_size : a_size) - from;
    if (left >= VEC && Index(x) % 16 == 0) store(y + at, load<VEC>(x + from));
    else for (int i = 0; i < VEC && i < left; i++) y[at + i] = T(x[from + i]);
}
