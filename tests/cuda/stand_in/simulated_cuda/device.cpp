// The devices, streams and memory of the simulated cards. torch takes these only from C++.
//
// An operator runs at once on the CPU, but its stream counts it as unfinished until someone waits
// for it. Another stream that touches its memory before then gets an error, on every run and not
// only on an unlucky one. The host reads garbage from pinned memory until it has waited.
#include <ATen/EmptyTensor.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <map>
#include <set>

using namespace at;
constexpr int DEVICES = 4, STREAMS = 64;  // on each device; as in CUDA, they are used in turn

extern "C" {  // shared with runtime.py
int64_t capacity, allocated[DEVICES], peak[DEVICES];
bool has_context[DEVICES], refuse_syncs;
GeneratorImpl* generator;

int PyGILState_Check();  // Python's own, declared here so that its headers aren't needed
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace {

// ---- Streams ----

using Clock = std::array<uint32_t, DEVICES * STREAMS>;  // how much of each stream's work is over
struct Work { int stream = 0; uint32_t tick = 0; std::string name; };
struct Transfer { Work work; Tensor pinned, values; bool to_host; };

auto& mutex = *new std::recursive_mutex;  // never destroyed, since tensors outlive this library
auto& transfers = *new std::vector<Transfer>;
thread_local auto& finished = *new std::vector<Transfer>;  // freed outside the lock: that may take the GIL
Clock clocks[DEVICES * STREAMS], host_clock;
thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[DEVICES];

int number(const Stream& stream) { return stream.device_index() * STREAMS + stream.id(); }
int current_stream(int device) { return device * STREAMS + current_streams[device]; }
Work launch(int stream, const std::string& name) { return {stream, ++clocks[stream][stream], name}; }

void join(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); i++) clock[i] = std::max(clock[i], other[i]);
}

void require_finished(const Work& earlier, int stream, const std::string& name) {
  bool waited = earlier.tick <= std::max(clocks[stream][earlier.stream], host_clock[earlier.stream]);
  TORCH_CHECK(waited, "Missing wait: ", name, " on stream ", stream, " uses the memory of ",
              earlier.name, " on stream ", earlier.stream, ", which may still be running");
}

// Ends the transfers for which `is_over` holds.
template <typename F> void finish_transfers(F is_over) {
  bool overwritten = false;
  for (auto& each : std::exchange(transfers, {})) {
    bool over = is_over(each);
    (over ? finished : transfers).push_back(each);
    void *pinned = each.pinned.data_ptr(), *values = each.values.data_ptr();
    if (over && each.to_host) memcpy(pinned, values, each.values.nbytes());
    else if (over) overwritten |= memcmp(pinned, values, each.values.nbytes()) != 0;
  }
  TORCH_CHECK(!overwritten, "Missing wait: the host wrote to pinned memory that a copy was reading");
}

void host_waits(const Clock& clock) {
  std::lock_guard lock(mutex);
  join(host_clock, clock);
  finish_transfers([](auto& each) { return each.work.tick <= host_clock[each.work.stream]; });
}

void synchronize(int stream) {
  TORCH_CHECK(!refuse_syncs, "called a synchronizing CUDA operation");
  host_waits(clocks[stream]);
}

// ---- Memory ----

struct Block {
  void* data;
  int64_t size;
  int device, stream;  // -1 for pinned memory
  Work write;
  std::map<int, Work> reads;
  std::set<int> recorded;  // by record_stream
};
auto& pinned_blocks = *new std::set<const void*>;
auto& freed = *new std::map<int, std::vector<Work>>;  // the last uses of each stream's free memory

void release(void* context) {
  std::lock_guard lock(mutex);
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  pinned_blocks.erase(block->data);
  free(block->data);
  if (block->device < 0) return;
  allocated[block->device] -= block->size;
  block->reads.emplace(block->write.stream, block->write);
  for (auto& [stream, work] : block->reads)
    if (stream != block->stream && !block->recorded.count(stream)) freed[block->stream].push_back(work);
}

struct Memory final : Allocator {
  bool pinned;
  explicit Memory(bool pinned) : pinned(pinned) {}
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
  DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    int device = pinned ? -1 : current_device, stream = pinned ? -1 : current_stream(device);
    Device place = pinned ? Device(kCPU) : Device(kCUDA, device);
    if (!size) return DataPtr(nullptr, place);
    if (!pinned) {
      TORCH_CHECK_WITH(OutOfMemoryError, allocated[device] + int64_t(size) <= capacity,
                       "CUDA out of memory. Tried to allocate ", size >> 20, " MiB.");
      // The caching allocator gives a stream its freed memory back at once.
      for (auto& work : std::exchange(freed[stream], {})) require_finished(work, stream, "a new tensor");
      has_context[device] = true;
      peak[device] = std::max(peak[device], allocated[device] += size);
    }
    size_t alignment = pinned ? 4096 : 256;
    void* data = aligned_alloc(alignment, (size / alignment + 1) * alignment);
    memset(data, 0xFF, size);  // NaN
    if (pinned) pinned_blocks.insert(data);
    return DataPtr(data, new Block{data, int64_t(size), device, stream}, release, place);
  }
};
auto &device_memory = *new Memory(false), &pinned_memory = *new Memory(true);

