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
struct Thread {
    ucontext_t context;
    bool done;
    Barrier* barrier;
    int generation;
};

ucontext_t scheduler;
std::vector<Thread> threads;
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
    swapcontext(&thread.context, &scheduler);
}

void thread_main() {
    body(arguments);
    threads[current].done = true;
    for (Barrier* barrier : {&block, &warps[current / 32]}) {
        barrier->expected--;
        barrier->open_if_full();
    }
}

bool run_block(int count) {
    threads.resize(count);
    block = {count};
    warps.clear();
    for (int first = 0; first < count; first += 32) warps.push_back({count - first < 32 ? count - first : 32});
    for (int i = 0; i < count; i++) {
        Thread& thread = threads[i];
        thread.done = false;
        thread.barrier = nullptr;
        getcontext(&thread.context);
        thread.context.uc_stack = {stacks[i], 0, STACK};
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, thread_main, 0);
    }
    // The order alternates, so that a missing barrier shows whichever way the data flows.
    for (int left = count, round = blockIdx.x; left; round++) {
        bool moved = false;
        for (int n = 0; n < count; n++) {
            int i = round % 2 ? n : count - 1 - n;
            Thread& thread = threads[i];
            if (thread.done || (thread.barrier && thread.barrier->generation == thread.generation)) continue;
            select_thread(i);
            swapcontext(&scheduler, &thread.context);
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
