// Switches between stacks, and turns every kind of fault into a message.
#include "machine.hpp"

namespace emulator {
namespace {

constexpr size_t FIBERS = 2048, STACK_BYTES = 256 * 1024, GUARD_BYTES = 64 * 1024;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

struct { jmp_buf context; char* stack; bool started; } fibers[FIBERS];
jmp_buf scheduler;
sigjmp_buf on_fault;
char message[8192];

// Starting a fiber takes system calls, so each one serves a thread of every cluster.
void serve() {
    for (;;) run_thread(), suspend();
}

__attribute__((noinline)) void start(u32 index) {
    auto& fiber = fibers[index];
    if (!fiber.stack) {
        void* memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        char* stack = static_cast<char*>(memory) + GUARD_BYTES;
        if (memory == MAP_FAILED || mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE)) fail("no memory for a stack");
        fiber.stack = stack;
    }
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = STACK_BYTES - index % 61 * 320;  // Staggered, to spread over the cache's sets.
    makecontext(&context, serve, 0);
    fiber.started = true;
    setcontext(&context);
}

void on_signal(int number, siginfo_t* info, void*) {
    fail("%s at address %p, at or after this line", strsignal(number), info->si_addr);
}

}  // namespace

void resume(Thread& thread) {
    self = &thread;
    threadIdx.x = thread.index, blockIdx.x = thread.cta->index;
    if (!_setjmp(scheduler)) {
        if (fibers[self->fiber].started) _longjmp(fibers[self->fiber].context, 1);
        start(self->fiber);
    }
    self = nullptr;
}

void suspend() {
    if (!_setjmp(fibers[self->fiber].context)) _longjmp(scheduler, 1);
}

void fail(const char* format, ...) {
    int used = 0;
    if (self) {
        const auto [file, line] = self->site;
        used = snprintf(message, sizeof message, "%s:%d: CTA %u, thread %u: ", file, line, blockIdx.x, self->index);
    }
    va_list values;
    va_start(values, format);
    vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
    siglongjmp(on_fault, 1);
}

const char* catching_faults(void (*work)()) {
    static char signal_stack[1 << 17];
    static struct sigaction before[std::size(SIGNALS)];
    static stack_t stack_before;
    const stack_t stack{signal_stack, 0, sizeof signal_stack};
    struct sigaction action{};
    action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaltstack(&stack, &stack_before);
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &action, &before[i]);
    self = nullptr, message[0] = 0;
    if (sigsetjmp(on_fault, 1))
        for (auto& fiber : fibers) fiber.started = false;
    else
        work();
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &before[i], nullptr);
    sigaltstack(&stack_before, nullptr);
    return message[0] ? message : nullptr;
}

// The compiler's sanitiser calls these, with a record that starts with the place in the source.
extern "C" {
void __ubsan_handle_type_mismatch_v1(const Site* site, void* pointer) {
    self->site = *site, fail("misaligned access at %p", pointer);
}
void __ubsan_handle_out_of_bounds(const Site* site, long index) {
    self->site = *site, fail("index %d is out of bounds", int(index));
}
void __ubsan_handle_shift_out_of_bounds(const Site* site, long, long by) {
    self->site = *site, fail("shift by %d", int(by));
}
}

}  // namespace emulator
