// Instructions at which threads meet.
#include "machine.hpp"

namespace emulator {
namespace {

void meet(const char* instruction, Meeting& meeting) {
    meeting.arrived++;
    if (!meeting.settle()) block(instruction, meeting.generation);
}

void agree(const char* instruction, Site site, bool same_line) {
    Warp& warp = *self->warp;
    self->site = site;
    if (!warp.meeting.arrived) warp.instruction = instruction, warp.site = site;
    const bool same_instruction = warp.instruction == instruction || !strcmp(warp.instruction, instruction);
    if (!same_instruction || (same_line && warp.site.line != site.line))
        fail("%s, while other lanes are in %s at %s:%d", instruction, warp.instruction, warp.site.file, warp.site.line);
}

}  // namespace

const Gathered& gather(const char* instruction, u32 mask, u32 value, Site site) {
    agree(instruction, site, false);
    if (mask != ALL_LANES) fail("only the full mask is emulated");
    Meeting& meeting = self->warp->meeting;
    Gathered& all = self->warp->gathered[meeting.generation % 2];
    if (!meeting.arrived) all.lanes = 0;
    all.lanes |= 1u << self->index % 32, all.values[self->index % 32] = value;
    meet(instruction, meeting);
    return all;
}

u32 lanes_with(const Gathered& all, u32 value) {
    u32 lanes = 0;
    for (u32 lane = 0; lane < 32; lane++) lanes |= u32(all.values[lane] == value) << lane;
    return lanes & all.lanes;
}

// For .aligned instructions, which need all 32 lanes. The last to come does the whole warp's work.
void converge(const char* instruction, Site site, void (*once)(Warp&)) {
    Warp& warp = *self->warp;
    agree(instruction, site, true);
    if (once && warp.meeting.arrived == 31) once(warp);
    const u32 generation = warp.meeting.generation;
    if (warp.meeting.arrived == 31) warp.full_meeting = generation + 1;
    meet(instruction, warp.meeting);
    if (warp.full_meeting != generation + 1) fail("%s needs all 32 lanes, and some have exited", instruction);
}

void set_registers(int count, bool more, Site site) {
    converge("setmaxnreg", site);
    if (self->index % 32 == 0) {
        const int extra = count - self->warp->registers;
        if (count < 24 || count > 256 || count % 8 || (more ? extra < 0 : extra > 0))
            fail("cannot %s from %d registers to %d", more ? "rise" : "fall", self->warp->registers, count);
        while (extra > int(self->cta->spare_registers)) block("take_registers", self->cta->spare_registers);
        self->cta->spare_registers -= extra, self->warp->registers = count, machine.changes++;
    }
    converge("setmaxnreg", site);
}

}  // namespace emulator

using namespace emulator;

void __syncthreads(Site site) { self->site = site, machine.changes++, meet("__syncthreads", self->cta->meeting); }
void sync_cluster(Site site) { self->site = site, machine.changes++, meet("sync_cluster", machine.meeting); }
