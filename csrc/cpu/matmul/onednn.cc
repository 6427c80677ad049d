// oneDNN multiplies one slab at a time, on one thread, and gives raw sums. The scales, the bias and
// the threads stay ours: its own epilogue would be slow, and would round differently.
#include "cpu/matmul/onednn.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <dnnl.hpp>

#include "cpu/matmul/primitive_cache.h"
#include "cpu/matmul/tiles.h"
#include "cpu/prefetch.h"
#include "cpu/scratch.h"

namespace jq::cpu::onednn {
namespace {

using Type = dnnl::memory::data_type;
using Tag = dnnl::memory::format_tag;

// An odd number of cache lines, so that the rows of a slab fall into different cache sets.
constexpr int kSlabDepth = 33 * 64;
constexpr int64_t kCachedBytes = 256 << 10;
using amx::kTileRows;  // oneDNN leaves AMX for fewer rows

// oneDNN asks OpenMP how many threads to use, both when it plans and when it runs.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(saved_); }

 private:
  int saved_ = omp_get_max_threads();
};

const dnnl::engine& processor() {
  static const dnnl::engine& engine = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

dnnl::matmul::primitive_desc plan(Form form, int rows, int depth) {
  const auto with = [&](Type a, Type b, Tag panel, Type sums) {
    const OneThread one_thread;
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // lets threads share a primitive
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
    return dnnl::matmul::primitive_desc(processor(), {{rows, depth}, a, Tag::ab},
                                        {{depth, kPanelWidth}, b, panel},
                                        {{rows, kPanelWidth}, sums, Tag::ab}, attributes);
  };
  switch (form) {
    case Form::kInt8: return with(Type::s8, Type::s8, Tag::BA16a64b4a, Type::s32);
    case Form::kUint8: return with(Type::u8, Type::s8, Tag::BA16a64b4a, Type::s32);
    case Form::kBfloat16: return with(Type::bf16, Type::bf16, Tag::BA16a64b2a, Type::f32);
    case Form::kFloat32: return with(Type::f32, Type::f32, Tag::BA16a64b, Type::f32);
    case Form::kInt16Pairs: break;
  }
  no_kernel_for("form of activations");
}

struct Primitive {
  Primitive(Form form, int rows, int depth) : desc(plan(form, rows, depth)) {
    const OneThread one_thread;
    matmul = dnnl::matmul(desc);
  }

  inline static std::atomic<int64_t> made = 0;

  int64_t id = made++;
  dnnl::matmul::primitive_desc desc;
  dnnl::matmul matmul;
};

// For the first slab, and for the last if that is shorter.
using Primitives = std::vector<Primitive>;

Primitives make_primitives(const CacheKey& key) {
  Primitives primitives;
  primitives.emplace_back(key.form, key.rows, key.slab_depth);
  if (const int rest = key.depth % key.slab_depth)
    primitives.emplace_back(key.form, key.rows, rest);
  return primitives;
}

// Never destroyed: a call may outlive the main thread. A fork may catch its mutex locked.
auto* cache = new PrimitiveCache<Primitives>;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { cache = new PrimitiveCache<Primitives>; });

// Runs primitives on one thread, which keeps it: describing the arguments anew is not cheap.
class Runner {
 public:
  void run(const Primitive& primitive, const void* a, const void* b, void* sums, void* workspace) {
    const OneThread one_thread;
    if (id_ != primitive.id) {
      const dnnl::matmul::primitive_desc& desc = primitive.desc;
      arguments_ = {{DNNL_ARG_SRC, {desc.src_desc(), processor(), nullptr}},
                    {DNNL_ARG_WEIGHTS, {desc.weights_desc(), processor(), nullptr}},
                    {DNNL_ARG_DST, {desc.dst_desc(), processor(), nullptr}},
                    {DNNL_ARG_SCRATCHPAD, {desc.scratchpad_desc(), processor(), nullptr}}};
      id_ = primitive.id;
    }
    arguments_[DNNL_ARG_SRC].set_data_handle(const_cast<void*>(a));
    arguments_[DNNL_ARG_WEIGHTS].set_data_handle(const_cast<void*>(b));
    arguments_[DNNL_ARG_DST].set_data_handle(sums);
    if (workspace) arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(workspace);
    primitive.matmul.execute(stream_, arguments_);
    stream_.wait();
  }

 private:
  int64_t id_ = -1;
  dnnl::stream stream_{processor()};
  std::unordered_map<int, dnnl::memory> arguments_;
};

// oneDNN reads with strides, and waits for each line that is not in cache. This reads streams.
void fetch(const std::byte* data, int64_t bytes) {
  constexpr int64_t kPrefetched = 2048;
  const int64_t length = round_up<int64_t>(ceil_div<int64_t>(bytes, kStreams), 64);
  for (int64_t first = 0; first < length; first += 64) {
    for (int64_t i = first; i < bytes; i += length) {
      prefetch(data + i, kPrefetched);
      [[maybe_unused]] const std::byte waited = *static_cast<const volatile std::byte*>(data + i);
    }
  }
}

bool needs_widening(DType weight, Form form) {
  return weight != DType::kInt8 && size_of(weight) < size_of(form);
}

int64_t workspace_bytes(const Primitives& primitives) {
  return std::max(primitives.front().desc.scratchpad_desc().get_size(),
                  primitives.back().desc.scratchpad_desc().get_size());
}

class OneDnnEngine final : public Engine {
 public:
  OneDnnEngine(Blocking b, std::shared_ptr<const Primitives> primitives, DType weight, int threads)
      : Engine(b),
        primitives_(std::move(primitives)),
        widens_(needs_widening(weight, b.form)),
        widened_(widens_ ? b.slab_depth * kPanelWidth * size_of(b.form) : 0, threads),
        sums_(b.stored_rows * kPanelWidth * sizeof(int32_t), threads),
        workspace_(workspace_bytes(*primitives_), threads) {}

