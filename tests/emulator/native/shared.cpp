// Checked access to shared memory.
#include "machine.hpp"

namespace emulator {

Cta& owner(u32 address) {
    if (address >> RANK_SHIFT >= machine.launch.cluster) fail("shared address %#x is outside the cluster", address);
    Cta& cta = machine.ctas[address >> RANK_SHIFT];
    if (!cta.meeting.living) fail("access to the shared memory of CTA %u, which has exited", cta.index);
    return cta;
}

u32 own(u32 address) {
    if (address >> RANK_SHIFT != self->cta->rank) fail("shared address %#x is not this CTA's", address);
    return address;
}

u8* locate(u32 address, u32 bytes, u32 alignment) {
    const int offset = (address & OFFSET_MASK) - SHARED_START;
    if (offset < 0 || offset + bytes > machine.launch.shared_bytes)
        fail("%u bytes at shared offset %d are outside the kernel's %u", bytes, offset, machine.launch.shared_bytes);
    if (address & (alignment - 1)) fail("shared offset %d is not aligned to %u bytes", offset, alignment);
    return owner(address).shared + (address & OFFSET_MASK);
}

// Either the thread that stored or the one that starts the read may have fenced.
void check_fenced(u32 address, u32 bytes) {
    for (u32 at = address & OFFSET_MASK, end = at + bytes; at < end; at += 16) {
        const auto [by, when] = self->cta->stored[at / 16];
        if (by && std::max(by->fenced_at, self->fenced_at) < when)
            fail("thread %u stored to shared offset %u, and no fence_for_boxes followed", by->index, at - SHARED_START);
    }
}

void read_shared(u32 address, void* to, u32 bytes, Site site) {
    self->site = site;
    memcpy(to, locate(own(address), bytes, bytes), bytes);
}

void write_shared(u32 address, const void* from, u32 bytes, Site site) {
    self->site = site;
    memcpy(locate(own(address), bytes, bytes), from, bytes);
    self->cta->stored[(address & OFFSET_MASK) / 16] = {self, ++machine.clock};
}

}  // namespace emulator

using namespace emulator;

u32 dynamic_shared() { return self->cta->rank << RANK_SHIFT | SHARED_START; }
void fence_for_boxes() { self->fenced_at = ++machine.clock; }

u32 in_cta(u32 address, u32 rank, Site site) {
    self->site = site;
    if (rank >= machine.launch.cluster) fail("the cluster has no rank %u", rank);
    return rank << RANK_SHIFT | (address & OFFSET_MASK);
}

void store_matrices(u32 address, const u32 (&v)[4], Site site) {
    self->matrix_row = address, self->matrix_values = v;
    converge("store_matrices", site, [](Warp& warp) {
        for (u32 row = 0; row < 32; row++) {
            u32 pairs[4];
            for (u32 i = 0; i < 4; i++) pairs[i] = warp.lanes[row % 8 * 4 + i].matrix_values[row / 8];
            write_shared(warp.lanes[row].matrix_row, pairs, 16, self->site);
            self->cta->stored[(warp.lanes[row].matrix_row & OFFSET_MASK) / 16].by = &warp.lanes[row];
        }
    });
}

void store_matrices_transposed(u32 address, const u32 (&v)[4], Site site) {
    self->matrix_row = address, self->matrix_values = v;
    converge("store_matrices_transposed", site, [](Warp& warp) {
        for (u32 line = 0; line < 32; line++) {
            u16 column[8];
            for (u32 row = 0; row < 8; row++)
                column[row] = warp.lanes[row * 4 + line % 8 / 2].matrix_values[line / 8] >> line % 2 * 16;
            write_shared(warp.lanes[line].matrix_row, column, 16, self->site);
            self->cta->stored[(warp.lanes[line].matrix_row & OFFSET_MASK) / 16].by = &warp.lanes[line];
        }
    });
}
