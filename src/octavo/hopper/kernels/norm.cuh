// RMSNorm of the residual stream, which has type S. The norm and its gradient have the 16-bit type T.
// All rows are contiguous whole octets.
#pragma once
#include "octets.cuh"
#include "quantize.cuh"

// A row lies in the registers of 2^shift neighbouring threads, a warp or more, which have up to 4 octets each.
struct NormRows {
    static constexpr int OCTETS = 4;
    int rows, columns, shift;

    INLINE int per_cta() const { return blockDim.x >> shift; }
    INLINE int row_in_cta() const { return threadIdx.x >> shift; }
    INLINE int column(int octet) const { return 8 * ((octet << shift) + (threadIdx.x & (1 << shift) - 1)); }

    // How many the thread has of a row.
    INLINE u32 octets(u32 row) const { return row < rows ? columns - column(0) + (8 << shift) - 1 >> shift + 3 : 0; }

    // The whole CTA calls this. Calls in a row take `turn` 0 and 1 by turns, so that one barrier is enough.
    INLINE float mean(float value, int turn) const {
        __shared__ float of_warp[2][32];
        value = sum_of_lanes<32>(value, 32);
        if (const int warps = 1 << shift - 5; warps > 1) {
            if (threadIdx.x % 32 == 0) of_warp[turn][threadIdx.x / 32] = value;
            __syncthreads();
            value = sum_of_lanes<16>(of_warp[turn][row_in_cta() * warps + threadIdx.x % warps], warps);
        }
        return value / columns;
    }
};

// stream = x + residual, rounded; y = its norm, rounded; and y's rows in FP8. x has type X.
template <class X, class S, class T> struct Normalize {
    static constexpr int OCTETS = NormRows::OCTETS;

    struct Arguments {
        NormRows shape;
        Gamma weight;
        const X* x;
        const S* residual;  // If null, x is the stream.
        S* stream;          // Any result may be null.
        T* y;
        float* rstd;
        u8* bytes;
        float* scales;  // [column blocks, rows]
        int pitch;      // From one row of bytes to the next.
    };

    // This is bound by its instructions, not by memory.
    static INLINE void run(const Arguments& x) {
        const NormRows& shape = x.shape;
        const u32 row = blockIdx.x * shape.per_cta() + shape.row_in_cta(), first = shape.column(0);
        const u32 apart = 8 << shape.shift, count = shape.octets(row);
        const u64 start = u64(row) * u32(shape.columns) + first;
        Octet<X> addends[OCTETS];
        Octet<S> stream[OCTETS];
        float squares = 0, values[8];
        follow_previous_kernel();
        if (same<X, S> && !x.residual) {
            const S* from = reinterpret_cast<const S*>(x.x) + start;
            UNROLL for (u32 o = 0; o < OCTETS; o++) if (o < count) stream[o].read(from + o * apart);
        } else {
            UNROLL for (u32 o = 0; o < OCTETS; o++) {
                if (o < count) addends[o].read(x.x + start + o * apart);
                if (o < count) stream[o].read(x.residual + start + o * apart);
            }
            UNROLL for (u32 o = 0; o < OCTETS; o++) {
                UNROLL for (int i = 0; i < 8; i++) values[i] = addends[o][i] + stream[o][i];
                stream[o] = Octet<S>::rounded(values);
                if (o < count && x.stream) stream[o].write(x.stream + start + o * apart);
            }
        }
        UNROLL for (int i = 0; i < 8 * OCTETS; i++) squares = fmaf(stream[i / 8][i % 8], stream[i / 8][i % 8], squares);
        const float rstd = reciprocal_rms(shape.mean(squares, 0), x.weight.eps);
        if (first == 0 && count && x.rstd) x.rstd[row] = rstd;
        Octet<T> y[OCTETS];
        if (x.weight.type == Floats::BF16) weigh<bf16>(x, stream, rstd, count, y);
        else if (x.weight.type == Floats::F32) weigh<f32>(x, stream, rstd, count, y);
        else weigh<f16>(x, stream, rstd, count, y);
        if (x.y) UNROLL for (u32 o = 0; o < OCTETS; o++) if (o < count) y[o].write(x.y + start + o * apart);
        if (x.bytes) write_quantized(x, y, row, count);
    }

    template <class W>
    static INLINE void weigh(const Arguments& x, const Octet<S>* stream, float rstd, u32 count, Octet<T>* y) {
        UNROLL for (u32 o = 0; o < OCTETS; o++) {
            float values[8];
            // Past the row's end any weights do, and a load under a condition would not overlap the others.
            x.weight.template read_as<W>(o < count ? x.shape.column(o) : 0, values);
            UNROLL for (int i = 0; i < 8; i++) values[i] *= stream[o][i] * rstd;
            y[o] = Octet<T>::rounded(values);
        }
    }

    // 16 neighbouring threads hold a block of each octet. Their lane i finds the scale of octet i % 4.
    static INLINE void write_quantized(const Arguments& x, const Octet<T> (&y)[OCTETS], u32 row, u32 count) {
        using Keys = Patch<T>;
        const u32 lane = threadIdx.x % 16, first = x.shape.column(0), apart = 8 << x.shape.shift;
        u32 tops[OCTETS];
        UNROLL for (u32 o = 0; o < OCTETS; o++) {
            const auto& words = y[o].words;
            tops[o] = o < count ? Keys::larger(Keys::larger(words[0], words[1]), Keys::larger(words[2], words[3])) : 0;
        }
        const u32 low = Keys::larger(__byte_perm(tops[0], tops[1], 0x5410), __byte_perm(tops[0], tops[1], 0x7632));
        const u32 high = Keys::larger(__byte_perm(tops[2], tops[3], 0x5410), __byte_perm(tops[2], tops[3], 0x7632));
        u32 top = Keys::with_lane(lane & 2 ? high : low, lane & 2 ? low : high, 2);
        UNROLL for (int step = 1; step < 16; step *= 2) if (step != 2) top = Keys::with_lane(top, top, step);
        const Scale scale = Keys::scale_of(top >> lane % 2 * 16);
        const u32 column = first - 8 * lane + lane * apart;
        if (lane < OCTETS && row < x.shape.rows && column < x.shape.columns)
            x.scales[u64(column / BLOCK) * u32(x.shape.rows) + row] = scale.value;
        u8* to = x.bytes + u64(row) * u32(x.pitch) + first;
        UNROLL for (u32 o = 0; o < OCTETS; o++) {
            const float inverse = __shfl_sync(ALL_LANES, scale.inverse, o, 4);
            float values[8];
            UNROLL for (int i = 0; i < 8; i++) values[i] = y[o][i] * inverse;
            const uint2 bytes = {pack_fp8<e4m3>(values), pack_fp8<e4m3>(values + 4)};
            if (o < count) *reinterpret_cast<uint2*>(to + o * apart) = bytes;
        }
    }
};

