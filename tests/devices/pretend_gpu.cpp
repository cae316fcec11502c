// A torch device that computes on the CPU and counts what crosses to the host. See pretend_gpu.py.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>

extern "C" {
std::atomic<int64_t> host_bytes{0}, host_waits{0}, launches{0}, held_bytes{0}, peak_bytes{0};
}

namespace {
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
thread_local int computing = 0;  // The fallback's own copies are not the program's.

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    auto* block = static_cast<int64_t*>(c10::alloc_cpu(n + 64));  // with its size in front
    *block = n;
    peak_bytes = std::max<int64_t>(peak_bytes, held_bytes += n);
    return {block + 8, block, &release, c10::Device(kType, 0)};
  }
  static void release(void* block) {
    held_bytes -= *static_cast<int64_t*>(block);
    c10::free_cpu(block);
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} memory;

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
const bool registered = (c10::SetAllocator(kType, &memory), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

template <class T> using Maybe = std::optional<T>;

at::Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>,
                 Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                         Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor on_host(const at::Tensor& t) {
  if (t.is_cpu()) return t;
  auto alias = at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(at::kCPU));
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  if (!computing && to.is_cpu()) host_bytes += to.numel() * from.element_size(), ++host_waits;
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

const at::Tensor& resize(const at::Tensor& t, at::IntArrayRef size, Maybe<at::MemoryFormat>) {
  if (t.sizes() == size) return t;
  auto fresh = empty(size, t.scalar_type(), {}, {}, {}, {});
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  t.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  return t;
}

at::Tensor& set_storage(at::Tensor& t, c10::Storage storage, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == t.device(), "set_: the devices must match");
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return t;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), false);
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  for (const auto& arg : torch::jit::last(stack, op.schema().arguments().size()))
    TORCH_CHECK(!arg.isTensor() || !arg.toTensor().defined() || !arg.toTensor().is_cpu() || !arg.toTensor().dim(),
                name, ": expected all tensors to be on the same device");
  ++launches;
  host_waits += name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal" ||
                name == "aten::masked_select";
  struct Scope { Scope() { ++computing; } ~Scope() { --computing; } } scope;
  at::native::cpu_fallback(op, stack);
}
}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::NoOpDeviceGuardImpl<kType>);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>()); }
