// Runs a kernel's grid on one core. The threads of a block that cooperates are coroutines, which switch at barriers.
#include <ucontext.h>

#include <vector>

struct Dim { unsigned x, y, z; };
using Body = void (*)(void**);

extern "C" {
Dim threadIdx, blockIdx, blockDim, gridDim;
}

namespace {
constexpr int STACK = 1 << 16;

struct Barrier {
    int expected, arrived = 0, generation = 0;
    void open_if_full() {
        if (arrived >= expected) arrived = 0, generation++;
    }
};
// swapcontext makes a system call, and the sanitizer clears a whole stack's shadow for it. So it only starts each thread.
// With noipa, callers assume nothing about the registers and globals that a switch leaves alone.
struct Point { void* cells[5]; };
[[noreturn]] [[gnu::noipa]] void go_to(Point& point) { __builtin_longjmp(point.cells, 1); }
[[gnu::noipa]] void switch_from(Point& here, Point& there) {
    if (!__builtin_setjmp(here.cells)) go_to(there);
}

struct Thread {
    Point start, next;
    bool done;
    Barrier* barrier;
    int generation;
};

Point scheduler;
Thread threads[1024];
int started;
std::vector<Barrier> warps;
Barrier block;
unsigned long long mail[1024];
char stacks[1024][STACK];
int current;
Body body;
void** arguments;

void select_thread(int i) {
    current = i;
    threadIdx = {i % blockDim.x, i / blockDim.x % blockDim.y, i / (blockDim.x * blockDim.y)};
}

void wait_at(Barrier& barrier) {
    Thread& thread = threads[current];
    thread.barrier = &barrier;
    thread.generation = barrier.generation;
    barrier.arrived++;
    barrier.open_if_full();
    switch_from(thread.next, scheduler);
}

[[gnu::noipa]] void run_thread() {
    body(arguments);
    threads[current].done = true;
    for (Barrier* barrier : {&block, &warps[current / 32]}) {
        barrier->expected--;
        barrier->open_if_full();
    }
}

// Its frame stays for good, so that each block can begin at `start`.
void thread_main() {
    if (__builtin_setjmp(threads[started].start.cells)) run_thread();
    go_to(scheduler);
}

[[gnu::noipa]] void start_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[started], 0, STACK};
    makecontext(&context, thread_main, 0);
    if (!__builtin_setjmp(scheduler.cells)) setcontext(&context);
    started++;
}

bool run_block(int count) {
    while (started < count) start_thread();
    block = {count};
    warps.clear();
    for (int first = 0; first < count; first += 32) warps.push_back({count - first < 32 ? count - first : 32});
    for (int i = 0; i < count; i++) {
        Thread& thread = threads[i];
        thread.done = false;
        thread.barrier = nullptr;
        thread.next = thread.start;
    }
    // The order alternates, so that a missing barrier shows whichever way the data flows.
    for (int left = count, round = blockIdx.x; left; round++) {
        bool moved = false;
        for (int n = 0; n < count; n++) {
            int i = round % 2 ? n : count - 1 - n;
            Thread& thread = threads[i];
            if (thread.done || (thread.barrier && thread.barrier->generation == thread.generation)) continue;
            select_thread(i);
            switch_from(scheduler, thread.next);
            moved = true;
            left -= thread.done;
        }
        if (!moved) return false;
    }
    return true;
}
}  // namespace

extern "C" void __syncthreads() { wait_at(block); }
extern "C" void __syncwarp(unsigned) { wait_at(warps[current / 32]); }

extern "C" unsigned long long exchange_in_warp(unsigned long long value, int from_lane) {
    mail[current] = value;
    __syncwarp(0);
    if (from_lane < 32) value = mail[current / 32 * 32 + from_lane];
    __syncwarp(0);
    return value;
}

// False if threads wait for each other forever.
extern "C" bool run_grid(Body kernel, void** args, const Dim* grid, const Dim* shape, bool cooperative) {
    body = kernel, arguments = args, gridDim = *grid, blockDim = *shape;
    int count = blockDim.x * blockDim.y * blockDim.z;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
                if (cooperative) {
                    if (!run_block(count)) return false;
                } else {
                    for (int i = count - 1; i >= 0; i--) select_thread(i), body(arguments);
                }
            }
    return true;
}