// y again, with the same bits, as FP8 tiles for a weight's gradient. It is a pass of quantize.cuh over the stream.
template <class S, class T> struct Renormalize {
    struct Arguments : QuantizeArguments {
        Gamma weight;
        const float* rstd;
    };

    static INLINE void run(const Arguments& x) {
        const Place at = Place::of(x.source, blockIdx.x);
        const float kept_rstd = at.kept < at.live_rows ? x.rstd[at.kept_row] : 0;
        const Patch<S> stream = at.read<S>(at.kept_row);
        float gamma[8] = {};
        if (at.first_column + at.column < x.source.columns) x.weight.read(at.first_column + at.column, gamma);
        Patch<T> y;
        UNROLL for (int row = 0; row < 8; row++) {
            const float rstd = from_keeper(kept_rstd, row);
            const auto value = [&](int i) { return gamma[i] * (stream.at(row, i) * rstd); };
            UNROLL for (int j = 0; j < 4; j++) y.words[row][j] = pack<T>(value(2 * j), value(2 * j + 1));
        }
        const Quantize<T, NONE, PER_TILE, false, false, e4m3> pass{at, x};
        pass.write_columns(y.template quantize<PER_TILE, true>(y.tile_scale()));
    }
};

// dx = the stream's gradient through the norm, plus that from elsewhere. It is persistent, and each CTA sums the
// weight's gradient over its own rows.
template <class S, class T, int THREADS> struct NormGradient {
    static constexpr int OCTETS = NormRows::OCTETS;
    // The registers cannot hold a third row of fp32 beside the sums.
    static constexpr bool EARLY = sizeof(S) == 2;

    struct Arguments {
        NormRows shape;
        Gamma weight;
        const T* dy;
        const S *stream, *dstream /* or null */;
        const float* rstd;
        S* dx;
        float* partials;  // [CTAs, columns], or null
    };

    static INLINE void run(const Arguments& x) {
        const NormRows& shape = x.shape;
        float sums[OCTETS][8] = {};
        __shared__ Weights weights;
        follow_previous_kernel();
        weights.fill(x);
        const u32 step = gridDim.x * shape.per_cta();
        int turn = 0;
        ROLLED for (u32 first = blockIdx.x * shape.per_cta(); first < shape.rows; first += step) {
            one_row(x, weights, first + shape.row_in_cta(), turn, sums);
            turn ^= 1;
        }
        if (!x.partials) return;
        __shared__ float of_thread[8][THREADS];
        UNROLL for (int o = 0; o < OCTETS; o++) {
            __syncthreads();
            UNROLL for (int i = 0; i < 8; i++) of_thread[i][threadIdx.x] = sums[o][i];
            __syncthreads();
            if (shape.row_in_cta() || shape.column(o) >= shape.columns) continue;
            ROLLED for (int row = 1; row < shape.per_cta(); row++)
                UNROLL for (int i = 0; i < 8; i++) sums[o][i] += of_thread[i][(row << shape.shift) + threadIdx.x];
            Octet<f32>::rounded(sums[o]).write(x.partials + i64(blockIdx.x) * shape.columns + shape.column(o));
        }
    }

    // Each thread's own weights in fp32. Reading them again for each row would wait for L2 eight times.
    struct Weights {
        static constexpr bool HELD = THREADS <= 256;
        float4 halves[HELD ? 2 * OCTETS : 1][THREADS];

        INLINE void fill(const Arguments& x) {
            if constexpr (HELD) UNROLL for (int o = 0; o < OCTETS; o++) {
                float v[8];
                x.weight.read(x.shape.column(o) < x.shape.columns ? x.shape.column(o) : 0, v);
                halves[2 * o][threadIdx.x] = {v[0], v[1], v[2], v[3]};
                halves[2 * o + 1][threadIdx.x] = {v[4], v[5], v[6], v[7]};
            }
        }

        INLINE void read(const Arguments& x, int o, float (&v)[8]) const {
            if constexpr (!HELD) x.weight.read(x.shape.column(o), v);
            else UNROLL for (int i = 0; i < 8; i += 4) {
                const float4 four = halves[2 * o + i / 4][threadIdx.x];
                v[i] = four.x, v[i + 1] = four.y, v[i + 2] = four.z, v[i + 3] = four.w;
            }
        }
    };

    static INLINE void one_row(const Arguments& x, const Weights& weights, u32 row, int turn,
                               float (&sums)[OCTETS][8]) {
        const NormRows& shape = x.shape;
        const u32 first = shape.column(0), apart = 8 << shape.shift, count = shape.octets(row);
        const u64 start = u64(row) * u32(shape.columns) + first;
        const float rstd = count ? x.rstd[row] : 0;
        Octet<T> dy[OCTETS];
        Octet<S> stream[OCTETS], dstream[OCTETS];
        UNROLL for (u32 o = 0; o < OCTETS; o++) {
            if (o >= count) continue;
            dy[o].read(x.dy + start + o * apart);
            stream[o].read(x.stream + start + o * apart);
            if (EARLY && x.dstream) dstream[o].read(x.dstream + start + o * apart);
            if (!EARLY && x.dstream) prefetch_line(x.dstream + start + o * apart);
        }
        float dot = 0, values[8];
        UNROLL for (u32 o = 0; o < OCTETS; o++) {
            if (o >= count) continue;
            weights.read(x, o, values);
            UNROLL for (int i = 0; i < 8; i++) {
                const float term = dy[o][i] * (stream[o][i] * rstd);
                sums[o][i] += term;
                dot = fmaf(term, values[i], dot);
            }
        }
        const float along = shape.mean(dot, turn) * rstd;
        UNROLL for (u32 o = 0; o < OCTETS; o++) {
            if (o >= count) continue;
            if (!EARLY && x.dstream) dstream[o].read(x.dstream + start + o * apart);
            weights.read(x, o, values);
            dy[o].forget(), stream[o].forget();
            UNROLL for (int i = 0; i < 8; i++)
                values[i] = fmaf(fmaf(dy[o][i], values[i], -stream[o][i] * along), rstd, dstream[o][i]);
            Octet<S>::rounded(values).write(x.dx + start + o * apart);
        }
    }
};
