// Asynchronous copies: boxes through tensor maps, single words, and stores to the other CTA.
#include "machine.hpp"

namespace emulator {
namespace {

constexpr u64 MAP_MAGIC = 0x70616D726F736E65;
constexpr int ROW_BYTES = 128;

void touch_global(Site site) {
    self->site = site;
    if (!self->cta->follows_previous) fail("global memory is touched before follow_previous_kernel");
}

Box checked_box(const TensorMap& opaque, int x, int y, int z, Site site) {
    touch_global(site);
    const auto& acquired = self->cta->acquired_maps;
    if (size_t(reinterpret_cast<const char*>(&opaque) - machine.arguments) >= machine.launch.most_bytes &&
        std::find(acquired.begin(), acquired.end(), &opaque) == acquired.end())
        fail("the tensor map is neither the kernel's argument nor acquired");
    const Map& map = reinterpret_cast<const Map&>(opaque);
    if (map.magic != MAP_MAGIC) fail("the argument is not a tensor map");
    if (x * map.item_bytes % 16) fail("the box starts at x = %d, which is not a multiple of 16 bytes", x);
    return {map, x, y, z};
}

// Calls visit(offset in shared memory, global pointer, bytes) for each 16 bytes, clipped to the tensor.
template <class Visit> void each_piece(const Box& box, u32 shared, Visit visit) {
    const Map& map = box.map;
    if (box.z < 0 || box.z >= map.depth) return;
    for (i64 row = 0; row < map.rows; row++) {
        const i64 y = box.y + row;
        if (y < 0 || y >= map.height) continue;
        for (int column = 0; column < ROW_BYTES; column += 16) {
            const i64 x = box.x * map.item_bytes + column, bytes = std::min(map.width * map.item_bytes - x, i64(16));
            if (x < 0 || bytes <= 0) continue;
            const u32 address = swizzled(shared + row * ROW_BYTES + column);
            visit(address - shared, map.base + box.z * map.z_bytes + y * map.y_bytes + x, bytes);
        }
    }
}

// Poisons the destination now, and later fills it and counts its bytes at the barrier.
template <class Fill> void send(u32 to, u32 bytes, u32 alignment, u32 barrier, Fill fill) {
    u8* memory = locate(to, bytes, alignment);
    Cta& target = owner(to);
    if (&owner(barrier) != &target) fail("a copy's barrier is in another CTA than its destination");
    barrier_at(barrier);
    memset(memory, POISON, bytes);
    memset(target.stored + (to & OFFSET_MASK) / 16, 0, bytes / 16 * sizeof *target.stored);
    machine.in_flight.push_back({&target, self->site, [=] { fill(memory), update_barrier(barrier, 0, -int(bytes)); }});
}

void send_box(const Box& box, u32 to, u32 barrier) {
    const u32 box_bytes = box.map.rows * ROW_BYTES;
    send(to, box_bytes, ROW_BYTES, barrier, [=](u8* memory) {
        memset(memory, 0, box_bytes);
        each_piece(box, to, [=](u32 at, const u8* global, int bytes) { memcpy(memory + at, global, bytes); });
    });
}

void start_store(const Box& box, u32 from, bool add) {
    if (box.x < 0 || box.y < 0 || box.z < 0) fail("a box is stored at (%d, %d, %d)", box.x, box.y, box.z);
    if (add && box.map.type == Map::E4M3) fail("bytes cannot be added");
    const u32 bytes = box.map.rows * ROW_BYTES;
    const u8* memory = locate(own(from), bytes, ROW_BYTES);
    each_piece(box, from, [=](u32 at, u8*, int) { check_fenced(from + at, 16); });
    self->stores.push_back({box, from, self->commits, add, false, {memory, memory + bytes}, self->site});
}

// The engine may read at any time from the start to the wait, so the source must be the same at both.
void read_source(BoxStore& store) {
    const u8* memory = self->cta->shared + (store.from & OFFSET_MASK);
    each_piece(store.box, store.from, [&](u32 at, u8*, int bytes) {
        if (!memcmp(memory + at, &store.rows[at], bytes)) return;
        self->site = store.site;
        fail("shared offset %u changed while this box was read", (store.from & OFFSET_MASK) + at - SHARED_START);
    });
    store.read = true;
}

template <class T, class Sum> void add_items(u8* to, const u8* from, int bytes, Sum sum) {
    T* totals = reinterpret_cast<T*>(to);
    for (size_t i = 0; i < bytes / sizeof(T); i++) totals[i] = sum(totals[i], reinterpret_cast<const T*>(from)[i]);
}

void write_destination(const BoxStore& store) {
    self->site = store.site;
    each_piece(store.box, store.from, [&](u32 at, u8* global, int bytes) {
        const u8* from = &store.rows[at];
        if (!store.add) memcpy(global, from, bytes);
        else if (store.box.map.type == Map::F32) add_items<float>(global, from, bytes, std::plus());
        else if (store.box.map.type == Map::F16)
            add_items<u16>(global, from, bytes, [](u16 a, u16 b) { return to_f16(from_f16(a) + from_f16(b)); });
        else
            add_items<u16>(global, from, bytes, [](u16 a, u16 b) {
                return to_bf16(unpack<bf16>(a).x + unpack<bf16>(b).x);
            });
    });
}

// Boxes are not ordered among themselves.
void write_boxes_read() {
    auto& stores = self->stores;
    const auto end = std::find_if(stores.begin(), stores.end(), [](const BoxStore& store) { return !store.read; });
    std::shuffle(stores.begin(), end, machine.random);
    std::for_each(stores.begin(), end, write_destination);
    stores.erase(stores.begin(), end);
}

void land_words(Thread& thread, size_t count) {
    for (; thread.words_landed < count; thread.words_landed++) {
        const Word word = thread.words[thread.words_landed];
        memcpy(thread.cta->shared + (word.to & OFFSET_MASK), word.from, 4);
    }
}

}  // namespace

void wait_boxes_read(u32 pending, Site site) {
    self->site = site;
    if (self->stores.empty()) return;
    // Others get a turn first, in which to overwrite the source too early.
    machine.changes++, give_way();
    for (BoxStore& store : self->stores)
        if (!store.read && store.commit + pending < self->commits) read_source(store);
}

void finish_copies() {
    write_boxes_read();
    if (!self->stores.empty()) self->site = self->stores[0].site, fail("exited while this box was still being read");
    if (std::max(self->words_landed, self->words_tracked) < self->words.size()) fail("exited with words in flight");
}

}  // namespace emulator