Block* block_of(const Tensor& tensor) { return tensor.storage().data_ptr().cast_context<Block>(release); }

void use(const Tensor& tensor, const Work& work, bool writes) {
  Block* block = block_of(tensor);
  if (!tensor.numel()) return;
  TORCH_CHECK(block, "CUDA error: an illegal memory access in ", work.name, ", whose tensor was freed");
  require_finished(block->write, work.stream, work.name);
  if (writes) {
    for (auto& [_, read] : std::exchange(block->reads, {})) require_finished(read, work.stream, work.name);
    block->write = work;
  } else {
    block->reads[work.stream] = work;
  }
}

// A tensor with the layout of `tensor`, on `storage`.
Tensor laid_over(const Tensor& tensor, Storage storage, DispatchKey key) {
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

Tensor on_host(const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* p) { delete static_cast<Storage*>(p); }, kCPU);
  Storage storage({}, owner->nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  return laid_over(tensor, storage, DispatchKey::CPU);
}

Tensor on_card(const Tensor& host, const Work& work) {
  Storage storage({}, host.storage().nbytes(), &device_memory, true);
  memcpy(storage.mutable_data(), host.storage().data(), storage.nbytes());
  Tensor tensor = laid_over(host, storage, DispatchKey::CUDA);
  use(tensor, work, true);
  return tensor;
}

// ---- Operators ----

template <typename F> IValue map_tensors(const IValue& value, const F& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (value.isDevice()) return Device(kCPU);
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

void draw_on_card(const c10::OperatorHandle& op, Stack* stack) {
  auto* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
  auto swap = [&] {
    auto state = host->get_state();
    host->set_state(*generator->get_state());
    generator->set_state(*state);
  };
  swap();
  auto undo = c10::make_scope_exit(swap);
  op.callBoxed(stack);
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  // gloo's threads take the GIL while they hold its queue.
  void* python = name.starts_with("c10d") && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  auto back_to_python = c10::make_scope_exit([&] { if (python) PyEval_RestoreThread(python); });
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  bool reads_back = op.hasTag(Tag::data_dependent_output) || name == "c10d::barrier";
  reads_back |= op.hasTag(Tag::dynamic_output_shape) && !indexes;
  at::AutoDispatchBelowADInplaceOrView plain;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  std::vector<std::pair<Tensor, Tensor>> given;  // each on the card, and on the host
  c10::OptionalDeviceGuard guard;
  Work work;
  size_t count = schema.arguments().size();
  for (size_t i = 0; i < count; i++) {
    const auto* alias = schema.arguments()[i].alias_info();
    bool writes = (alias && alias->isWrite()) || (i == 0 && name.starts_with("c10d") && name != "c10d::send");
    IValue& argument = torch::jit::peek(*stack, i, count);
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      bool is_index = indexes && i == 1;
      reads_back |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
      bool is_allowed = tensor.is_cuda() ? !work.tick || tensor.get_device() == current_device
                                         : is_index || (!tensor.dim() && !writes);
      TORCH_CHECK(is_allowed, "Expected all tensors to be on the same device, but ", name, " got one on ", tensor.device());
      if (!tensor.is_cuda()) return tensor;
      std::lock_guard lock(mutex);
      if (!work.tick) {
        guard.reset_device(tensor.device());
        work = launch(current_stream(current_device), name);
      }
      use(tensor, work, writes);
      return given.emplace_back(tensor, on_host(tensor)).second;
    });
  }
  if (op.hasTag(Tag::nondeterministic_seeded)) draw_on_card(op, stack);
  else op.callBoxed(stack);

  std::lock_guard lock(mutex);
  if (!work.tick) work = launch(current_stream(current_device), name);
  for (auto& [tensor, host] : given) {  // an `out` may have been resized
    auto* impl = tensor.unsafeGetTensorImpl();
    if (host.storage().data() != tensor.storage().data()) impl->set_storage_keep_dtype(on_card(host, work).storage());
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides())
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  count = schema.returns().size();
  for (size_t i = 0; i < count; i++) {
    IValue& result = torch::jit::peek(*stack, i, count);
    result = map_tensors(result, [&](const Tensor& made) {
      for (auto& [tensor, host] : given) if (made.is_same(host)) return tensor;
      return on_card(made, work);
    });
  }
  if (reads_back) synchronize(work.stream);
}

