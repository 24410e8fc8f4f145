// Runs a grid. Each warp goes as far as it can alone, and copies land only when nothing else can happen.
#include "machine.hpp"

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int REGISTERS_PER_SM = 65536;

std::vector<u32> shuffled(u32 count) {
    std::vector<u32> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), machine.random);
    return order;
}

void start_cluster(u32 cluster) {
    const Launch& launch = machine.launch;
    const u32 warps = ceil_div(launch.threads, 32);
    const int registers = min(REGISTERS_PER_SM / (warps * 32 * launch.ctas_per_sm) / 8 * 8, 256);
    machine.threads.assign(launch.cluster * launch.threads, Thread{});
    machine.warps.assign(launch.cluster * warps, Warp{});
    machine.meeting = {launch.cluster * launch.threads};
    machine.in_flight.clear();
    memset(launch.statics, POISON, launch.statics_end - launch.statics);
    for (u32 rank = 0; rank < launch.cluster; rank++) {
        Cta& cta = machine.ctas[rank];
        cta.rank = rank, cta.index = cluster * launch.cluster + rank;
        cta.meeting = {launch.threads}, cta.spare_registers = 0, cta.follows_previous = false;
        cta.barriers.clear(), cta.acquired_maps.clear();
        memset(cta.shared + SHARED_START, POISON, launch.shared_bytes);
        memset(cta.stored + SHARED_START / 16, 0, ceil_div(launch.shared_bytes, 16) * sizeof *cta.stored);
        for (u32 index = 0; index < launch.threads; index++) {
            Thread& thread = machine.threads[rank * launch.threads + index];
            Warp& warp = machine.warps[rank * warps + index / 32];
            thread.cta = &cta, thread.warp = &warp, thread.index = index, thread.fiber = rank * launch.threads + index;
            if (index % 32 == 0) warp.lanes = &thread, warp.registers = registers;
            warp.meeting.living = ++warp.size;
        }
    }
}

// A turn lasts until every lane is blocked or has given way, so lanes that run together see the same barriers.
bool take_turn(Warp& warp) {
    const bool backwards = machine.random() & 64;
    bool ran = false;
    for (u32 i = 0; i < warp.size; i++) warp.lanes[i].gave_way = false;
    for (bool again = warp.meeting.living; again;) {
        again = false;
        for (u32 i = 0; i < warp.size; i++) {
            Thread& thread = warp.lanes[backwards ? warp.size - 1 - i : i];
            if (thread.exited || thread.gave_way || (thread.watched && *thread.watched == thread.seen)) continue;
            resume(thread);
            ran = again = true;
        }
    }
    return ran;
}

void land_until_a_phase_ends() {
    auto& copies = machine.in_flight;
    for (const u64 phases = machine.phases; !copies.empty() && machine.phases == phases;) {
        std::swap(copies[machine.random() % copies.size()], copies.back());
        const Copy copy = std::move(copies.back());
        copies.pop_back();
        Thread engine{copy.target};
        engine.site = copy.site, engine.index = 0, blockIdx.x = copy.target->index;
        self = &engine, copy.land(), self = nullptr;
    }
}

std::string describe(const Thread& thread) {
    char text[512];
    const int used = snprintf(text, sizeof text, "%s at %s:%d", thread.waits_in, thread.site.file, thread.site.line);
    if (const Barrier* b = thread.barrier)
        snprintf(text + used, sizeof text - used, " (offset %u, in phase %u, lacks %d of %d arrivals and %d bytes)",
                 (thread.barrier_address & OFFSET_MASK) - SHARED_START, b->phase, b->pending, b->arrivals, b->bytes);
    return thread.exited ? "exited" : text;
}

[[noreturn]] void report_deadlock() {
    using std::to_string;
    std::string report;
    for (auto first = machine.threads.begin(); first != machine.threads.end();) {
        const std::string state = describe(*first);
        const auto end = std::find_if(first, machine.threads.end(), [&](const Thread& other) {
            return other.cta != first->cta || describe(other) != state;
        });
        report += "\n  CTA " + to_string(first->cta->index) + ", threads " + to_string(first->index) + "-" +
                  to_string(end[-1].index) + ": " + state;
        first = end;
    }
    fail("deadlock%s", report.c_str());
}

void run_cluster() {
    while (machine.meeting.living) {
        const u64 changes = machine.changes;
        bool ran = false;
        for (u32 warp : shuffled(machine.warps.size())) ran |= take_turn(machine.warps[warp]);
        if (machine.changes != changes) continue;
        if (!machine.in_flight.empty()) land_until_a_phase_ends();
        else if (!ran) report_deadlock();
    }
    for (Warp& warp : machine.warps)
        if (const u32 first = warp.lanes->index; warp.mma_digest != (&warp - first / 32 % 4)->mma_digest)
            fail("CTA %u: warp %u ran other MMAs than the first of its warpgroup", warp.lanes->cta->index, first / 32);
}

void run_grid() {
    const Launch& launch = machine.launch;
    if (launch.given_bytes < launch.least_bytes || launch.given_bytes > launch.most_bytes)
        fail("%u bytes of arguments were given for a struct of %u, or %u with its padding", launch.given_bytes,
             launch.least_bytes, launch.most_bytes);
    memset(machine.arguments, POISON, launch.most_bytes);
    memcpy(machine.arguments, launch.arguments, launch.given_bytes);
    gridDim.x = launch.ctas, blockDim.x = launch.threads;
    machine.random.seed();
    for (u32 cluster : shuffled(launch.ctas / launch.cluster)) start_cluster(cluster), run_cluster();
}

}  // namespace

void run_thread() {
    machine.launch.body(machine.arguments);
    if (!self->mmas.empty()) fail("exited with MMAs in flight");
    finish_copies();
    self->exited = true, machine.changes++;
    for (Meeting* meeting : {&self->warp->meeting, &self->cta->meeting, &machine.meeting})
        meeting->living--, meeting->settle();
    if (self->cta->meeting.living) return;
    for (const Copy& copy : machine.in_flight)
        if (copy.target == self->cta) self->site = copy.site, fail("the CTA exited with this copy to it in flight");
}

void give_way() { self->gave_way = true, suspend(); }

void block(const char* instruction, const u32& watched) {
    self->waits_in = instruction, self->watched = &watched, self->seen = watched;
    suspend();
    self->watched = nullptr;
}

const char* launch(const Launch& launch) {
    machine.launch = launch;
    return catching_faults(run_grid);
}

}  // namespace emulator
