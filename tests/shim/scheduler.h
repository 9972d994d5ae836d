// Runs a grid on one CPU thread. It comes after the source.
//
// Blocks run one after another. In a block each thread runs alone up to its next barrier, on a fiber of its
// own, so a missing barrier shows as a wrong result in at least one of the two thread orders.

#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <utility>

#define SHIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace shim {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10;
constexpr int EXITED = -1;

// swapcontext makes a system call for each switch, so contexts only start fibers. These jumps do the rest.
using Jump = void* [5];

struct Fiber {
    Jump start, resume;
    int line, site;  // of the barrier that it waits at
};

static Fiber fibers[MAX_THREADS];
static int fibers_made;
static Fiber* running;
static Jump scheduler;
static void (*kernel)(char**);
static char** arguments;
static char message[200];

__attribute__((noipa, noreturn)) static void jump(Jump to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) static void transfer(Jump from, Jump to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void barrier(int line, int site) {
    running->line = line;
    running->site = site;
    transfer(running->resume, scheduler);
}

// Never returns, so `start` stays good for every later thread, even after one was abandoned at a barrier.
static void fiber_main() {
    if (__builtin_setjmp(running->start)) {
        kernel(arguments);
        running->site = EXITED;
    }
    jump(scheduler);
}

__attribute__((noipa)) static bool make_fiber(Fiber* fiber) {
    void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) return false;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    // Staggered, or the tops of all stacks would compete for the same lines of the cache.
    context.uc_stack.ss_size = STACK_BYTES - (fiber - fibers) % 61 * 192;
    context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    running = fiber;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
    return true;
}

struct Span {
    void* start;
    size_t size;
};

static thread_local volatile char shared_anchor;

static Span shared_memory() {
    shared_anchor = 0;  // A thread gets its block on first use.
    Span found = {};
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* result) {
            for (int i = 0; i < library->dlpi_phnum; i++) {
                size_t size = library->dlpi_phdr[i].p_memsz;
                size_t offset = (size_t)&shared_anchor - (size_t)library->dlpi_tls_data;
                if (library->dlpi_phdr[i].p_type == PT_TLS && offset < size) {
                    *(Span*)result = {library->dlpi_tls_data, size};
                    return 1;
                }
            }
            return 0;
        },
        &found);
    return found;
}

static cuda::dim3 position(unsigned long long index, cuda::dim3 shape) {
    if (index < shape.x) return {unsigned(index), 0, 0};
    unsigned long long line = index / shape.x;
    return {unsigned(index % shape.x), unsigned(line % shape.y), unsigned(line / shape.y)};
}

static const char* disagreement(const Fiber& a, const Fiber& b) {
    if (a.site == EXITED || b.site == EXITED) {
        int line = a.site == EXITED ? b.line : a.line;
        snprintf(message, sizeof message, "a thread exited and skipped the barrier on line %d", line);
    } else {
        snprintf(message, sizeof message, "threads diverged to barriers on lines %d and %d", a.line, b.line);
    }
    return message;
}

static const char* run_block(int threads, bool reverse) {
    for (bool started = false;; started = true) {
        for (int turn = 0; turn < threads; turn++) {
            // If the first thread met no barrier then none may, and all can use its fiber.
            bool barriers = started || turn == 0 || fibers[0].site != EXITED;
            int slot = barriers ? turn : 1;
            while (fibers_made <= slot) {
                if (!make_fiber(&fibers[fibers_made])) return "no memory for a thread's stack";
                fibers_made++;
            }
            running = &fibers[slot];
            cuda::threadIdx = position(reverse ? threads - 1 - turn : turn, cuda::blockDim);
            transfer(scheduler, started ? running->resume : running->start);
            if (running->site != fibers[0].site) return disagreement(fibers[0], *running);
        }
        if (fibers[0].site == EXITED) return nullptr;
    }
}

// Returns what went wrong, or null. `shape` is the grid, then the block.
static const char* launch(void (*entry)(char**), const cuda::dim3* shape, char** values, bool reverse) {
    kernel = entry;
    arguments = values;
    cuda::dim3 grid = cuda::gridDim = shape[0], block = cuda::blockDim = shape[1];
    Span shared = shared_memory();
    if (!shared.start) return "the shim cannot find its shared memory";
    unsigned long long blocks = 1ULL * grid.x * grid.y * grid.z;
    for (unsigned long long turn = 0; turn < blocks; turn++) {
        cuda::blockIdx = position(reverse ? blocks - 1 - turn : turn, grid);
        memset(shared.start, 0xFF, shared.size);  // NaN as a float, -1 as an integer
        if (const char* error = run_block(block.x * block.y * block.z, reverse)) return error;
    }
    return nullptr;
}

template <auto function, typename = decltype(function)>
struct Entry;

template <auto function, typename... Parameter>
struct Entry<function, void (*)(Parameter...)> {
    template <size_t... index>
    static void spread(char** values, std::index_sequence<index...>) {
        function(*(Parameter*)values[index]...);
    }

    static void call(char** values) { spread(values, std::index_sequence_for<Parameter...>()); }

    // Each parameter's size and alignment, then 0.
    static const int* layout() {
        static int numbers[2 * sizeof...(Parameter) + 1];
        [[maybe_unused]] int* next = numbers;
        ((*next++ = sizeof(Parameter), *next++ = alignof(Parameter)), ...);
        return numbers;
    }
};

}  // namespace shim

#define SHIM_ENTRY(name)                                                                            \
    SHIM_EXPORT const int* shim_layout_##name() { return shim::Entry<cuda::name>::layout(); }       \
    SHIM_EXPORT const char* shim_launch_##name(const cuda::dim3* shape, char** values, int reverse) { \
        return shim::launch(shim::Entry<cuda::name>::call, shape, values, reverse);                 \
    }
