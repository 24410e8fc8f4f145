// Barriers in shared memory. Their state is kept aside, and their bytes hold a mark that shows a stray store.
#include "machine.hpp"

namespace emulator {

constexpr u64 BARRIER_MARK = 0xFFFFBA55FFFFBA55;
constexpr int MAX_COUNT = (1 << 20) - 1;

Barrier& barrier_at(u32 address) {
    if (memcmp(locate(address, 8, 8), &BARRIER_MARK, 8))
        fail("the barrier at offset %u is not initialised, or was overwritten", (address & OFFSET_MASK) - SHARED_START);
    return owner(address).barriers.at(address);
}

void update_barrier(u32 address, int arrivals, int bytes) {
    Barrier& barrier = barrier_at(address);
    const u32 offset = (address & OFFSET_MASK) - SHARED_START;
    barrier.pending -= arrivals, barrier.bytes += bytes, machine.changes++;
    if (barrier.pending < 0)
        fail("too many arrivals at the barrier at offset %u, whose phase still lacks %d bytes", offset, barrier.bytes);
    if (std::abs(barrier.bytes) > MAX_COUNT) fail("the barrier at offset %u counts %d bytes", offset, barrier.bytes);
    if (barrier.pending || barrier.bytes) return;
    barrier.phase++, barrier.pending = barrier.arrivals;
    machine.phases++;
}

namespace {

void arrive(u32 address, u32 bytes, Site site) {
    self->site = site;
    const u64 phases = machine.phases;
    update_barrier(address, 1, bytes);
    // Others get a turn in which to overwrite what this released.
    if (machine.phases != phases) give_way();
}

bool has_passed(u32 address, u32 parity, Site site) {
    self->site = site;
    if (parity > 1) fail("a parity of %u", parity);
    const Barrier& barrier = barrier_at(own(address));
    const bool passed = barrier.phase % 2 != parity;
    self->barrier = passed ? nullptr : &barrier, self->barrier_address = address;
    return passed;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

void barrier_init(u32 barrier, u32 arrivals, Site site) {
    self->site = site;
    if (arrivals < 1 || arrivals > MAX_COUNT) fail("a barrier for %u arrivals", arrivals);
    memcpy(locate(own(barrier), 8, 8), &BARRIER_MARK, 8);
    self->cta->barriers[barrier] = {0, int(arrivals), int(arrivals), 0};
}

void barrier_wait(u32 barrier, u32 parity, Site site) {
    while (!has_passed(barrier, parity, site)) block("barrier_wait", self->barrier->phase);
}

void barrier_arrive(u32 barrier, Site site) { barrier_expect(barrier, 0, site); }
void barrier_expect(u32 barrier, u32 bytes, Site site) { self->site = site, arrive(own(barrier), bytes, site); }
void remote_arrive(u32 barrier, Site site) { arrive(barrier, 0, site); }
void remote_expect(u32 barrier, u32 bytes, Site site) { arrive(barrier, bytes, site); }
