// The pass between a projection and attention: an RMSNorm of each head of q and k, then RoPE by halves. Either is
// optional. Heads have the 16-bit type T, and the tables of cosines and sines have type C.
#pragma once
#include "octets.cuh"
#include "quantize.cuh"

// [batch, length, count, size], in whole octets.
struct Heads {
    const void* data;
    i64 batch_stride, token_stride, head_stride;
    int count;

    template <class T> INLINE const T* at(int head, int channel) const {
        return static_cast<const T*>(data) + head * head_stride + channel;
    }
};

template <class T> INLINE const T* skip(const T* from, u64 bytes) {
    return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(from) + bytes);
}

struct Turning {
    Gamma weights[2];       // Of q and k. Null where there is no norm.
    const void *cos, *sin;  // [period, table_width], which is `half` or twice that. Tokens go round the rows.
    Divisor length, period;
    int size, half /* of the channels that turn, whole octets */, table_width;

    // The elements before a token's first head.
    INLINE i64 start(const Heads& heads, u32 token) const {
        const u32 position = length.take(token);
        return token * heads.batch_stride + position * heads.token_stride;
    }

    // In the first row.
    template <class C> INLINE const C* in_table(const void* table, int channel) const {
        return static_cast<const C*>(table) + (channel < table_width ? channel : channel - half);
    }

    INLINE u32 table_row(u32 token) const { return period.take(token); }
    INLINE bool turns(int channel) const { return channel < 2 * half; }
    INLINE int partner(int channel) const { return channel < half ? channel + half : channel - half; }
};

// A head lies in 2^shift lanes. A thread has the same octet of 4 heads of one token, so they share the tables' reads.
template <class T, class C> struct TurnHeads {
    static constexpr int DEPTH = 4;

    struct Arguments : Turning {
        Heads heads[2];
        T* out[2];     // Contiguous.
        Divisor runs;  // Of 4 heads, in a token's q and k.
        int tokens, shift;
    };

    static INLINE void run(const Arguments& x) {
        u32 index = blockIdx.x;
        const int run = x.runs.take(index), q_runs = ceil_div(x.heads[0].count, DEPTH), part = run >= q_runs;
        const Heads& from = x.heads[part];
        const Gamma& weight = x.weights[part];
        const u32 token = index * (blockDim.x >> x.shift) + (threadIdx.x >> x.shift);
        const int first = (run - part * q_runs) * DEPTH, channel = 8 * (threadIdx.x & (1 << x.shift) - 1);
        const bool live = token < x.tokens && channel < x.size, turns = live && x.turns(channel);
        const int count = live ? from.count - first : 0, partner = turns ? x.partner(channel) : channel;
        Octet<T> heads[DEPTH];
        follow_previous_kernel();
        UNROLL for (int h = 0; h < DEPTH; h++)
            if (h < count) heads[h].read(from.at<T>(first + h, channel) + x.start(from, token));

        // What the thread's own channels, and their partners, are multiplied by.
        float own[8] = {1, 1, 1, 1, 1, 1, 1, 1}, other[8] = {1, 1, 1, 1, 1, 1, 1, 1};
        Octet<C> cos, sin;
        const i64 in_table = i64(x.table_row(token)) * x.table_width;
        if (turns) cos.read(x.template in_table<C>(x.cos, channel) + in_table);
        if (turns) sin.read(x.template in_table<C>(x.sin, channel) + in_table);
        if (live && weight.data) weight.read(channel, own), weight.read(partner, other);
        UNROLL for (int i = 0; i < 8; i++) {
            own[i] *= turns ? cos[i] : 1;
            other[i] *= channel < x.half ? -sin[i] : sin[i];
        }
        T* out = x.out[part] + (i64(token) * from.count + first) * x.size + channel;
        UNROLL for (int h = 0; h < DEPTH; h++) {
            float rstd = 1, values[8];
            if (weight.data) {
                float squares = 0;
                UNROLL for (int i = 0; i < 8; i++) squares = fmaf(heads[h][i], heads[h][i], squares);
                rstd = reciprocal_rms(sum_of_lanes<32>(squares, 1 << x.shift) / x.size, weight.eps);
            }
            Octet<T> partners;
            const int lane = threadIdx.x % 32 + (partner - channel) / 8;
            UNROLL for (int j = 0; j < 4; j++) partners.words[j] = __shfl_sync(ALL_LANES, heads[h].words[j], lane);
            UNROLL for (int i = 0; i < 8; i++) values[i] = fmaf(heads[h][i], own[i], partners[i] * other[i]) * rstd;
            if (h < count) Octet<T>::rounded(values).write(out + h * x.size);
        }
    }
};

