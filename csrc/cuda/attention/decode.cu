// Attention from one token. A warp takes tiles of 16 positions straight from global memory into
// mma fragments, for up to 8 queries that share them. Warps, and then the blocks of a cluster,
// merge their softmaxes in a fixed order.
#include <algorithm>

#include "cuda/attention/fragments.cuh"
#include "cuda/attention/partial.cuh"
#include "cuda/attention/rotate.cuh"
#include "cuda/cluster.cuh"

namespace jq::cuda {
namespace {

using namespace attention;

constexpr int kWarps = 8, kQueries = 8, kTile = 16;
constexpr int kLows = 0x5410, kHighs = 0x7632;  // pick a half from each of two words
constexpr int kTilesBeforeSplit = 3 * kWarps;   // merging across a cluster costs about as much

// The grid is (cache groups x `splits`, runs of 8 queries).
template <class T, int kDim>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    decode_attention_kernel(const DecodeAttentionParams p, const int splits,
                            const Release release) {
  constexpr int kQuads = kDim / 4;
  static_assert(kQueries * kQuads <= kWarps * kWarpSize);
  __shared__ uint4 rotated[kQueries + 1][kDim / 8];  // the queries, and the new key
  __shared__ float4 warp_sums[kWarps][kQueries][kQuads + 1];
  __shared__ float2 warp_softmax[kWarps][kQueries];

  const int warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  const int group = blockIdx.x / splits, split = blockIdx.x % splits;
  const int sequence = group / p.kv_heads, kv_head = group % p.kv_heads;
  const int sharing = p.heads / p.kv_heads;
  const int first_head = kv_head * sharing + blockIdx.y * kQueries;
  const int queries = min(kQueries, sharing - int(blockIdx.y) * kQueries);
  const T* qkv =
      static_cast<const T*>(p.qkv) + int64_t(sequence) * (p.heads + 2 * p.kv_heads) * kDim;
  const T* new_key = qkv + (p.heads + kv_head) * kDim;
  const T* new_value = new_key + p.kv_heads * kDim;
  T* keys = static_cast<T*>(p.keys) + int64_t(group) * p.capacity * kDim;
  T* values = static_cast<T*>(p.values) + int64_t(group) * p.capacity * kDim;

  begin_kernel(release);
  const int last = int(p.position.read());

  // In mma's terms, a lane has the keys of columns g, and the values of rows 2t and 2t + 1, for
  // each half of the tile. The order of a head's columns in the fragments is free.
  Row<kDim, 4> k[2];
  Row<kDim, 8> v[4];
  const auto load_keys = [&](int start) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int at = start + 8 * i + g;
      k[i].load(at < last ? keys + int64_t(at) * kDim : new_key, t);
    }
  };
  const auto load_values = [&](int start) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = start + i / 2 * 8 + 2 * t + i % 2;
      v[i].load(at < last ? values + int64_t(at) * kDim : new_value, g);
    }
  };
  const int stride = kWarps * splits * kTile;
  int start = max(last + 1 - p.window, 0) + (warp * splits + split) * kTile;
  if (start <= last) load_keys(start), load_values(start);

  for (int row = warp; row <= queries; row += kWarps) {
    const bool is_key = row == queries;
    rotate<T, kDim>(p, is_key ? new_key : qkv + (first_head + row) * kDim,
                    is_key ? p.k_norm : p.q_norm, rotated[row]);
  }
  __syncthreads();
  if (split == 0 && blockIdx.y == 0 && warp == kWarps - 1 && threadIdx.x % kWarpSize < kDim / 8) {
    const int run = threadIdx.x % kWarpSize;
    reinterpret_cast<uint4*>(keys + int64_t(last) * kDim)[run] = rotated[queries][run];
    reinterpret_cast<uint4*>(values + int64_t(last) * kDim)[run] =
        reinterpret_cast<const uint4*>(new_value)[run];
  }

  const float scale = 1.4426950408889634f * rsqrtf(float(kDim));
  float top = kNoScore, total = 0, sums[kDim / 16][4] = {};
  for (; start <= last; start += stride) {
    const bool has_next = start + stride <= last;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (start + 8 * i + g == last) k[i].load(rotated[queries], t);
    }
    __syncwarp();
    float scores[2][4] = {};  // of query g; rows past the 8th are unused
