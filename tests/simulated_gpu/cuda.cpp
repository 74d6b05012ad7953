// The subset of the CUDA runtime, the driver and NVML that torch and rankrun call.
// Device memory is host memory, and kernels compute nothing.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <map>
#include <memory>
#include <unordered_map>

#include "stream.h"

// Graphs are never freed, so events and executable graphs can keep plain pointers to them.
struct Graph {
  cudaStreamCaptureMode capture_mode;
  std::thread::id capturing_thread;
  int device;
  std::atomic<bool> is_capturing{true}, is_invalidated{false};
  std::vector<Operation> operations;
};

namespace {
using Clock = std::chrono::steady_clock;
constexpr int kMaxDeviceCount = 32;
constexpr int kCyclesPerNanosecond = 2;

struct Event {
  bool has_timing;
  Fence fence;
  Graph* capture_graph = nullptr;
  std::shared_ptr<Clock::time_point> completion_time;
};

// A CUcontext is the address of one of these.
struct PrimaryContext {
  std::atomic<bool> is_used_by_runtime{false};
  std::atomic<int> reference_count{0};
  Stream* default_stream = nullptr;

  bool is_active() const { return is_used_by_runtime || reference_count > 0; }
};

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_memory_size;
  void* stream;
};

struct AssertMessage {
  const char *kernel_substring, *location, *condition;
};

// The first match applies. Line numbers vary between versions of torch.
constexpr AssertMessage kAssertMessages[] = {
    {"nll_loss", "Loss.cu:245: nll_loss_forward_reduce_cuda_kernel_2d", "t >= 0 && t < n_classes"},
    {"indexSelectLarge", "Indexing.cu:1553: indexSelectLargeIndex", "srcIndex < srcSelectDimSize"},
    {"indexSelect", "Indexing.cu:1478: indexSelectSmallIndex", "srcIndex < srcSelectDimSize"},
    {"vectorized_gather", "IndexKernelUtils.cu:16: vectorized_gather_kernel",
     "ind >=0 && ind < ind_dim_size && \"vectorized gather kernel index out of bounds\""},
    {"scatter_gather", "ScatterGatherKernel.cu:163: operator()",
     "idx_dim >= 0 && idx_dim < index_size && \"scatter gather kernel index out of bounds\""},
    {"index_elementwise", "IndexKernel.cu:111: operator()",
     "-sizes[i] <= index && index < sizes[i] && \"index out of bounds\""},
    {"", "TensorCompare.cu:109: _assert_async_cuda_kernel", "input[0] != 0"},
};

// These are never destroyed, because other threads use them while the process exits.
// state_mutex guards them, every Event and Graph::operations. It is never held while waiting.
auto& state_mutex = *new std::mutex;
auto& device_allocations = *new std::map<const char*, size_t>;
auto& pinned_allocations = *new std::map<const char*, size_t>;
auto& kernel_names = *new std::unordered_map<const void*, const char*>;
auto& streams = *new std::vector<Stream*>;
auto& active_captures = *new std::vector<Graph*>;
PrimaryContext contexts[kMaxDeviceCount];
size_t allocated_bytes = 0;
std::atomic<pid_t> initializing_pid{0};

thread_local int current_device = 0;
thread_local bool has_current_context = false;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;
thread_local LaunchConfiguration launch_configuration;

cudaError_t record_error(cudaError_t error) { return error ? last_error = error : error; }
cudaError_t get_sticky_error() { return has_sticky_error ? cudaErrorAssert : cudaSuccess; }
cudaError_t record_sticky_error() { return record_error(get_sticky_error()); }
size_t get_memory_capacity() { return size_t(get_int_variable("SIM_GPU_MIB", 4096)) << 20; }
int get_physical_device_count() { return std::min(get_int_variable("SIM_GPUS", 4), kMaxDeviceCount); }

std::vector<int> parse_visible_devices() {
  std::vector<int> devices;
  const char* cursor = getenv("CUDA_VISIBLE_DEVICES");
  int device_count = get_physical_device_count();
  if (!cursor) for (int index = 0; index < device_count; index++) devices.push_back(index);
  for (char* end; cursor && *cursor; cursor = end + (*end == ',')) {
    int index = strtol(cursor, &end, 10);
    if (end == cursor || index < 0 || index >= device_count) break;
    devices.push_back(index);
  }
  return devices;
}

