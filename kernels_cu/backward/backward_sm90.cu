// Attention's backward pass on Hopper: one warpgroup moves data by TMA, and two teams multiply by wgmma.
//
// Each team keeps dK and dV for 64 keys. It forms S^T and dP^T, so that P^T and dS^T are left operands in its
// registers. dQ = dS K needs the dS of both, so the teams take it in alternate steps. The one that has it
// falls behind, and the other leads the next step: thus one of them multiplies while the other exponentiates.
#include "backward/movers_sm90.cuh"
#include "hopper/wgmma.cuh"

// Scales and stores a warp's 16 rows of dK or dV, turning them into whole 16-byte chunks on the way.
template <int COLUMNS>
DEVICE void store_rows(Accumulator<COLUMNS>& sums, float factor, const Strided& array, int columns,
                       const KeyWork& work, int first_row, Staging& staging) {
  UNROLL
  for (int i = 0; i < COLUMNS / 2; i++) sums.values[i] *= factor;
  LeftOperand<COLUMNS> values;
  values.template narrow_from<T>(sums);
  const int chunk = lane_id() % 8, own_row = lane_id() / 8, rows = work.keys - first_row - own_row;
  T* const target =
      array.at<T>(work.sequence, work.k_row + first_row + own_row, work.out_head) + chunk * CHUNK;
  UNROLL
  for (int first = 0; first < COLUMNS; first += PANEL) {
    UNROLL
    for (int step = 0; step < 4 && first + 16 * step < COLUMNS; step++) {
      store_block(staging, step, values.blocks[first / 16 + step]);
    }
    __syncwarp();
    uint4 chunks[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      chunks[i] = reinterpret_cast<const uint4&>(staging.bytes[swizzled(4 * i + own_row, chunk)]);
    }
    __syncwarp();
    UNROLL
    for (int i = 0; i < 4; i++) {
      if (4 * i < rows && first + chunk * CHUNK < columns)
        __stwb(reinterpret_cast<uint4*>(target + 4 * i * array.strides[1] + first), chunks[i]);
    }
  }
}

// A team's end of the path from dS to the sums of dQ. All its barriers complete once a step.
class QueryGradient {
  static constexpr int SLABS = TILE_ROWS / 64;
  Shared& shared;
  int warp;
  u32 parity = 0;  // of the step, and so the team that has its dQ

 public:
  DEVICE QueryGradient(Shared& shared, int warp) : shared(shared), warp(warp) {}

  DEVICE void await_room() { shared.d_scores_emptied.wait(parity ^ 1); }

  DEVICE void share(const LeftOperand<TILE_ROWS>& d_scores) {
    UNROLL
    for (int step = 0; step < TILE_ROWS / 16; step++) {
      Staging* panel = reinterpret_cast<Staging*>(&shared.d_scores) + step / 4 * (KEYS / 16);
      store_block(panel[warp], step % 4, d_scores.blocks[step]);
    }
  }
  DEVICE void publish() {
    publish_stores();
    __syncwarp();
    shared.d_scores_filled.arrive();
  }

  // `index` is that of the step's first row in the sums.
  DEVICE void finish_step(const BackwardParams& g, const KeyWork& work, Step step, const KeyTile& keys) {
    if (parity == warp / 4) {
      Accumulator<DIM> d_q[SLABS];
      shared.d_scores_filled.wait(parity);
      UNROLL
      for (int slab = 0; slab < SLABS; slab++) issue_left_transposed(d_q[slab], shared.d_scores, slab, keys);
      const i64 index = work.row_index(g, step);
      const int rows = work.q_len - step.query;
      if (!DIRECT) shared.d_q_emptied.wait(parity ^ 1);
      UNROLL
      for (int slab = 0; slab < SLABS; slab++) await_product<0>(d_q[slab]);
      shared.d_scores_emptied.arrive();
      UNROLL
      for (int slab = 0; slab < SLABS; slab++) {
        if (DIRECT) {
          add_directly(d_q[slab], 64 * slab + warp % 4 * 16, g.rows.sum_row(index), index, rows);
        } else {
          stage(d_q[slab], 64 * slab + warp % 4 * 16, index);
        }
      }
      if (!DIRECT) {
        publish_stores();
        __syncwarp();
        shared.d_q_filled[warp / 4].arrive();
      }
    }
    parity ^= 1;
  }