using namespace emulator;

void follow_previous_kernel() { self->cta->follows_previous = true; }

void acquire_map(const TensorMap& map, Site site) { touch_global(site), self->cta->acquired_maps.push_back(&map); }

void load_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, Site site) {
    send_box(checked_box(map, x, y, z, site), to, barrier);
}

void multicast_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, Site site) {
    const Box box = checked_box(map, x, y, z, site);
    for (u32 rank : {0, 1}) send_box(box, in_cta(to, rank, site), in_cta(barrier, rank, site));
}

void store_box(const TensorMap& map, int x, int y, int z, u32 from, Site site) {
    start_store(checked_box(map, x, y, z, site), from, false);
}

void add_box(const TensorMap& map, int x, int y, int z, u32 from, Site site) {
    start_store(checked_box(map, x, y, z, site), from, true);
}

void commit_boxes() { self->commits++; }
void wait_boxes_written(Site site) { emulator::wait_boxes_read(0, site), write_boxes_read(); }

void remote_store(u32 to, int4 v, u32 barrier, Site site) {
    self->site = site;
    send(to, sizeof v, sizeof v, barrier, [v](u8* memory) { memcpy(memory, &v, sizeof v); });
}

void copy_word(u32 to, const float* from, Site site) {
    touch_global(site);
    if (reinterpret_cast<size_t>(from) % 4) fail("misaligned access at %p", from);
    memset(locate(own(to), 4, 4), POISON, 4);
    self->words.push_back({to, from});
}

void arrive_after_words(u32 barrier, Site site) {
    self->site = site;
    barrier_at(own(barrier));
    const size_t count = self->words_tracked = self->words.size();
    machine.in_flight.push_back({self->cta, site, [=, thread = self] {
        land_words(*thread, count), update_barrier(barrier, 1, 0);
    }, self});
}

void wait_for_words() {
    land_words(*self, self->words.size());
    // The arrivals that waited for those words follow them at once.
    auto& copies = machine.in_flight;
    const auto mine = std::stable_partition(copies.begin(), copies.end(), [](auto& c) { return c.words_of != self; });
    for (auto copy = mine; copy != copies.end(); copy++) copy->land();
    copies.erase(mine, copies.end());
}