// As in CUDA, CUDA_VISIBLE_DEVICES is read once.
const std::vector<int>& get_visible_devices() {
  static auto& devices = *new std::vector<int>(parse_visible_devices());
  return devices;
}

bool is_valid_device(int device) { return device >= 0 && device < int(get_visible_devices().size()); }
bool is_initialized() { return initializing_pid == getpid(); }

// Fails in a child process that was forked after initialization.
cudaError_t initialize_driver() {
  if (!initializing_pid) initializing_pid = getpid();
  if (!is_initialized()) return cudaErrorInitializationError;
  return get_visible_devices().empty() ? cudaErrorNoDevice : cudaSuccess;
}

void activate_context() {
  contexts[current_device].is_used_by_runtime = true;
  has_current_context = true;
}

// Handles 0, 1 and 2 are the null, legacy and per-thread default streams.
Stream* get_stream(void* handle) {
  if (uintptr_t(handle) > 2) return static_cast<Stream*>(handle);
  std::lock_guard lock(state_mutex);
  Stream*& stream = contexts[current_device].default_stream;
  if (!stream) stream = streams.emplace_back(new Stream(current_device));
  return stream;
}

Event copy_event(cudaEvent_t event) {
  std::lock_guard lock(state_mutex);
  return *reinterpret_cast<Event*>(event);
}

bool is_within_allocations(const std::map<const char*, size_t>& allocations, const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  std::lock_guard lock(state_mutex);
  auto next = allocations.upper_bound(address);
  return next != allocations.begin() && address < std::prev(next)->first + std::prev(next)->second;
}

cudaError_t invalidate_captures(const std::function<bool(const Graph&)>& is_conflicting) {
  cudaError_t error = cudaSuccess;
  std::lock_guard lock(state_mutex);
  for (Graph* graph : active_captures) {
    if (!is_conflicting(*graph)) continue;
    graph->is_invalidated = true;
    error = cudaErrorStreamCaptureUnsupported;
  }
  return error;
}

// Applies the rules for "potentially unsafe" calls in the documentation of cudaThreadExchangeStreamCaptureMode.
cudaError_t check_unsafe_call() {
  if (has_sticky_error) return cudaErrorAssert;
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return invalidate_captures([](const Graph& graph) {
    if (graph.capturing_thread == std::this_thread::get_id()) return graph.capture_mode != cudaStreamCaptureModeRelaxed;
    return graph.capture_mode == cudaStreamCaptureModeGlobal && thread_capture_mode == cudaStreamCaptureModeGlobal;
  });
}