 private:
  DEVICE void stage(Accumulator<DIM>& d_q, int first_row, int index) {
    const int row = first_row + d_q.row(0);
    const u32 own =
        shared_address(shared.d_q) + 4 * (row * SUM_DIM + sum_column(index + row, d_q.first_column()));
    UNROLL
    for (int i = 0; i < DIM / 4; i++) {
      const int column = i / 2 * 8, skip = i % 2 * 8 * SUM_DIM + column / 32 * 32;
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"((own ^ column % 32 * 4) + 4 * skip),
                   "f"(d_q.values[2 * i]), "f"(d_q.values[2 * i + 1])
                   : "memory");
    }
  }
  // Timing only: the layout is the registers'.
  DEVICE void add_directly(Accumulator<DIM>& d_q, int first_row, float* sums, int index, int rows) {
    float* own = sums + first_row * SUM_DIM + lane_id() * 4;
    UNROLL
    for (int i = 0; i < DIM / 8; i++) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own + 128 * i),
                   "f"(d_q.values[4 * i]), "f"(d_q.values[4 * i + 1]), "f"(d_q.values[4 * i + 2]),
                   "f"(d_q.values[4 * i + 3])
                   : "memory");
    }
  }
};

// `warp` counts from the first team's first.
DEVICE void multiply(const BackwardParams& g, Shared& shared, int warp) {
  const AttentionParams& p = g.attention;
  const int team_row = warp / 4 * 64, first_row = 16 * warp;
  Pipeline works(shared.works, shared.work_handoff);
  Pipeline keys(shared.keys, shared.key_handoff);
  Pipeline values(shared.values, shared.value_handoff);
  Pipeline queries(shared.queries, shared.query_handoff);
  QueryGradient d_q(shared, warp);

  for (;; works.release()) {
    const KeyWork& work = works.wait();
    if (uniform(work.keys) == 0) return;
    const int steps = uniform(work.steps);
    Accumulator<DIM> d_k;
    Accumulator<VALUE_DIM> d_v;
    d_k.clear(), d_v.clear();
    if (steps) keys.wait(), values.wait();
    LeftOperand<DIM> k_registers;
    LeftOperand<VALUE_DIM> v_registers;
    if constexpr (IN_REGISTERS) {
      UNROLL
      for (int i = 0; i < DIM / 16; i++)
        k_registers.blocks[i] = load_block<Role::LEFT>(keys.current(), first_row, i);
      UNROLL
      for (int i = 0; i < VALUE_DIM / 16; i++)
        v_registers.blocks[i] = load_block<Role::LEFT>(values.current(), first_row, i);
    }

#pragma unroll 1
    for (int n = 0; n < steps; n++) {
      Accumulator<TILE_ROWS> s, d_p;
      LeftOperand<TILE_ROWS> weights, d_scores;
      const QueryTiles& tiles = queries.wait();
      const RowTerms<TILE_ROWS>& terms = shared.terms[queries.index()];
      if constexpr (IN_REGISTERS) {
        issue_transposed(s, k_registers, tiles.q);
        issue_transposed(d_p, v_registers, tiles.d_out);
      } else {
        issue_transposed(s, keys.current(), tiles.q, team_row);
        issue_transposed(d_p, values.current(), tiles.d_out, team_row);
      }
      const Step step = work.step(g, n);
      const int key = work.first_key + first_row + s.row(0);
      Scores<TILE_ROWS> scores(g, work, step, key, key + 8);
      await_product<1>(s);
      scores.weigh(s, terms);
      if (EARLY) {
        weights.narrow_from<T>(s);
        issue_add(d_v, weights, tiles.d_out);
      }
      d_q.await_room();
      await_product<EARLY>(d_p);
      values.emptied().arrive(1, n == steps - 1);
      scores.differentiate(s, d_p, terms);
      if (!EARLY) weights.narrow_from<T>(s);
      d_scores.narrow_from<T>(d_p);
      d_q.share(d_scores);
      if (PUBLISH == 0) d_q.publish();
      if (!EARLY) issue_add(d_v, weights, tiles.d_out);
      if (PUBLISH == 1) d_q.publish();
      issue_add(d_k, d_scores, tiles.q);
      if (PUBLISH == 2) d_q.publish();
      await_product<0>(d_k), pin(d_v);
      queries.release();
      d_q.finish_step(g, work, step, keys.current());
    }
    if (steps) keys.release(), values.advance();

    const float one = work.bad ? NOT_A_NUMBER : 1;
    store_rows(d_v, one * p.value_scale, g.d_v, p.value_columns(), work, first_row, shared.staging[warp]);
    store_rows(d_k, one * g.scale, g.d_k, p.key_columns(), work, first_row, shared.staging[warp]);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(128 * (TEAMS + 1), 1)
    backward_sm90(const __grid_constant__ HopperBackwardParams params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32) prefetch_map(params.k_map), prefetch_map(params.v_map);
  if (threadIdx.x == 64) prefetch_map(params.q_map), prefetch_map(params.d_out_map);
  __syncthreads();
  await_prior_kernel();

  if (warp < 4) {
    shrink_registers_to<40>();
    move_data(params, shared, warp);
  } else {
    grow_registers_to<232>();
    multiply(params.backward, shared, warp - 4);
  }
}
