// Two-level accumulation, for eight-bit products.
//
// The float8 tensor cores keep 14 bits of a sum, and float8 weights far below their row's largest round to 0.
// So a work tile's keys are cut into runs, each with a softmax and sums of its own. A thread merges each run
// into a float32 state that it keeps in global memory.
#include "attention/forward/online_softmax.cuh"
#include "attention/forward/quantised.cuh"
#include "attention/shared/work.cuh"
#include "common/staging.cuh"
#include "sm90/pipeline.cuh"

struct Runs {
  void* states;  // float4[block][1 + VALUE_DIM / 8][consumer thread]; null if no work has two runs
  int fewest_tiles, most_tiles;  // of keys in a run: where V is off centre, and elsewhere
};

[[maybe_unused]] constexpr int SAMPLED_KEYS = 64;

// Whether nearly all of a tile's first keys have the same sign in some channel. That channel's sums then
// grow with the number of keys, not with its root, and lose their low bits early. Consumer warpgroup number
// `consumer` calls this as one.
template <class TransposedTile>
DEVICE bool off_centre(const AttentionParams& p, const TransposedTile& values, int consumer) {
  bool found = false;
  UNROLL
  for (int first = 0; first < VALUE_DIM; first += 128) {
    const int channel = min(first + int(threadIdx.x % 128), p.value_columns() - 1);
    const auto bytes = values.template read<SAMPLED_KEYS>(channel, 0);
    u32 signs = 0;
    UNROLL
    for (int i = 0; i < SAMPLED_KEYS / 4; i++)
      signs += reinterpret_cast<const u32*>(bytes.items)[i] >> 7 & 0x01010101;
    found |= abs(int(signs * 0x01010101 >> 24) - SAMPLED_KEYS / 2) >= 18;  // 4.5 deviations
  }
  return any_in_consumer(found, consumer);
}

// Ends a run, in two steps like an epilogue: first its softmax, and then its sums.
class RunEnd {
  static constexpr int THREADS = 2 * TILE_ROWS;
  float4* state;  // the two rows' stats, and then their sums
  int merges;     // with earlier runs
  RowStats rows[2];
  float earlier_factors[2], own_factors[2];
  const Channels* channels = nullptr;

 public:
  DEVICE RunEnd(const AttentionParams& p, const Runs& runs, int merges, const OnlineSoftmax& softmax)
      : state(static_cast<float4*>(runs.states) +
              (blockIdx.x * (1 + VALUE_DIM / 8) * THREADS + threadIdx.x - 128)),
        merges(merges) {
    const RowStats none = OnlineSoftmax().stats(0);
    const float4 earlier = merges ? __ldcg(state) : float4{none.row_max, 0, none.row_max, 0};
    UNROLL
    for (int half = 0; half < 2; half++) {
      const RowStats before = half ? RowStats{earlier.z, earlier.w} : RowStats{earlier.x, earlier.y};
      const RowStats own = softmax.stats(half);
      const float row_max = fmax(before.row_max, own.row_max);
      earlier_factors[half] = pow2((before.row_max - row_max) * p.softmax_scale_log2);
      own_factors[half] = pow2((own.row_max - row_max) * p.softmax_scale_log2) / (1 << WEIGHT_EXPONENT);
      rows[half] = {row_max, before.sum * earlier_factors[half] + own.sum * own_factors[half]};
    }
  }

  // After the last run, these undo what quantise.cu did: first to the scores, and then to V.
  DEVICE void restore_scores(const AttentionParams& p, const QuantisedScales& scales, const Work& work,
                             int first_row) {
    channels = &scales.of_channels(max(work.sequence, 0), work.kv_head);
    UNROLL
    for (int half = 0; half < 2; half++) {
      const Row row(p, work, first_row + Accumulator<8>::row(half));
      rows[half].row_max += row.in<RowScale>(scales.rows, work)->offset;
    }
  }

  DEVICE void restore_values(Accumulator<VALUE_DIM>& sums) const {
    UNROLL
    for (int i = 0; i < sums.PER_ROW; i += 2) {
      auto pair_in = [&](const float* all) {
        return reinterpret_cast<const Vector<float, 2>&>(all[sums.first_column() + sums.column_step(i)]);
      };
      const auto peaks = pair_in(channels->v_peaks), centres = pair_in(channels->v_centres);
      UNROLL
      for (int j = 0; j < 4; j++) {
        float& sum = sums.at(j / 2, i + j % 2);
        sum = rows[j / 2].sum == 0
                  ? 0
                  : fma(sum, peaks[j % 2] * (1 / FLOAT8_MAX), centres[j % 2] * rows[j / 2].sum);
      }
    }
  }

  // Of all the runs so far.
  DEVICE RowStats stats(int half) const { return rows[half]; }

  DEVICE void merge(Accumulator<VALUE_DIM>& sums) const {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; i++) sums.values[i] *= own_factors[i / 2 % 2];
    if (!merges) return;
    UNROLL
    for (int i = 0; i < VALUE_DIM / 8; i++) {
      const float4 earlier = __ldcg(state + (1 + i) * THREADS);
      float* own = sums.values + 4 * i;
      own[0] += earlier.x * earlier_factors[0], own[1] += earlier.y * earlier_factors[0];
      own[2] += earlier.z * earlier_factors[1], own[3] += earlier.w * earlier_factors[1];
    }
  }

  DEVICE void keep_stats() const {
    __stcg(state, {rows[0].row_max, rows[0].sum, rows[1].row_max, rows[1].sum});
  }

  DEVICE void keep(const Accumulator<VALUE_DIM>& sums) const {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 8; i++) {
      const float* own = sums.values + 4 * i;
      __stcg(state + (1 + i) * THREADS, {own[0], own[1], own[2], own[3]});
    }
  }
};

// Takes the place of an epilogue, which only a work tile's last run gets.
template <class Last>
struct RunEpilogue {
  RunEnd run;
  int continues;
  Last last;

  DEVICE void store(const AttentionParams& p, Accumulator<VALUE_DIM>& sums, Staging* staging) const {
    run.merge(sums);
    if (continues) return run.keep(sums);
    if (QUANTISED) run.restore_values(sums);
    last.store(p, sums, staging);
  }
};