// Querying or synchronizing a capturing stream is an error in every capture mode.
cudaError_t check_stream_access(const Stream& stream) {
  Graph* graph = stream.capture_graph;
  if (!graph) return check_unsafe_call();
  graph->is_invalidated = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t check_event_access(const Event& event) {
  if (!event.capture_graph) return check_unsafe_call();
  if (event.capture_graph->is_capturing) event.capture_graph->is_invalidated = true;
  return cudaErrorCapturedEvent;
}

cudaError_t query_stream(void* handle) {
  Stream* stream = get_stream(handle);
  if (cudaError_t error = check_stream_access(*stream)) return error;
  return stream->is_idle() ? get_sticky_error() : cudaErrorNotReady;
}

cudaError_t wait_for_stream(Stream* stream) {
  stream->spin_until(stream->issued_count);
  return record_sticky_error();
}

cudaError_t wait_for_device() {
  std::unique_lock lock(state_mutex);
  auto all_streams = streams;
  lock.unlock();
  for (Stream* stream : all_streams) if (stream->device == current_device) wait_for_stream(stream);
  return record_sticky_error();
}

// Runs `operation` now, or appends it to the graph that the stream is capturing.
cudaError_t submit_operation(void* stream_handle, Operation operation) {
  if (has_sticky_error) return record_sticky_error();
  activate_context();
  Stream* stream = get_stream(stream_handle);
  if (Graph* graph = stream->capture_graph) {
    if (graph->is_invalidated) return record_error(cudaErrorStreamCaptureInvalidated);
    std::lock_guard lock(state_mutex);
    graph->operations.push_back(std::move(operation));
  } else {
    operation(*stream);
  }
  return cudaSuccess;
}

Operation make_operation(Task task) {
  return [task = std::move(task)](Stream& stream) { stream.enqueue_task(task); };
}

cudaError_t submit_task(void* stream_handle, Task task) {
  return submit_operation(stream_handle, make_operation(std::move(task)));
}

const char* get_kernel_name(const void* function) {
  std::lock_guard lock(state_mutex);
  auto entry = kernel_names.find(function);
  return entry == kernel_names.end() ? "" : entry->second;
}

// The variables are read at each launch, so that a script can set them while it runs.
bool should_fail_launch(const char* kernel_name) {
  static std::atomic<int> matching_launch_count{0};
  std::string substring = get_string_variable("SIM_ASSERT_KERNEL");
  if (substring.empty() || !strstr(kernel_name, substring.c_str())) return false;
  int rank = get_int_variable("RANK", 0);
  if (get_int_variable("SIM_ASSERT_RANK", rank) != rank) return false;
  return ++matching_launch_count == get_int_variable("SIM_ASSERT_LAUNCH", 1);
}

void trigger_assert(const char* kernel_name) {
  const AssertMessage* message = kAssertMessages;
  while (!strstr(kernel_name, message->kernel_substring)) message++;
  fprintf(stderr, "/pytorch/aten/src/ATen/native/cuda/%s: block: [0,0,0], thread: [0,0,0] Assertion `%s` failed.\n",
          message->location, message->condition);
  has_sticky_error = true;
}

cudaError_t launch_kernel(const void* function, void** arguments, cudaStream_t stream) {
  static const std::chrono::microseconds default_duration(get_int_variable("SIM_KERNEL_US", 0));
  const char* name = get_kernel_name(function);
  std::chrono::nanoseconds duration = default_duration;
  if (strstr(name, "spin_kernel"))  // torch.cuda._sleep(cycles)
    duration = std::chrono::nanoseconds(*static_cast<int64_t*>(arguments[0]) / kCyclesPerNanosecond);
  bool should_fail = should_fail_launch(name);
  return cudaError_t(launch_operation(stream, make_operation([=] {
    std::this_thread::sleep_for(duration);
    if (should_fail) trigger_assert(name);
  })));
}

int return_success() { return 0; }
}  // namespace

int get_physical_device() { return get_visible_devices().at(current_device); }

int launch_operation(void* stream_handle, Operation operation) {
  static const bool is_blocking = get_int_variable("CUDA_LAUNCH_BLOCKING", 0);
  if (cudaError_t error = submit_operation(stream_handle, std::move(operation))) return error;
  Stream* stream = get_stream(stream_handle);
  return is_blocking && !stream->capture_graph ? wait_for_stream(stream) : cudaSuccess;
}

extern "C" {
// Kernels

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  std::lock_guard lock(state_mutex);
  kernel_names[function] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory_size, void* stream) {
  launch_configuration = {grid, block, shared_memory_size, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory_size, void** stream) {
  *grid = launch_configuration.grid;
  *block = launch_configuration.block;
  *shared_memory_size = launch_configuration.shared_memory_size;
  *stream = launch_configuration.stream;
  return cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch_kernel(function, arguments, stream);
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch_kernel(kernel, arguments, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function, void** arguments) {
  return launch_kernel(function, arguments, configuration->stream);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t callback, void* user_data) {
  return submit_task(stream, [=] { callback(user_data); });
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}

// Errors

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, last_error == cudaErrorAssert ? cudaErrorAssert : cudaSuccess);
}
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return error == cudaErrorAssert ? "cudaErrorAssert" : "cudaError"; }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    default: return "unknown error";
  }
}