struct HeadsGradientArguments : QuantizeArguments, Turning {
    Heads gradients[3], inputs[2];
    void* out[2];            // Contiguous, unless the result is quantised.
    float* weight_partials;  // [row blocks, the columns of q and k], or null
    int starts[3];           // Each part's first column.
};

// The gradients of q, k and v side by side, each padded with zeros to whole blocks, in the tiles of quantize.cuh.
// With QUANTIZED they are written as its rows, columns and sums. A norm needs a size of 64, 128 or 256.
template <class T, class C, bool QUANTIZED> struct HeadsGradient : Place {
    using Arguments = HeadsGradientArguments;
    using Rows = Octet<T>[8];
    const Arguments& x;
    int part = (first_column >= x.starts[1]) + (first_column >= x.starts[2]);
    int in_part = first_column - x.starts[part] + column, rows = in_part < width() ? live_rows : 0;
    // Past an edge a thread reads the last head or token again, since loads under a condition would not overlap.
    int head = min(in_part / x.size, x.gradients[part].count - 1), kept_token = min(kept_row, from.rows - 1);

    static INLINE void run(const Arguments& x) { HeadsGradient{in_matrix(x.source, blockIdx.x), x}.convert(); }

    INLINE int width() const { return x.gradients[part].count * x.size; }

    INLINE void convert() const {
        const int channel = in_part % x.size;
        Rows g;
        if (part < 2 && x.weights[part].data) through_norm(channel, g);
        else through_rope(channel, g);
        if constexpr (QUANTIZED) {
            if (rows < 8) UNROLL for (int i = 0; i < 8; i++) if (i >= rows) g[i] = {};
            Patch<T> patch;
            UNROLL for (int i = 0; i < 32; i++) patch.words[i / 4][i % 4] = g[i / 4].words[i % 4];
            const Quantize<T, PER_LINE, PER_LINE, false, true, e4m3> pass{*this, x};
            if (x.by_rows.data) pass.write_rows(patch.template quantize<PER_LINE, false>({}));
            if (x.by_columns.data) pass.write_columns(patch.template quantize<PER_LINE, true>({}));
            if (x.column_sums) pass.write_sums(patch);
        } else {
            T* start = static_cast<T*>(x.out[part]) + i64(block.first_row + row) * width() + in_part;
            UNROLL for (int i = 0; i < 8; i++, start += width())
                if (i < rows) write_vector(start, g[i].words);
        }
    }

    // A row's keeper works out where it lies.
    INLINE u64 kept_bytes(const Heads& from) const { return x.start(from, kept_token) * sizeof(T); }

    static INLINE const T* in_row(const T* first, u64 kept_bytes, int i) {
        return skip(first, u64(from_keeper(u32(kept_bytes >> 32), i)) << 32 | from_keeper(u32(kept_bytes), i));
    }

    INLINE void read_rows(const Heads& from, int channel, Rows& octets) const {
        const u64 bytes = kept_bytes(from);
        UNROLL for (int i = 0; i < 8; i++) octets[i].read(in_row(from.at<T>(head, channel), bytes, i));
    }

    // The partners' gradients may lie in another tile, so they are read again. Mostly L1 has them.
    INLINE void through_rope(int channel, Rows& g) const {
        constexpr int AT_ONCE = QUANTIZED && sizeof(C) == 2 ? 4 : 2;  // As many as the registers hold.
        const Heads& from = x.gradients[part];
        read_rows(from, channel, g);
        if (part == 2 || !x.half) return;
        const bool turns = x.turns(channel);
        const int own = turns ? channel : 0, partner = x.partner(own);
        const C *cosines = x.template in_table<C>(x.cos, own), *sines = x.template in_table<C>(x.sin, partner);
        const u64 bytes = kept_bytes(from);
        const u32 kept_in_table = x.table_row(kept_token), signs = channel < x.half ? 0 : 0x80008000;
        UNROLL for (int first = 0; first < 8; first += AT_ONCE) {
            Octet<T> partners[AT_ONCE];
            Octet<C> cos[AT_ONCE], sin[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const u64 in_table = u64(from_keeper(kept_in_table, first + i)) * u32(x.table_width * sizeof(C));
                cos[i].read(skip(cosines, in_table));
                sin[i].read(skip(sines, in_table));
                partners[i].read(in_row(from.at<T>(head, partner), bytes, first + i));
            }
            if (turns) UNROLL for (int i = 0; i < AT_ONCE; i++) {
                float values[8];
                UNROLL for (u32& word : partners[i].words) word ^= signs;
                UNROLL for (int c = 0; c < 8; c++)
                    values[c] = fmaf(g[first + i][c], cos[i][c], partners[i][c] * sin[i][c]);
                g[first + i] = Octet<T>::rounded(values);
            }
        }
    }

    INLINE void through_norm(int channel, Rows& g) const {
        const Heads& from = x.inputs[part];
        prefetch_line(skip(from.at<T>(head, channel), kept_bytes(from)));
        Rows inputs;
        float gamma[8], kept_dot = 0, kept_squares = 0;
        // A head of 256 has half of its sums in the neighbouring tile, which goes first.
        ROLLED for (int away = x.size > BLOCK ? BLOCK : 0; away >= 0; away -= BLOCK) {
            through_rope(channel ^ away, g);
            read_rows(from, channel ^ away, inputs);
            x.weights[part].read(channel ^ away, gamma);
            float dots[8] = {}, squares[8] = {};
            UNROLL for (int i = 0; i < 8; i++)
                UNROLL for (int c = 0; c < 8; c++) {
                    dots[i] = fmaf(g[i][c] * gamma[c], inputs[i][c], dots[i]);
                    squares[i] = fmaf(inputs[i][c], inputs[i][c], squares[i]);
                }
            kept_dot += sum_for_keeper(dots), kept_squares += sum_for_keeper(squares);
        }
        const float kept_rstd = kept < rows ? reciprocal_rms(kept_squares / x.size, x.weights[part].eps) : 0;
        const float kept_along = kept_dot * kept_rstd / x.size;
        float sums[8] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            // Each 8 lanes have a keeper for every row, and lie in one head.
            const float rstd = __shfl_sync(ALL_LANES, kept_rstd, i, 8);
            const float along = __shfl_sync(ALL_LANES, kept_along, i, 8);
            float values[8];
            g[i].forget(), inputs[i].forget();
            UNROLL for (int c = 0; c < 8; c++) {
                const float normal = inputs[i][c] * rstd;
                sums[c] = fmaf(g[i][c], normal, sums[c]);
                values[c] = fmaf(g[i][c], gamma[c], -normal * along) * rstd;
            }
            g[i] = Octet<T>::rounded(values);
        }
        if (x.weight_partials) write_partials(sums);
    }

    // Returns the sum of the kept row over the head's lanes. At each step a lane hands over half of its rows.
    INLINE float sum_for_keeper(float (&of_row)[8]) const {
        UNROLL for (int count = 4; count; count /= 2)
            UNROLL for (int i = 0; i < count; i++) {
                const float low = of_row[i], high = of_row[i + count];
                of_row[i] = (kept & count ? high : low) + __shfl_xor_sync(ALL_LANES, kept & count ? low : high, count);
            }
        const float other = __shfl_xor_sync(ALL_LANES, of_row[0], 8);
        return x.size > 64 ? of_row[0] + other : of_row[0];
    }

    INLINE void write_partials(const float (&sums)[8]) const {
        alignas(16) __shared__ float of_patch[16][BLOCK];
        Octet<f32>::rounded(sums).write(&of_patch[row / 8][column]);
        __syncthreads();
        if (threadIdx.x >= BLOCK) return;
        float sum = 0;
        UNROLL for (int i = 0; i < 16; i++) sum += of_patch[i][threadIdx.x];
        x.weight_partials[i64(row_block) * x.starts[2] + first_column + threadIdx.x] = sum;
    }
};
