// Attention's backward pass on Hopper, warp-specialised: a producer warpgroup moves data by TMA, and two
// consumer warpgroups multiply by wgmma.
//
// Each consumer keeps dK and dV for 64 keys. It forms S^T and dP^T, so that P^T and dS^T are left operands in
// its registers. dQ = dS K needs the dS of both consumers, so they compute it in alternate steps. The one
// that computes it falls behind, and the other leads the next step. Thus one multiplies while the other
// exponentiates.
//
// Where head dims are too wide for that, both consumers have the same 64 keys. The first forms P^T, keeps dV,
// and hands P^T over. The second forms dP^T and dS^T, and keeps dK. They share each step's dQ by
// columns, if it is wide too.
#include "attention/backward/producer_sm90.cuh"
#include "common/staging.cuh"
#include "sm90/wgmma.cuh"

// Scales and stores a warp's 16 rows of dK or dV.
template <int COLUMNS>
DEVICE void store_gradient(Accumulator<COLUMNS>& sums, float factor, const Strided& array, int columns,
                           const KeyWork& work, int first_row, Staging& staging) {
  UNROLL
  for (int i = 0; i < COLUMNS / 2; i++) sums.values[i] *= factor;
  LeftOperand<COLUMNS> values;
  values.template narrow_from<T>(sums);
  const int row = first_row + lane_id() / 8, rows = work.keys - row;
  T* const target = array.at<T>(work.sequence, work.k_row + row, work.out_head);
  store_in_chunks(values, staging, [&](int i, int column, uint4 chunk) {
    using Piece = Choose<HALF_CHUNKS, uint2, uint4>;
    Piece* const to = reinterpret_cast<Piece*>(target + 4 * i * array.strides[1] + column);
    UNROLL
    for (int n = 0; n < 16 / PIECE_BYTES; n++) {
      if (4 * i < rows && column + n * CHUNK / 2 < columns)
        __stwb(to + n, reinterpret_cast<const Piece*>(&chunk)[n]);
    }
  });
}

// With SAME_KEYS: passes each thread's weights to the same thread of the second consumer. The first cannot
// overwrite them too soon, because its part of dQ waits for their dS.
class Handover {
  using Weights = Accumulator<SUBTILE_ROWS>;
  Shared& shared;
  float4* own;
  u32 parity = 0;

 public:
  DEVICE Handover(Shared& shared, int warp) : shared(shared), own(shared.weights[warp % 4]) {}

  DEVICE void give(const Weights& s) {
    UNROLL
    for (int i = 0; i < SUBTILE_ROWS / 8; i++)
      own[32 * i + lane_id()] = {s.values[4 * i], s.values[4 * i + 1], s.values[4 * i + 2],
                                 s.values[4 * i + 3]};
    __syncwarp(), shared.weights_filled.arrive();
  }

  DEVICE void take(Weights& s) {
    shared.weights_filled.wait(parity), parity ^= 1;
    UNROLL
    for (int i = 0; i < SUBTILE_ROWS / 8; i++) {
      const float4 x = own[32 * i + lane_id()];
      s.values[4 * i] = x.x, s.values[4 * i + 1] = x.y, s.values[4 * i + 2] = x.z, s.values[4 * i + 3] = x.w;
    }
  }

  // Free between steps.
  DEVICE Staging* room() { return reinterpret_cast<Staging*>(own); }
};

// A consumer's end of the path from dS to the dQ accumulator. Each of its barriers completes once a step.
class QueryGradient {
  static constexpr int M_TILES = TILE_ROWS / 64;
  Shared& shared;
  int warp;
  u32 parity = 0;  // of the step

 public:
  DEVICE QueryGradient(Shared& shared, int warp) : shared(shared), warp(warp) {}

  // The warp's own rows in the first panel of dS, once the last step's dQ has read them.
  DEVICE Staging* await_room() {
    shared.d_scores_emptied.wait(parity ^ 1);
    return reinterpret_cast<Staging*>(&shared.d_scores) + warp % KEY_WARPS;
  }