// Devices

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDeviceCount(int* count) {
  cudaError_t error = initialize_driver();
  *count = error ? 0 : get_visible_devices().size();
  return record_error(error);
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return record_error(initialize_driver());
}
cudaError_t cudaSetDevice(int device) {
  if (cudaError_t error = initialize_driver()) return record_error(error);
  if (!is_valid_device(device)) return record_error(cudaErrorInvalidDevice);
  current_device = device;
  activate_context();
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->major = 8;
  properties->pciBusID = get_visible_devices().at(device);
  properties->totalGlobalMem = get_memory_capacity();
  properties->multiProcessorCount = 8;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 49152;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1024;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* bus_id, int size, int device) {
  snprintf(bus_id, size, "0000:%02x:00.0", get_visible_devices().at(device));
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  activate_context();
  cudaError_t error = invalidate_captures([](const Graph& graph) { return graph.device == current_device; });
  return error ? record_error(error) : wait_for_device();
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) {
  activate_context();
  if (cudaError_t error = check_unsafe_call()) return record_error(error);
  std::lock_guard lock(state_mutex);
  if (allocated_bytes + size > get_memory_capacity()) return record_error(cudaErrorMemoryAllocation);
  // mmap rejects a length of 0.
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return record_error(cudaErrorMemoryAllocation);
  device_allocations[static_cast<char*>(*pointer)] = size;
  allocated_bytes += size;
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  activate_context();
  if (!pointer) return record_sticky_error();
  if (cudaError_t error = check_unsafe_call()) return record_error(error);
  if (cudaError_t error = wait_for_device()) return error;
  std::lock_guard lock(state_mutex);
  size_t size = device_allocations.extract(static_cast<char*>(pointer)).mapped();
  allocated_bytes -= size;
  munmap(pointer, size + 1);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  activate_context();
  std::lock_guard lock(state_mutex);
  *total_bytes = get_memory_capacity();
  *free_bytes = *total_bytes - allocated_bytes;
  return record_sticky_error();
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  *pointer = calloc(1, size + 1);
  std::lock_guard lock(state_mutex);
  pinned_allocations[static_cast<char*>(*pointer)] = size;
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) {
  std::lock_guard lock(state_mutex);
  pinned_allocations.erase(static_cast<char*>(pointer));
  free(pointer);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (is_within_allocations(pinned_allocations, pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t stream) {
  return submit_task(stream, [=] { memset(destination, value, size); });
}
// A copy from pageable memory is staged, and a copy to pageable memory is synchronous.
cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice && !is_within_allocations(pinned_allocations, source)) {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(source), size);
    return submit_task(stream, [=] { memcpy(destination, staged->data(), size); });
  }
  if (cudaError_t error = submit_task(stream, [=] { memmove(destination, source, size); })) return error;
  bool is_synchronous = kind == cudaMemcpyDeviceToHost && !is_within_allocations(pinned_allocations, destination);
  return is_synchronous && !get_stream(stream)->capture_graph ? wait_for_stream(get_stream(stream)) : cudaSuccess;
}
cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(destination, source, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

// Streams. All are non-blocking: none synchronizes implicitly with the default stream.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least_priority, int* greatest_priority) {
  *least_priority = 0;
  *greatest_priority = -3;
  return cudaSuccess;
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  activate_context();
  std::lock_guard lock(state_mutex);
  *stream = reinterpret_cast<cudaStream_t>(streams.emplace_back(new Stream(current_device)));
  return record_sticky_error();
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) { return record_error(query_stream(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Stream* stream = get_stream(handle);
  cudaError_t error = check_stream_access(*stream);
  return error ? record_error(error) : wait_for_stream(stream);
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = reinterpret_cast<cudaEvent_t>(new Event{.has_timing = !(flags & cudaEventDisableTiming)});
  return record_sticky_error();
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event*>(event);
  return record_sticky_error();
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  if (has_sticky_error) return record_sticky_error();
  Stream* stream = get_stream(stream_handle);
  Event event{.has_timing = copy_event(handle).has_timing, .capture_graph = stream->capture_graph};
  if (!event.capture_graph) {
    if (event.has_timing) {
      event.completion_time = std::make_shared<Clock::time_point>();
      stream->enqueue_task([time = event.completion_time] { *time = Clock::now(); });
    }
    event.fence = {stream, stream->issued_count};
  }
  std::lock_guard lock(state_mutex);
  *reinterpret_cast<Event*>(handle) = event;
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_handle, cudaEvent_t end_handle) {
  Event start = copy_event(start_handle), end = copy_event(end_handle);
  if (!start.completion_time || !end.completion_time) return record_error(cudaErrorInvalidResourceHandle);
  if (!start.fence.is_complete() || !end.fence.is_complete()) return record_error(cudaErrorNotReady);
  *milliseconds = std::chrono::duration<float, std::milli>(*end.completion_time - *start.completion_time).count();
  return record_sticky_error();
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Event event = copy_event(handle);
  if (cudaError_t error = check_event_access(event)) return record_error(error);
  return record_error(event.fence.is_complete() ? get_sticky_error() : cudaErrorNotReady);
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Event event = copy_event(handle);
  if (cudaError_t error = check_event_access(event)) return record_error(error);
  event.fence.spin_until_complete();
  return record_sticky_error();
}
// Waiting for a captured event adds the stream to that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = copy_event(handle);
  if (event.capture_graph && event.capture_graph->is_capturing) get_stream(stream)->capture_graph = event.capture_graph;
  if (event.fence.is_complete()) return record_sticky_error();
  return submit_task(stream, [fence = event.fence] { fence.block_until_complete(); });
}

// Graphs. A replay runs the operations of all captured streams on one stream, in the order of capture.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Stream* stream = get_stream(handle);
  if (stream->capture_graph) return record_error(cudaErrorIllegalState);
  std::lock_guard lock(state_mutex);
  stream->capture_graph = active_captures.emplace_back(new Graph{mode, std::this_thread::get_id(), stream->device});
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  Graph* graph = get_stream(handle)->capture_graph;
  if (!graph) return record_error(cudaErrorIllegalState);
  std::lock_guard lock(state_mutex);
  graph->is_capturing = false;
  std::erase(active_captures, graph);
  for (Stream* stream : streams) if (stream->capture_graph == graph) stream->capture_graph = nullptr;
  *result = graph->is_invalidated ? nullptr : reinterpret_cast<cudaGraph_t>(graph);
  return *result ? cudaSuccess : record_error(cudaErrorStreamCaptureInvalidated);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* result, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  Graph* graph = get_stream(stream)->capture_graph;
  *status = cudaStreamCaptureStatusNone;
  if (graph) *status = graph->is_invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = uintptr_t(graph);
  if (result) *result = reinterpret_cast<cudaGraph_t>(graph);
  return record_sticky_error();
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}
// Never 0, because cuBLAS calls are not captured, and torch warns about an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* node_count) {
  *node_count = 1;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return cudaError_t(launch_operation(handle, [graph = reinterpret_cast<Graph*>(executable)](Stream& stream) {
    for (const Operation& operation : graph->operations) operation(stream);
  }));
}

