// With few rows in a group, a GEMM is bound by reading its weights. This loader reads them once, in BF16, and the
// mainloop quantises each tile of them where it lies. A stage holds A and one such tile, so each pass has its own.
#pragma once
#include "weights.cuh"

// `Base` has two passes, for the room. The tile has PASSES.
template <class Base, int PASSES_> struct StagedWeights : Base {
    static constexpr int PASSES = PASSES_, COLUMNS = PASSES * BLOCK, SMALL_BYTES = Base::SMALL_BYTES + Meeting::BYTES;
    static_assert(Base::B_BYTES == Weights::TILE_BYTES && Base::SCALES == BY_PASS);

    struct Arguments : Base::Arguments {
        Weights weights;
    };

    INLINE const Weights& weights() const { return static_cast<const Arguments&>(this->x).weights; }
    INLINE Meeting meeting() const { return {this->small + Base::SMALL_BYTES}; }
    INLINE void init(u32 math_warps) const { Base::init(math_warps), meeting().init(math_warps); }

    // The cluster's CTAs free their stages together, so a pass that has no work still takes one.
    INLINE bool works(const Tile& tile, int pass) const {
        return pass < this->passes(tile) && !(tile.flags & Tile::IDLE);
    }

    INLINE void load_operands(const Tile& tile) {
        const Weights& w = weights();
        const int box_rows = this->x.a.box_rows, halves = tile.rows > box_rows ? 2 : 1;
        auto a = Cursor<e4m3>::start(this->x.a, tile);
        ROLLED for (int k = 0; k < tile.k_blocks; k++, a.advance())
            UNROLL for (int pass = 0; pass < PASSES; pass++, this->ring.advance()) {
                this->ring.wait_empty();
                if (!elected()) continue;
                const u32 full = this->ring.full();
                if (works(tile, pass)) {
                    const int line = tile.column + pass * w.pass_lines;
                    w.load(this->stage() + Base::A_BYTES, tile.group, line, k + pass * w.pass_blocks, full);
                    ROLLED for (int row = 0; row < halves * box_rows; row += box_rows)
                        this->template fetch<false, false, BLOCK / 2>(row, a, tile.a_row + row, 0);
                }
                barrier_expect(full, works(tile, pass) ? halves * box_rows * BLOCK + Weights::TILE_BYTES : 0);
            }
        __syncwarp();
    }

    INLINE void load_scales(const Tile& tile) {
        const int lane = threadIdx.x % 32;
        ROLLED for (int step = 0; step < tile.k_blocks * PASSES; step++, this->ring.advance()) {
            this->ring.wait_empty();
            UNROLL for (int i = 0; i < 4; i++) {
                const float* first = this->x.a.scales_of(tile, tile.a_row + min(lane + 32 * i, tile.rows - 1));
                copy_word(this->a_scale(lane) + 4 * 32 * i, first + step / PASSES * this->x.a.scale_k_stride);
            }
            arrive_after_words(this->ring.full());
        }
    }

    // All math warps. Leaves the stage as the plain loader's first pass would be, and returns the tile's scale.
    INLINE float quantize() const {
        const u32 at = this->stage() + Base::A_BYTES, t = threadIdx.x;
        Meeting warps = meeting();
        Patch<bf16> patch = weights().read(at);
        warps.bring(patch);
        const Scale scale = warps.scale();
        const Lines lines = weights().convert(patch, scale);
        UNROLL for (u32 i = 0; i < 8; i++) {
            const float2 bytes = {__uint_as_float(lines.bytes[i].x), __uint_as_float(lines.bytes[i].y)};
            store_shared((at + t / 16 * 8 * 128 + t % 16 * 8) ^ i * (128 + 16), bytes);
        }
        fence_for_boxes();
        warps.arrive();
        warps.wait();
        return scale.value;
    }
};

// Nothing overlaps here, for want of registers, but a stage takes less time than memory needs to fill it.
template <class Base, int PASSES> struct Mainloop<StagedWeights<Base, PASSES>, false> {
    StagedWeights<Base, PASSES>& loader;
    int warpgroup, row;

    INLINE void run(float* total, const Tile& tile, bool has_rows) {
        ROLLED for (int k = 0; k < tile.k_blocks; k++)
            UNROLL for (int pass = 0; pass < PASSES; pass++, loader.ring.advance()) {
                loader.ring.wait_full();
                const float scale = loader.works(tile, pass) ? loader.quantize() : 0;
                if (has_rows && loader.works(tile, pass)) {
                    float scratch[BLOCK / 2];
                    const float2 rows = load_shared<float2>(loader.a_scale(row));
                    const Reduction<Base, 1> one{loader, warpgroup, row, total + pass * BLOCK / 2, scratch};
                    const typename Reduction<Base, 1>::Step step{loader, {{rows.x * scale, rows.y * scale}}};
                    one.start(step, 0);
                    one.finish(step, 0);
                } else {
                    __syncwarp();
                    loader.release();
                }
                __syncwarp();
            }
    }
};