  DEVICE void store_d_scores(const LeftOperand<SUBTILE_ROWS>& d_scores, int first_column) {
    Staging* const room = await_room();
    UNROLL
    for (int i = 0; i < SUBTILE_ROWS / 16; i++) {
      const int column = first_column + 16 * i;
      store_block(room[column / PANEL * KEY_WARPS], column % PANEL / 16, d_scores.blocks[i]);
    }
  }

  DEVICE void publish_d_scores() { publish_stores(), __syncwarp(), shared.d_scores_filled.arrive(); }

  // Called once dK and dV are done with `stage`. Its first row has `index` in the dQ accumulator.
  // With SAME_KEYS, PART is the consumer's number.
  template <int PART>
  DEVICE void finish_step(const KeyTile& keys, int stage, int index) {
    constexpr int FIRST = PART * D_Q_COLUMNS, STRIDE = D_Q_PARTS * D_Q_COLUMNS;
    shared.queries_read.arrive();
    if (SAME_KEYS ? PART < D_Q_PARTS : parity == warp / 4) {
      shared.d_scores_filled.wait(parity);
      UNROLL
      for (int column = FIRST; column < DIM; column += STRIDE) {
        Accumulator<D_Q_COLUMNS> d_q[M_TILES];
        UNROLL
        for (int m = 0; m < M_TILES; m++)
          issue_left_transposed(d_q[m], shared.d_scores, {0, 64 * m}, keys, column);
        if (column == FIRST) shared.queries_read.wait(parity);
        UNROLL
        for (int m = 0; m < M_TILES; m++) await_product<0>(d_q[m]);
        if (column + STRIDE >= DIM) shared.d_scores_emptied.arrive();
        UNROLL
        for (int m = 0; m < M_TILES; m++)
          store(shared.queries[stage].d_q, d_q[m], {64 * m + warp % 4 * 16, column}, index);
      }
      publish_stores(), __syncwarp(), shared.d_q_filled[stage].arrive();
    }
    parity ^= 1;
  }

 private:
  static DEVICE void store(float* tile, Accumulator<D_Q_COLUMNS>& d_q, Corner at, int index) {
    const int row = at.row + d_q.row(0);
    const u32 own = shared_address(tile + row * SUM_DIM + sum_column(index + row, d_q.first_column()));
    UNROLL
    for (int i = 0; i < D_Q_COLUMNS / 4; i++) {
      const int column = at.column + i / 2 * 8, skip = i % 2 * 8 * SUM_DIM + column / 32 * 32;
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"((own ^ column % 32 * 4) + 4 * skip),
                   "f"(d_q.values[2 * i]), "f"(d_q.values[2 * i + 1])
                   : "memory");
    }
  }
};

enum class Keeps { D_K, D_V, BOTH };

