// Warpgroup MMAs. A warp computes its 16 rows when it waits, and until then its accumulators are poisoned.
#include "machine.hpp"

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace emulator {
namespace {

constexpr int K = 32, WARP_ROWS = 16, MAX_N = 256;

const struct Decoder {
    float e4m3[256];
    Decoder() { for (int code = 0; code < 256; code++) e4m3[code] = from_e4m3(code); }

    float value(const MmaOperand& operand, const u8* at) const {
        if (operand.type == MmaOperand::E4M3) return e4m3[*at];
        if (operand.type == MmaOperand::INT8) return static_cast<signed char>(*at);
        if (operand.type == MmaOperand::E5M2) return from_f16(*at << 8);
        return operand.type == MmaOperand::F16 ? from_f16(at[0] | at[1] << 8) : unpack<bf16>(at[0] | at[1] << 8).x;
    }
} decoder;

int item_bytes(const MmaOperand& operand) { return operand.type < MmaOperand::BF16 ? 1 : 2; }
float least_normal(const MmaOperand& operand) { return operand.type == MmaOperand::E4M3 ? 0x1p-6f : 0x1p-14f; }

// Puts element k of each line at to[k * count + line]. The descriptor's address is its low 14 bits.
void decode(const MmaOperand& operand, int first, int count, float* to) {
    const u32 start = (operand.descriptor & 0x3FFF) * 16, next_64_lines = (operand.descriptor >> 16) * 16;
    if (start % 1024 > (operand.mn_major ? 0 : 128 - K))
        fail("the operand at offset %d is not in a first row of 8", int(start - SHARED_START));
    const auto piece = [start](u32 offset) {
        const u32 address = swizzled((self->cta->rank << RANK_SHIFT) + start + offset);
        check_fenced(address & OFFSET_MASK, 16);
        return self->cta->shared + (address & OFFSET_MASK);
    };
    const u32 base = (self->cta->rank << RANK_SHIFT) + (start & ~127), size = item_bytes(operand);
    if (operand.mn_major) {
        for (int line = 0; line < count; line += 8) {
            const u32 run = (first + line) / 64 * next_64_lines;
            locate(base + run, 16 * 128, 128);
            for (int k = 0; k < 16; k++) {
                const u8* bytes = piece(run + k * 128 + (first + line) % 64 * 2);
                for (int i = 0; i < 8; i++) to[k * count + line + i] = decoder.value(operand, bytes + 2 * i);
            }
        }
        return;
    }
    locate(base + first * 128, count * 128, 128);
    for (int line = 0; line < count; line++)
        for (int byte = 0; byte < K; byte += 16) {
            const u8* bytes = piece((first + line) * 128 + byte);
            for (u32 i = 0, k = byte / size; i < 16; i += size, k++)
                to[k * count + line] = decoder.value(operand, bytes + i);
        }
}

// The same for an operand in registers. Lane 4g + t holds word t of rows g and g + 8, and then their word t + 4.
void decode_held(const Warp& warp, size_t index, float* to) {
    for (int lane = 0; lane < 32; lane++) {
        const Mma& mma = warp.lanes[lane].mmas[index];
        if (memcmp(mma.held, mma.pairs, sizeof mma.pairs)) fail("lane %d changed an operand before the wait", lane);
        for (int i = 0, size = item_bytes(mma.a); i < 16; i += size) {
            const int row = lane / 4 + i / 4 % 2 * 8, k = (i / 8 * 16 + lane % 4 * 4 + i % 4) / size;
            to[k * WARP_ROWS + row] = decoder.value(mma.a, reinterpret_cast<const u8*>(mma.pairs) + i);
        }
    }
}

using Floats = float __attribute__((vector_size(32), aligned(4)));
using Ints = int __attribute__((vector_size(32), aligned(4)));

// The power of two that a value's exponent field stands for, which is `least` for subnormals. Zero, NaN and infinity
// give zero, since they have no say in how a sum is aligned.
[[gnu::always_inline]] inline void powers(const float* from, float* to, int count, float least) {
    for (int i = 0; i < count; i += 8) {
        const Floats value = *reinterpret_cast<const Floats*>(from + i), power = Floats(Ints(value) & 0x7F800000);
        *reinterpret_cast<Floats*>(to + i) = value == 0 || power == INFINITY ? 0 : power < least ? least : power;
    }
}

// FP8 tensor cores align 32 products and the sum so far to the largest exponent among them. They cut each off 13 bits
// below it, and the result 13 bits below its own.
WIDEST_VECTORS void accumulate_fp8(const float* a, const float* b, float (*d)[MAX_N], int n, float2 least) {
    alignas(64) static float a_powers[K * WARP_ROWS], b_powers[K * MAX_N], d_powers[MAX_N];
    powers(a, a_powers, K * WARP_ROWS, least.x), powers(b, b_powers, K * n, least.y);
    for (int row = 0; row < WARP_ROWS; row++) {
        powers(d[row], d_powers, n, 0);
        for (int column = 0; column < n; column += 8) {
            const auto at = [column](const float* line) -> auto& { return *(Floats*)(line + column); };
            Floats top = at(d_powers), plain = at(d[row]);
            for (int k = 0; k < K; k++) {
                const Floats power = a_powers[k * WARP_ROWS + row] * at(b_powers + k * n);
                top = top > power ? top : power;
            }
            const Floats unit = (top < 0x1p-100f ? 0x1p-100f : top) * 0x1p-13f, inverse = 1 / unit;
            Ints units = __builtin_convertvector(plain * inverse, Ints);
            for (int k = 0; k < K; k++) {
                const Floats product = a[k * WARP_ROWS + row] * at(b + k * n);
                units += __builtin_convertvector(product * inverse, Ints), plain += product;
            }
            const Floats sum = Floats(Ints(__builtin_convertvector(units, Floats) * unit) & ~0x3FF);
            at(d[row]) = plain - plain == 0 ? sum : plain;
        }
    }
}

// The accumulators hold integers. A float holds the sum of 32 products exactly.
WIDEST_VECTORS void accumulate_integers(const float* a, const float* b, float (*d)[MAX_N], int n) {
    for (int row = 0; row < WARP_ROWS; row++)
        for (int column = 0; column < n; column += 8) {
            Floats sum = {};
            for (int k = 0; k < K; k++)
                sum += a[k * WARP_ROWS + row] * *reinterpret_cast<const Floats*>(b + k * n + column);
            *reinterpret_cast<Ints*>(d[row] + column) += __builtin_convertvector(sum, Ints);
        }
}

WIDEST_VECTORS void accumulate(const float* a, const float* b, float (*d)[MAX_N], int n, int depth) {
    for (int row = 0; row < WARP_ROWS; row++)
        for (int column = 0; column < n; column += 64) {
            Floats sums[8] = {};
            for (int k = 0; k < depth; k++)
                for (int i = 0; i < 8; i++)
                    sums[i] += a[k * WARP_ROWS + row] * reinterpret_cast<const Floats*>(b + k * n + column)[i];
            for (int i = 0; i < 8; i++) reinterpret_cast<Floats*>(d[row] + column)[i] += sums[i];
        }
}

template <class Visit> void each_pair(Warp& warp, size_t index, float (*tile)[MAX_N], Visit visit) {
    for (int lane = 0; lane < 32; lane++) {
        const Mma& mma = warp.lanes[lane].mmas[index];
        for (int i = 0; i < mma.n / 2; i += 2) visit(mma.d + i, &tile[i % 4 * 4 + lane / 4][i / 4 * 8 + lane % 4 * 2]);
    }
}

bool continues(const std::vector<Mma>& mmas, size_t i) {
    return i && i < mmas.size() && mmas[i].d == mmas[i - 1].d && mmas[i].n == mmas[i - 1].n;
}

void multiply(Warp& warp) {
    alignas(64) static float a[K * WARP_ROWS], b[K * MAX_N], tile[WARP_ROWS][MAX_N];
    const auto& mmas = self->mmas;
    const auto alike = [](Mma x, Mma y) {
        return x.n == y.n && x.a.descriptor == y.a.descriptor && x.b.descriptor == y.b.descriptor && x.keep == y.keep;
    };
    for (int lane = 0; lane < 32; lane++) {
        const auto& theirs = warp.lanes[lane].mmas;
        if (!std::equal(mmas.begin(), mmas.end(), theirs.begin(), theirs.end(), alike))
            fail("lane %d of this warp started other MMAs", lane);
    }
    const size_t due = self->mmas_due;
    for (size_t i = 0; i < due; i++) {
        const Mma& mma = mmas[i];
        if (!mma.keep) memset(tile, 0, sizeof tile);
        else if (!continues(mmas, i)) each_pair(warp, i, tile, [](float* d, float* t) { memcpy(t, d, 8); });
        if (mma.held) decode_held(warp, i, a);
        else decode(mma.a, self->index / 32 % 4 * WARP_ROWS, WARP_ROWS, a);
        decode(mma.b, 0, mma.n, b);
        if (mma.a.type == MmaOperand::INT8) accumulate_integers(a, b, tile, mma.n);
        else if (item_bytes(mma.a) == 1) accumulate_fp8(a, b, tile, mma.n, {least_normal(mma.a), least_normal(mma.b)});
        else accumulate(a, b, tile, mma.n, K / 2);
        if (!continues(mmas, i + 1)) each_pair(warp, i, tile, [](float* d, float* t) { memcpy(d, t, 8); });
        for (u32 part : {u32(mma.n), mma.a.descriptor, mma.b.descriptor, u32(mma.keep)})
            warp.mma_digest = warp.mma_digest * 1000003 + part;
    }
    for (int lane = 0; lane < 32; lane++) {
        auto& theirs = warp.lanes[lane].mmas;
        theirs.erase(theirs.begin(), theirs.begin() + due);
    }
}

// In reverse, so that an accumulator which was put aside twice gets its first value.
void restore_accumulators() {
    auto& saved = self->accumulators;
    size_t end = saved.size();
    for (size_t i = self->mmas.size(); i--;) {
        if (continues(self->mmas, i)) continue;
        const int count = self->mmas[i].n / 2;
        const auto first = saved.begin() + (end -= count);
        if (i < self->mmas_due) std::copy_n(first, count, self->mmas[i].d), saved.erase(first, first + count);
    }
}

}  // namespace

void mma(int n, float* d, MmaOperand a, MmaOperand b, bool keep, Site site) {
    self->site = site;
    if (!self->mma_begun) fail("an MMA with no mma_begin since the last wait");
    self->mmas.push_back({n, d, a, b, keep, self->mma_commits});
    if (continues(self->mmas, self->mmas.size() - 1)) return;
    self->accumulators.insert(self->accumulators.end(), d, d + n / 2);
    memset(d, POISON, n / 2 * sizeof *d);
}

void mma_held(int n, float* d, const u32* a, MmaOperand b, bool keep, Site site) {
    mma(n, d, {b.type}, b, keep, site);
    self->mmas.back().held = a;
    std::copy_n(a, 4, self->mmas.back().pairs);
}

void wait_for_mmas(u32 pending, Site site) {
    self->site = site;
    const auto& mmas = self->mmas;
    if (!mmas.empty() && mmas.back().commit == self->mma_commits)
        fail("mma_wait does not cover MMAs that were not committed");
    const auto is_due = [pending](const Mma& mma) { return mma.commit + pending < self->mma_commits; };
    self->mmas_due = std::count_if(mmas.begin(), mmas.end(), is_due);
    for (size_t early = 0; early < self->mmas_due; early++)
        for (size_t late = self->mmas_due; late < mmas.size(); late++)
            if (mmas[early].d == mmas[late].d) fail("the wait covers only some of the MMAs on an accumulator");
    restore_accumulators();
    self->mma_begun = false;
    converge("mma_wait", site, multiply);
}

}  // namespace emulator

using namespace emulator;

void mma_begin(Site site) { converge("mma_begin", site), self->mma_begun = true; }
void mma_commit() { self->mma_commits++; }
void mma_wait(Site site) { wait_for_mmas(0, site); }