// For operators that only describe memory, the CPU's kernels serve any device.
void describe(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard guard(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

Tensor& copy_any(Tensor& target, const Tensor& source, bool non_blocking) {
  finished.clear();
  at::AutoDispatchBelowADInplaceOrView plain;
  std::lock_guard lock(mutex);
  Work work = launch(current_stream((source.is_cuda() ? source : target).get_device()), "a copy");
  const Tensor& host = source.is_cuda() ? target : source;
  if (block_of(source) || source.is_cuda()) use(source, work, false);
  if (block_of(target) || target.is_cuda()) use(target, work, true);
  bool is_pinned = host.is_cpu() && block_of(host);
  if (is_pinned) finish_transfers([&](auto& each) { return each.pinned.data_ptr() == host.data_ptr(); });
  on_host(target).copy_(on_host(source));
  if (host.is_cuda()) return target;
  if (non_blocking && is_pinned && host.is_non_overlapping_and_dense()) {
    transfers.push_back({work, on_host(host), on_host(host).clone(), source.is_cuda()});
    if (source.is_cuda()) memset(host.data_ptr(), 0xFF, host.nbytes());
  } else if (!non_blocking || source.is_cuda()) {
    synchronize(work.stream);
  }
  return target;
}

Tensor empty_strided_on(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                        std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_memory, keys, c10::dtype_or_default(dtype));
}

Tensor empty_on(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_memory, keys, c10::dtype_or_default(dtype), format);
}

// torch's own scaled_dot_product_attention asks this which kernel to call. kernels.py answers.
int64_t choose_attention(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& mask,
                         double dropout, bool causal, std::optional<double>, bool grouped) {
  Stack stack{q, k, v, mask, dropout, causal, grouped};
  c10::Dispatcher::singleton().findSchemaOrThrow("simulated_cuda::choose_attention", "").callBoxed(stack);
  return stack[0].toInt();
}

// ---- What torch asks of a kind of device ----

struct Mark { Clock clock; bool was_asked = false; };  // an event

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Device resolved(Device device) { return device.has_index() ? device : Device(kCUDA, current_device); }
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = resolved(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override {
    const char* set = getenv("CUDA_VISIBLE_DEVICES");
    std::string visible = set ? set : "0,1";
    return visible.empty() ? 0 : std::min<int>(DEVICES, std::count(visible.begin(), visible.end(), ',') + 1);
  }
  Stream getStream(Device d) const override { return Stream(Stream::UNSAFE, resolved(d), current_streams[resolved(d).index()]); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, resolved(d)); }
  Stream getNewStream(Device d, int) const override {
    static std::atomic<int> made;
    return Stream(Stream::UNSAFE, resolved(d), 1 + made++ % (STREAMS - 1));
  }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    delete static_cast<Mark*>(std::exchange(*event, new Mark{clocks[number(stream)]}));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Mark*>(event); }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (event) join(clocks[number(stream)], static_cast<Mark*>(event)->clock);
  }
  void synchronizeEvent(void* event) const override { if (event) host_waits(static_cast<Mark*>(event)->clock); }
  bool queryEvent(void* event) const override {  // not yet, when it is first asked
    if (event && !std::exchange(static_cast<Mark*>(event)->was_asked, true)) return false;
    synchronizeEvent(event);
    return true;
  }
  bool queryStream(const Stream& s) const override { return clocks[number(s)][number(s)] <= host_clock[number(s)]; }
  void synchronizeStream(const Stream& stream) const override { synchronize(number(stream)); }
  void synchronizeDevice(DeviceIndex device) const override {
    for (int i = 0; i < STREAMS; i++) host_waits(clocks[(device < 0 ? current_device : device) * STREAMS + i]);
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (Block* block = data.cast_context<Block>(release)) block->recorded.insert(number(stream));
  }
};

}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return deviceCount(); }
  bool isAvailable() const override { return deviceCount(); }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context[device]; }
  // The CPU's kernels do the drawing, and take only its kind of generator.
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(mutex);
    return pinned_blocks.count(data);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

extern "C" int device_count() { return Guard().deviceCount(); }

extern "C" void resize_storage(StorageImpl* storage, int64_t size) {
  c10::DeviceGuard guard(storage->device());
  native::resize_bytes_cpu(storage, size);
}

extern "C" void register_kernels() {
  using torch::CppFunction;
  c10::WarningUtils::WarningHandlerGuard quiet([] {
    struct Quiet : c10::WarningHandler { void process(const c10::Warning&) override {} };
    return new Quiet;  // about replacing c10d's kernels
  }());
  auto library = [](const char* space) { return new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__); };
  auto *aten = library("aten"), *c10d = library("c10d");
  const std::set<std::string> describing{"aten::set_", "aten::resize_", "aten::is_set_to"};
  const std::set<std::string> composite{"aten::convolution", "aten::convolution_backward", "aten::native_group_norm"};
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    bool is_aten = name.getNamespace() == "aten";
    if (!op || !(is_aten || name.getNamespace() == "c10d")) continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !composite.count(name.name)) continue;
    const auto& results = op->schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    auto kernel = is_view || describing.count(name.name) ? CppFunction::makeFromBoxedFunction<describe>()
                                                         : CppFunction::makeFromBoxedFunction<run_on_host>();
    (is_aten ? aten : c10d)->impl(c10::toString(name).c_str(), std::move(kernel));
  }
  aten->impl("empty.memory_format", empty_on);
  aten->impl("empty_strided", empty_strided_on);
  aten->impl("copy_", copy_any);
  aten->impl("record_stream", [](Tensor& tensor, Stream stream) { Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream); });
  native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  c10::SetAllocator(kCUDA, &device_memory);
}