// `warp` counts from the first consumer's first warp.
template <Keeps KEEPS>
DEVICE void run_consumer(const BackwardParams& g, Shared& shared, int warp) {
  constexpr bool D_K = KEEPS != Keeps::D_V, D_V = KEEPS != Keeps::D_K;
  const AttentionParams& p = g.attention;
  const int consumer_row = SAME_KEYS ? 0 : warp / 4 * 64, first_row = consumer_row + warp % 4 * 16;
  Pipeline works(shared.works, shared.work_barriers);
  Pipeline keys(shared.keys, shared.key_barriers);
  Pipeline values(shared.values, shared.value_barriers);
  Pipeline queries(shared.queries, shared.query_barriers);
  QueryGradient d_q(shared, warp);
  Handover handover(shared, warp);
  Accumulator<DIM> d_k;
  Accumulator<VALUE_DIM> d_v;

  // The sub-tile of a step's queries from `first`.
  auto add_subtile = [&](const KeyWork& work, Step step, int first, bool last_step) {
    const QueryInputs& tiles = queries.current().inputs;
    const RowTerms<SUBTILE_ROWS>& terms = shared.terms[queries.index()][first / SUBTILE_ROWS];
    const bool last_subtile = first + SUBTILE_ROWS == TILE_ROWS;
    Accumulator<SUBTILE_ROWS> s, d_p;
    if (D_V) issue_transposed(s, keys.current(), tiles.q, consumer_row, first);
    if (D_K) issue_transposed(d_p, values.current(), tiles.d_out, consumer_row, first);
    const int key = work.first_key + first_row + s.row(0);
    Scores<SUBTILE_ROWS> scores(g, work, {step.query + first, step.head, step.full}, key, key + 8);
    if (LISTED_BLOCKS) scores.count_listings(&shared.listings[queries.index()][first_row + s.row(0)]);
    if (D_V) await_product<D_K ? 1 : 0>(s), scores.compute_weights(s, terms);
    if (!D_K) handover.give(s), d_p.clear();  // of what follows, only the weights are used
    if (!D_V) scores.skip_weights(), handover.take(s);
    if (D_K) await_product<0>(d_p), values.emptied().arrive(1, last_step && last_subtile);
    scores.differentiate(s, d_p, terms, D_K);

    LeftOperand<SUBTILE_ROWS> weights, d_scores;
    if (D_V) weights.narrow_from<T>(s);
    if (D_K) d_scores.narrow_from<T>(d_p), d_q.store_d_scores(d_scores, first);
    if (D_V) issue_add(d_v, weights, tiles.d_out, {first});
    if (D_K && last_subtile) d_q.publish_d_scores();
    if (D_K) issue_add(d_k, d_scores, tiles.q, {first}), await_product<0>(d_k);
    if (D_V) await_product<0>(d_v);
  };

  for (;; works.release()) {
    const KeyWork work = uniform(works.wait());
    if (work.keys == 0) return;
    d_k.clear(), d_v.clear();
    if (work.steps) keys.wait();
    if (work.steps && D_K) values.wait();
    NO_UNROLL
    for (int n = 0; n < work.steps; n++) {
      queries.wait();
      if (HALF_CHUNKS) publish_stores();  // for the loading warp, which does not wait for its copies
      const Step step = shared.step(g, work, n, queries.index());
      UNROLL
      for (int first = 0; first < TILE_ROWS; first += SUBTILE_ROWS)
        add_subtile(work, step, first, n == work.steps - 1);
      d_q.finish_step<D_V ? 0 : 1>(keys.current(), queries.index(), work.row_index(g, step));
      queries.advance();
    }
    if (work.steps) keys.release(), values.advance();

    const KeyWork& done = works.current();  // spares the loop some registers
    const float one = done.bad ? NOT_A_NUMBER : 1;
    Staging& staging = D_K ? *d_q.await_room() : *handover.room();
    if (D_V) store_gradient(d_v, one * p.value_scale, g.d_v, p.value_columns(), done, first_row, staging);
    if (D_K) store_gradient(d_k, one * g.scale, g.d_k, p.key_columns(), done, first_row, staging);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    backward_sm90(const __grid_constant__ HopperBackwardParams params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32 && !HALF_CHUNKS) prefetch_map(params.k_map), prefetch_map(params.v_map);
  if (threadIdx.x == 64 && !HALF_CHUNKS) prefetch_map(params.q_map), prefetch_map(params.d_out_map);
  __syncthreads();
  await_prior_kernel();

  if (warp < 4) {
    shrink_registers_to<40>();
    run_producer(params, shared, warp);
  } else {
    grow_registers_to<232>();
    if constexpr (SAME_KEYS) {
      if (warp < 8) return run_consumer<Keeps::D_V>(params.backward, shared, warp - 4);
    }
    run_consumer<SAME_KEYS ? Keeps::D_K : Keeps::BOTH>(params.backward, shared, warp - 4);
  }
}
