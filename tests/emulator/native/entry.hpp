// Ends a kernel's translation unit, with the function that Python calls.

// The linker's bounds of this library's zeroed data, which is where its static __shared__ variables are.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

extern "C" __attribute__((visibility("default"))) const char* emulate(
    const char* arguments, u32 given, u32 ctas, u32 threads, u32 cluster, u32 ctas_per_sm, u32 shared_bytes) {
    using Arguments = Body::Arguments;
    static_assert(sizeof(Arguments) <= emulator::MAX_ARGUMENT_BYTES);
    alignas(Arguments) char members[sizeof(Arguments)];
    __builtin_memset(members, 1, sizeof members);
    __builtin_clear_padding(reinterpret_cast<Arguments*>(members));
    u32 least = sizeof members;
    while (least && !members[least - 1]) least--;
    const auto body = [](const void* bytes) { Body::run(*static_cast<const Arguments*>(bytes)); };
    return emulator::launch({body, arguments, given, least, sizeof members,
                             ctas, threads, cluster, ctas_per_sm, shared_bytes, __bss_start, _end});
}