#pragma unroll
    for (int run = 0; run < kDim / 32; ++run) {
      const uint4 q = rotated[min(g, queries - 1)][4 * run + t];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t (&key)[4] = k[i].pairs[run];
        multiply<T>(scores[i], {q.x, 0, q.y, 0}, {key[0], key[1]});
        multiply<T>(scores[i], {q.z, 0, q.w, 0}, {key[2], key[3]});
      }
    }
    if (has_next) load_keys(start + stride);

    const float old_top = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& score = scores[i / 2][i % 2];
      score = start + i / 2 * 8 + 2 * t + i % 2 <= last ? score * scale : kNoScore;
      top = fmaxf(top, score);
    }
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
    const float decay = exp2f(old_top - top);
    total *= decay;
    uint32_t weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float low = exp2f(scores[i][0] - top), high = exp2f(scores[i][1] - top);
      total += low + high;
      weights[i] = round_pair<T>(low, high);
    }
    // The values are the left operand, so that no sum is wasted. A lane has queries 2t and 2t + 1.
    const float decays[2] = {__shfl_sync(kAllLanes, decay, 8 * t),
                             __shfl_sync(kAllLanes, decay, 8 * t + 4)};
#pragma unroll
    for (int j = 0; j < kDim / 16; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] *= decays[i % 2];
      const auto column = [&](int row, int pick) {
        return __byte_perm(v[row].pairs[j / 4][j % 4], v[row + 1].pairs[j / 4][j % 4], pick);
      };
      multiply<T>(sums[j],
                  {column(0, kLows), column(0, kHighs), column(2, kLows), column(2, kHighs)},
                  {weights[0], weights[1]});
    }
    if (has_next) load_values(start + stride);
  }

  total += __shfl_xor_sync(kAllLanes, total, 1);
  total += __shfl_xor_sync(kAllLanes, total, 2);
  if (t == 0) warp_softmax[warp][g] = make_float2(top, total);
#pragma unroll
  for (int j = 0; j < kDim / 16; j += 2) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      warp_sums[warp][2 * t + i][j / 4 * 16 + 2 * g + j / 2 % 2] =
          make_float4(sums[j][i], sums[j][2 + i], sums[j + 1][i], sums[j + 1][2 + i]);
    }
  }
  __syncthreads();

  const int query = threadIdx.x / kQuads, quad = threadIdx.x % kQuads;
  Partial all = {};
  if (query < queries) {
    all = merge<kWarps>([&](int i) {
      return Partial{warp_sums[i][query][quad], warp_softmax[i][query].x, warp_softmax[i][query].y};
    });
  }
#if __CUDA_ARCH__ >= 900
  if (splits > 1) {
    __shared__ Partial of_block[kQueries * kQuads];
    if (query < queries) of_block[threadIdx.x] = all;
    share_with_cluster();
    if (split == 0 && query < queries) {
      all = merge<kMaxCluster>([&](int i) {
        return i < splits ? in_block(of_block[threadIdx.x], i) : Partial{{0, 0, 0, 0}, kNoScore, 0};
      });
    }
    meet_cluster();
  }
#endif
  if (split == 0 && query < queries) {
    const float factor = 1 / all.total;
    T* out = static_cast<T*>(p.out) + (int64_t(sequence) * p.heads + first_head + query) * kDim;
    reinterpret_cast<uint2*>(out)[quad] =
        make_uint2(round_pair<T>(all.sums.x * factor, all.sums.y * factor),
                   round_pair<T>(all.sums.z * factor, all.sums.w * factor));
  }
}

}  // namespace

template <>
Status CudaBackend::run(const DecodeAttentionParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const int groups = p.batch * p.kv_heads, runs = ceil_div(p.heads / p.kv_heads, kQueries);
  const int64_t room = 2 * queue.device.multiprocessors / (int64_t(groups) * runs);
  const int wanted = ceil_div(p.window, kTile * kTilesBeforeSplit);
  const int most = queue.device.hopper() ? std::min(wanted, kMaxCluster) : 1;
  const int splits = int(std::clamp<int64_t>(room, 1, most));
  const Grid grid = {int64_t(groups) * splits, kWarps * kWarpSize, 0, splits, unsigned(runs)};
  const auto with_type = [&]<class T>(T) {
    const auto kernel =
        p.head_dim == 128 ? &decode_attention_kernel<T, 128> : &decode_attention_kernel<T, 64>;
    return launch(kernel, grid, queue, p, splits, queue.release);
  };
  return p.dtype == DType::kFloat16 ? with_type(half{}) : with_type(bfloat16{});
}

}  // namespace jq::cuda
