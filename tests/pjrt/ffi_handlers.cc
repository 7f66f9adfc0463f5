// Handlers as users write them, for test_ffi.py.
#include <dlfcn.h>

#include <complex>
#include <cstring>
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using FloatsOut = ffi::ResultBuffer<ffi::F32>;

struct Range {
  int64_t low;
  uint8_t high;
};
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(Range, ffi::StructMember<int64_t>("low"), ffi::StructMember<uint8_t>("high"));

static ffi::Error Polynomial(Floats x, FloatsOut y, ffi::ResultBuffer<ffi::S32> facts, ffi::Span<const float> terms,
                             double scale, bool negates, std::string_view label, Range range) {
  if (terms.size() == 0) return ffi::Error::InvalidArgument("a polynomial needs terms");
  for (size_t i = 0; i < x.element_count(); ++i) {
    float sum = 0;
    for (float term : terms) sum = sum * x.typed_data()[i] + term;
    y->typed_data()[i] = sum * (negates ? -scale : scale);
  }
  int32_t seen[] = {int32_t(label.size()), uint8_t(label.back()), int32_t(range.low), range.high,
                    int32_t(x.dimensions().back())};
  std::memcpy(facts->typed_data(), seen, sizeof seen);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(polynomial, Polynomial,
                              ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Ret<ffi::Buffer<ffi::S32>>()
                                  .Attr<ffi::Span<const float>>("terms").Attr<double>("scale").Attr<bool>("negates")
                                  .Attr<std::string_view>("label").Attr<Range>("range"));

// Adds to each element its place in memory.
static ffi::Error AddPlaces(ffi::Buffer<ffi::C64> x, ffi::ResultBuffer<ffi::C64> y) {
  for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = x.typed_data()[i] + float(i);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(add_places, AddPlaces,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::C64>>()
                                  .Ret<ffi::Buffer<ffi::C64>>());

// Works in place, on another thread.
static ffi::Future Increment(ffi::ThreadPool pool, Floats x, FloatsOut y) {
  ffi::Promise promise;
  ffi::Future future(promise);
  pool.Schedule([promise, from = x.typed_data(), to = y->typed_data()]() mutable {
    if (from != to) return promise.SetError(ffi::Error::Internal("not in place"));
    to[0] += 1;
    promise.SetAvailable();
  });
  return future;
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(increment, Increment, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Ret<Floats>());

struct Counter {
  static ffi::TypeId id;
  int32_t value;
};
ffi::TypeId Counter::id = {};
static auto counter_info = ffi::MakeTypeInfo<Counter>();
extern "C" void* counter_id() { return &Counter::id; }
extern "C" void* counter_type() { return &counter_info; }

static ffi::ErrorOr<std::unique_ptr<Counter>> MakeCounter(int32_t start) {
  return std::make_unique<Counter>(Counter{start});
}
static ffi::Error Count(Counter* counter, ffi::ResultBuffer<ffi::S32> count) {
  *count->typed_data() = counter->value++;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(make_counter, MakeCounter, ffi::Ffi::BindInstantiate().Attr<int32_t>("start"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(count, Count, ffi::Ffi::Bind().Ctx<ffi::State<Counter>>().Ret<ffi::Buffer<ffi::S32>>());

extern "C" {
float recorded = 0;
}
static ffi::Error Record(Floats x) {
  recorded += x.typed_data()[0];
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(record, Record, ffi::Ffi::Bind().Arg<Floats>());

static ffi::Error Ordered(ffi::Token, Floats x, ffi::Result<ffi::Token>, FloatsOut y) {
  y->typed_data()[0] = -x.typed_data()[0];
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(ordered, Ordered,
                              ffi::Ffi::Bind().Arg<ffi::Token>().Arg<Floats>().Ret<ffi::Token>().Ret<Floats>());

// Exchanges an array's halves by way of scratch memory.
template <typename Copy>
static ffi::Error SwapHalves(Copy copy, ffi::ScratchAllocator& scratch, Floats x, FloatsOut y) {
  size_t half = x.size_bytes() / 2;
  auto *from = static_cast<char*>(x.untyped_data()), *to = static_cast<char*>(y->untyped_data());
  std::optional<void*> spare = scratch.Allocate(half, 256);
  if (!spare || uintptr_t(*spare) % 256) return ffi::Error::Internal("no aligned scratch memory");
  bool failed = copy(*spare, from, half) || copy(to, from + half, half) || copy(to + half, *spare, half);
  return failed ? ffi::Error::Internal("a copy failed") : ffi::Error::Success();
}

static ffi::Error SwapOnCpu(ffi::ScratchAllocator scratch, Floats x, FloatsOut y) {
  return SwapHalves([](void* to, void* from, size_t size) { return !std::memcpy(to, from, size); }, scratch, x, y);
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(swap_on_cpu, SwapOnCpu,
                              ffi::Ffi::Bind().Ctx<ffi::ScratchAllocator>().Arg<Floats>().Ret<Floats>());

// It finds the driver when it runs, so that building it needs no CUDA or ROCm.
static ffi::Error SwapOnGpu(void* stream, ffi::ScratchAllocator scratch, Floats x, FloatsOut y) {
  void* cuda = dlopen("libcuda.so.1", RTLD_NOW);
  void* found = cuda ? dlsym(cuda, "cuMemcpyDtoDAsync_v2") : dlsym(dlopen("libamdhip64.so", RTLD_NOW), "hipMemcpyDtoDAsync");
  auto copy = reinterpret_cast<int (*)(void*, void*, size_t, void*)>(found);
  if (!copy) return ffi::Error::Internal("no driver");
  return SwapHalves([=](void* to, void* from, size_t size) { return copy(to, from, size, stream); }, scratch, x, y);
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(swap_on_gpu, SwapOnGpu,
                              ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>()
                                  .Arg<Floats>().Ret<Floats>());