// The driver. Each CUresult used here has the same value as the corresponding cudaError_t.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* definition = dlsym(RTLD_DEFAULT, name);
  *function = definition ? definition : reinterpret_cast<void*>(return_success);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
int cuInit(unsigned) { return initialize_driver(); }
int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return is_initialized() ? cudaThreadExchangeStreamCaptureMode(mode) : cudaErrorInitializationError;
}
int cuDeviceGetCount(int* count) {
  if (!is_initialized()) return cudaErrorInitializationError;
  *count = get_visible_devices().size();
  return cudaSuccess;
}
int cuDeviceGet(int* device, int ordinal) {
  if (!is_initialized()) return cudaErrorInitializationError;
  if (!is_valid_device(ordinal)) return cudaErrorInvalidDevice;
  *device = ordinal;
  return cudaSuccess;
}
int cuDevicePrimaryCtxGetState(int ordinal, unsigned* flags, int* is_active) {
  int device;
  if (int error = cuDeviceGet(&device, ordinal)) return error;
  *flags = 0;
  *is_active = contexts[device].is_active();
  return cudaSuccess;
}
int cuDevicePrimaryCtxRetain(PrimaryContext** context, int ordinal) {
  int device;
  if (int error = cuDeviceGet(&device, ordinal)) return error;
  *context = &contexts[device];
  (*context)->reference_count++;
  return cudaSuccess;
}
int cuDevicePrimaryCtxRelease_v2(int ordinal) {
  int device;
  if (int error = cuDeviceGet(&device, ordinal)) return error;
  if (!contexts[device].reference_count) return cudaErrorDeviceUninitialized;
  contexts[device].reference_count--;
  return cudaSuccess;
}
int cuCtxSetCurrent(PrimaryContext* context) {
  if (!is_initialized()) return cudaErrorInitializationError;
  has_current_context = context;
  if (context) current_device = context - contexts;
  return cudaSuccess;
}
int cuCtxGetCurrent(PrimaryContext** context) {
  if (!is_initialized()) return cudaErrorInitializationError;
  *context = has_current_context ? &contexts[current_device] : nullptr;
  return cudaSuccess;
}
int cuStreamQuery(void* stream) {
  if (!is_initialized()) return cudaErrorInitializationError;
  if (!stream && !has_current_context) return cudaErrorDeviceUninitialized;  // CUDA_ERROR_INVALID_CONTEXT
  return query_stream(stream);
}

// NVML

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = get_physical_device_count();
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* process_count, void*) {
  *process_count = 0;
  return 0;
}
}