  void expect(const std::byte* a, int depth) const override {
    fetch(a, blocking().stored_rows * depth * size_of(blocking().form));
  }

  void multiply(const Slab& slab, bool first, int member) override {
    const Form form = blocking().form;
    if (widens_) {
      kernels().widen(slab, form, widened_.part(member));
    } else {
      fetch(slab.b, slab.depth * kPanelWidth * size_of(form));
    }
    const int which = slab.depth != blocking().slab_depth;
    const bool in_place = first && !slab.factors && form != Form::kUint8;
    int32_t* sums = sums_.part<int32_t>(member);
    thread_local Runner runners[2];
    runners[which].run((*primitives_)[which], slab.a, widens_ ? widened_.part(member) : slab.b,
                       in_place ? slab.totals : sums, workspace_.part(member));
    if (!in_place) {
      // A row of zeros, shifted like the others, has summed exactly what the shift adds.
      const int32_t* excess = sums + (blocking().stored_rows - 1) * kPanelWidth;
      kernels().add_sums(slab, sums, form == Form::kUint8 ? excess : nullptr);
    }
    if (slab.b_dtype == DType::kFp8) kernels().spread_nans(slab);
  }

 private:
  const std::shared_ptr<const Primitives> primitives_;
  const bool widens_;
  const Scratch widened_, sums_, workspace_;
};

// VNNI multiplies unsigned bytes by signed ones.
Form form_for(const MatmulParams& p) {
  if (p.b.dtype == DType::kInt8) return level() == Level::kAmx ? Form::kInt8 : Form::kUint8;
  return fits_bfloat16(p) && level() >= Level::kAvx512Bf16 ? Form::kBfloat16 : Form::kFloat32;
}

// Up to this many rows a product is bound by memory, and oneDNN does not multiply while it
// fetches.
int few_rows(DType weight) {
  if (level() < Level::kAvx512Vnni) return 2;
  return weight == DType::kInt8 ? 32 : 16;
}

Level level_of(dnnl::cpu_isa isa) {
  const auto has = [&](dnnl::cpu_isa part) { return (int(isa) & int(part)) == int(part); };
  if (has(dnnl::cpu_isa::avx512_core_amx)) return Level::kAmx;
  if (has(dnnl::cpu_isa::avx512_core_bf16)) return Level::kAvx512Bf16;
  if (has(dnnl::cpu_isa::avx512_core_vnni)) return Level::kAvx512Vnni;
  return has(dnnl::cpu_isa::avx2_vnni) ? Level::kAvxVnni : Level::kAvx2;
}

}  // namespace

Level start(Level limit) {
  if (limit < Level::kAmx) {
    dnnl::set_max_cpu_isa(limit == Level::kAvxVnni      ? dnnl::cpu_isa::avx2_vnni
                          : limit == Level::kAvx512Vnni ? dnnl::cpu_isa::avx512_core_vnni
                                                        : dnnl::cpu_isa::avx512_core_bf16);
  }
  const Level found = std::min(limit, level_of(dnnl::get_effective_cpu_isa()));
  if (found == Level::kAvx2) return found;
  dnnl::set_primitive_cache_capacity(0);  // or it would keep what our cache drops
  // Its reference code is far slower than the vector kernels.
  const std::string kernel = plan(Form::kUint8, kTileRows, kSlabDepth).impl_info_str();
  return kernel.starts_with("ref") ? Level::kAvx2 : found;
}

std::string version() {
  return std::to_string(dnnl::version()->major) + "." + std::to_string(dnnl::version()->minor);
}

std::unique_ptr<Engine> make_engine(const MatmulParams& p, int threads) {
  const Form form = form_for(p);
  if (level() < (p.b.dtype == DType::kInt8 ? Level::kAvxVnni : Level::kAvx512Vnni)) return nullptr;
  if (p.k == 0 || p.m <= few_rows(p.b.dtype)) return nullptr;

  const int64_t depth = round_up<int64_t>(p.k, kPanelDepthMultiple);
  const int slab_depth = std::min<int64_t>(depth, p.block_scaled ? kScaleBlock : kSlabDepth);
  const int rows = rows_per_block(p, threads, size_of(form) == 1 ? 256 : 128, kTileRows);
  const bool tiles = level() == Level::kAmx && form != Form::kFloat32;
  const int stored_rows = tiles ? round_up(rows, kTileRows) : rows + (form == Form::kUint8);
  // Activations too many to stay in cache are fetched once for several panels.
  const int64_t tasks = ceil_div<int64_t>(p.m, rows) * ceil_div<int64_t>(p.n, kPanelWidth);
  const bool stay_in_cache = rows * depth * size_of(form) <= kCachedBytes;
  const int panels = stay_in_cache ? 1 : std::clamp<int64_t>(tasks / threads, 1, 4);
  const CacheKey key = {form, depth, slab_depth, stored_rows};
  return std::make_unique<OneDnnEngine>(
      Blocking{form, slab_depth, rows, stored_rows, panels},
      cache->get(key, p.cache_size, [&] { return make_primitives(key); }), p.b.dtype, threads);
}

int64_t cached() { return cache->size(); }

}  // namespace jq::cpu::onednn
