// NCCL for the processes of one machine, which exchange messages through files.
// As over NVLink, a peer's exit is not detected: only ncclCommAbort interrupts a wait.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <sstream>

#include "stream.h"

namespace {
enum Result { kSuccess = 0, kUnhandledCudaError = 1, kSystemError = 2, kInvalidUsage = 5 };
enum Reduction { kSum, kProduct, kMax, kMin, kAverage };
enum DataType { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64 };
constexpr size_t kElementSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

struct UniqueId {
  char name[128];
};
using Payloads = std::vector<std::string>;  // Indexed by rank.

// Named messages in a directory that the ranks of a communicator share. A futex signals each change.
class Mailbox {
 public:
  // Throws std::system_error if `directory` is not writable.
  explicit Mailbox(const std::filesystem::path& directory) : directory(directory) {
    std::filesystem::create_directories(directory);
    int descriptor = open((directory / "futex").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    void* mapping = MAP_FAILED;
    if (descriptor >= 0 && ftruncate(descriptor, sizeof *change_count_) == 0)
      mapping = mmap(nullptr, sizeof *change_count_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    int error = errno;
    close(descriptor);
    if (mapping == MAP_FAILED) throw std::system_error(error, std::generic_category(), directory / "futex");
    change_count_ = static_cast<std::atomic<uint32_t>*>(mapping);
  }

  const std::filesystem::path directory;

  void write_message(const std::string& name, const std::string& payload) {
    std::ofstream(directory / (name + ".tmp"), std::ios::binary) << payload;
    rename((directory / (name + ".tmp")).c_str(), (directory / name).c_str());
    notify_waiters();
  }
  std::string read_message(const std::string& name) const {
    return (std::ostringstream() << std::ifstream(directory / name, std::ios::binary).rdbuf()).str();
  }
  void remove_message(const std::string& name) {
    unlink((directory / name).c_str());
    notify_waiters();
  }
  // These return false after abort_waits.
  bool wait_for_message(const std::string& name) { return wait_for_existence(name, true); }
  bool wait_for_removal(const std::string& name) { return wait_for_existence(name, false); }
  void abort_waits() {
    is_aborted_ = true;
    notify_waiters();
  }

 private:
  void notify_waiters() {
    ++*change_count_;
    syscall(SYS_futex, change_count_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
  bool wait_for_existence(const std::string& name, bool should_exist) {
    for (;;) {
      uint32_t observed_count = *change_count_;
      if (is_aborted_) return false;
      if ((access((directory / name).c_str(), F_OK) == 0) == should_exist) return true;
      syscall(SYS_futex, change_count_, FUTEX_WAIT, observed_count, nullptr, nullptr, 0);
    }
  }

  std::atomic<uint32_t>* change_count_;
  std::atomic<bool> is_aborted_{false};
};

// NCCL's proxy thread, which polls without sleeping while an operation is pending.
// It inherits the name of the thread that created the communicator, unless NCCL_SET_THREAD_NAME is set.
class ProxyThread {
 public:
  void start() {
    std::thread thread([this] { poll_until_stopped(); });
    if (get_int_variable("NCCL_SET_THREAD_NAME", 0)) {
      char name[16];
      snprintf(name, sizeof name, "NCCL Progress%2d", get_physical_device());
      pthread_setname_np(thread.native_handle(), name);
    }
    thread.detach();
  }
  void stop() {
    std::lock_guard lock(mutex_);
    is_stopped_ = true;
    state_changed_.notify_all();
  }
  // The operation is pending until the last copy of the returned token is destroyed.
  std::shared_ptr<void> begin_operation() {
    std::lock_guard lock(mutex_);
    pending_count_++;
    state_changed_.notify_all();
    return std::shared_ptr<void>(nullptr, [this](void*) { pending_count_--; });
  }

 private:
  void poll_until_stopped() {
    while (!is_stopped_) {
      while (pending_count_ && !is_stopped_) sched_yield();
      std::unique_lock lock(mutex_);
      state_changed_.wait(lock, [this] { return pending_count_ || is_stopped_; });
    }
  }

  std::mutex mutex_;
  std::condition_variable state_changed_;
  std::atomic<int> pending_count_{0};
  std::atomic<bool> is_stopped_{false};
};

// Never freed, because queued tasks and captured graphs may outlive ncclCommDestroy.
struct Communicator {
  Mailbox mailbox;
  const int rank, size;
  ProxyThread proxy;
  Fence last_operation;
  uint64_t collective_count = 0, split_count = 0;
  std::map<std::string, uint64_t> transfer_counts;  // Keyed by endpoint.
  std::set<std::string> connected_endpoints;
  std::string previous_message;

  // Returns every rank's payload, or an empty vector after an abort.
  Payloads gather_payloads(const std::string& prefix, const std::string& payload) {
    Payloads payloads;
    mailbox.write_message(prefix + std::to_string(rank), payload);
    for (int peer = 0; peer < size; peer++) {
      if (!mailbox.wait_for_message(prefix + std::to_string(peer))) return {};
      payloads.push_back(mailbox.read_message(prefix + std::to_string(peer)));
    }
    return payloads;
  }
};

struct Transfer {
  Communicator* communicator;
  bool is_send;
  int peer;
  void* buffer;
  size_t size;
  void* stream;
  std::string message_name;

  std::string get_channel() const {
    int source = is_send ? communicator->rank : peer, destination = is_send ? peer : communicator->rank;
    return std::to_string(source) + "-to-" + std::to_string(destination) + ".";
  }
  std::string get_local_endpoint() const { return get_channel() + (is_send ? "sender" : "receiver"); }
  std::string get_remote_endpoint() const { return get_channel() + (is_send ? "receiver" : "sender"); }
};

auto& last_error_message = *new std::string;
thread_local int group_depth = 0;
thread_local std::vector<Transfer> grouped_transfers;

// Blocks until every rank has called it.
Result create_communicator(Communicator** result, const std::filesystem::path& directory, int size, int rank) {
  std::this_thread::sleep_for(std::chrono::milliseconds(get_int_variable("SIM_COMM_INIT_MS", 0)));
  try {
    *result = new Communicator{Mailbox(directory), rank, size};
  } catch (const std::system_error& error) {
    last_error_message = error.what();
    return kSystemError;
  }
  std::string device_id = std::to_string(get_physical_device()) + " " + get_string_variable("NCCL_HOSTID");
  Payloads device_ids = (*result)->gather_payloads("device.", device_id);
  for (int peer = 0; peer < int(device_ids.size()); peer++) {
    if (peer == rank || device_ids[peer] != device_id) continue;
    last_error_message = "Duplicate GPU detected : rank " + std::to_string(rank) + " and rank " + std::to_string(peer) +
                         " both on CUDA device " + std::to_string(1000 * (get_physical_device() + 1));
    return kInvalidUsage;
  }
  (*result)->proxy.start();
  return kSuccess;
}

// Enqueues `task` after the earlier operations of `communicators`, whichever streams those are on.
void enqueue_in_order(Stream& stream, const std::set<Communicator*>& communicators, Task task) {
  std::vector<Fence> dependencies;
  std::vector<std::shared_ptr<void>> pending_tokens;
  for (Communicator* communicator : communicators) {
    dependencies.push_back(communicator->last_operation);
    if (communicator->size > 1) pending_tokens.push_back(communicator->proxy.begin_operation());
  }
  uint64_t task_number = stream.enqueue_task([dependencies, tokens = std::move(pending_tokens), task] {
    for (const Fence& dependency : dependencies) dependency.block_until_complete();
    task();
  });
  for (Communicator* communicator : communicators) communicator->last_operation = {&stream, task_number};
}

// The message name includes `kind` and `input_size`, so ranks that disagree on either never complete.
// A null `input` contributes an empty payload.
Result launch_collective(Communicator* communicator, void* stream_handle, const std::string& kind, const void* input,
                         size_t input_size, std::function<void(const Payloads&)> write_output) {
  int error = launch_operation(stream_handle, [=](Stream& stream) {
    std::string prefix =
        std::to_string(communicator->collective_count++) + "." + kind + "." + std::to_string(input_size) + ".";
    enqueue_in_order(stream, {communicator}, [=] {
      std::string payload = input ? std::string(static_cast<const char*>(input), input_size) : "";
      Payloads payloads = communicator->gather_payloads(prefix, payload);
      if (payloads.empty()) return;
      write_output(payloads);
      // Every rank has started this collective, so every rank has read the previous one's messages.
      auto obsolete = std::exchange(communicator->previous_message, prefix + std::to_string(communicator->rank));
      if (!obsolete.empty()) communicator->mailbox.remove_message(obsolete);
    });
  });
  return error ? kUnhandledCudaError : kSuccess;
}

template <class T>
T apply_reduction(int reduction, T left, T right) {
  switch (reduction) {
    case kProduct: return left * right;
    case kMax: return std::max(left, right);
    case kMin: return std::min(left, right);
    default: return left + right;
  }
}

template <class T>
void reduce_elements(void* output, const Payloads& payloads, size_t offset, size_t count, int reduction) {
  for (size_t index = 0; index < count; index++) {
    auto get_element = [&](size_t rank) { return reinterpret_cast<const T*>(payloads[rank].data())[offset + index]; };
    T result = get_element(0);
    for (size_t rank = 1; rank < payloads.size(); rank++) result = apply_reduction(reduction, result, get_element(rank));
    static_cast<T*>(output)[index] = reduction == kAverage ? result / T(payloads.size()) : result;
  }
}

// For floating-point types narrower than 32 bits, the result is rank 0's input.
void reduce_payloads(void* output, const Payloads& payloads, size_t offset, size_t count, int type, int reduction) {
  switch (type) {
    case kInt8: return reduce_elements<int8_t>(output, payloads, offset, count, reduction);
    case kUint8: return reduce_elements<uint8_t>(output, payloads, offset, count, reduction);
    case kInt32: case kUint32: return reduce_elements<int32_t>(output, payloads, offset, count, reduction);
    case kInt64: case kUint64: return reduce_elements<int64_t>(output, payloads, offset, count, reduction);
    case kFloat32: return reduce_elements<float>(output, payloads, offset, count, reduction);
    case kFloat64: return reduce_elements<double>(output, payloads, offset, count, reduction);
    default: memcpy(output, payloads[0].data() + offset * kElementSizes[type], count * kElementSizes[type]);
  }
}

void concatenate_payloads(void* output, const Payloads& payloads, size_t offset, size_t size) {
  for (size_t rank = 0; rank < payloads.size(); rank++)
    payloads[rank].copy(static_cast<char*>(output) + rank * size, size, offset);
}

// The first transfer in each direction between two ranks blocks the host until the peer makes the matching call.
void connect_peers(const std::vector<Transfer>& transfers) {
  std::vector<Transfer> first_transfers;
  for (const Transfer& transfer : transfers) {
    if (!transfer.communicator->connected_endpoints.insert(transfer.get_local_endpoint()).second) continue;
    transfer.communicator->mailbox.write_message(transfer.get_local_endpoint(), "");
    first_transfers.push_back(transfer);
  }
  for (const Transfer& transfer : first_transfers)
    transfer.communicator->mailbox.wait_for_message(transfer.get_remote_endpoint());
}

// The transfers of a group progress concurrently, so every send is posted before any wait.
void execute_transfers(const std::vector<Transfer>& transfers) {
  for (const Transfer& transfer : transfers) {
    if (!transfer.is_send) continue;
    std::string payload(static_cast<char*>(transfer.buffer), transfer.size);
    transfer.communicator->mailbox.write_message(transfer.message_name, payload);
  }
  for (const Transfer& transfer : transfers) {
    Mailbox& mailbox = transfer.communicator->mailbox;
    if (transfer.is_send || !mailbox.wait_for_message(transfer.message_name)) continue;
    mailbox.read_message(transfer.message_name).copy(static_cast<char*>(transfer.buffer), transfer.size);
    mailbox.remove_message(transfer.message_name);
  }
  for (const Transfer& transfer : transfers)
    if (transfer.is_send) transfer.communicator->mailbox.wait_for_removal(transfer.message_name);
}

Result launch_grouped_transfers() {
  auto transfers = std::exchange(grouped_transfers, {});
  if (transfers.empty()) return kSuccess;
  connect_peers(transfers);
  int error = launch_operation(transfers[0].stream, [transfers](Stream& stream) mutable {
    std::set<Communicator*> communicators;
    for (Transfer& transfer : transfers) {
      uint64_t sequence_number = transfer.communicator->transfer_counts[transfer.get_local_endpoint()]++;
      transfer.message_name = transfer.get_channel() + std::to_string(sequence_number);
      communicators.insert(transfer.communicator);
    }
    enqueue_in_order(stream, communicators, [transfers] { execute_transfers(transfers); });
  });
  return error ? kUnhandledCudaError : kSuccess;
}

Result add_transfer(Transfer transfer) {
  grouped_transfers.push_back(std::move(transfer));
  return group_depth ? kSuccess : launch_grouped_transfers();
}
}  // namespace

extern "C" {
// Version and errors

Result ncclGetVersion(int* version) {
  *version = 22809;
  return kSuccess;
}
const char* ncclGetLastError(Communicator*) { return last_error_message.c_str(); }
const char* ncclGetErrorString(int error) {
  switch (error) {
    case kSuccess: return "no error";
    case kUnhandledCudaError: return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
    case kSystemError: return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
    default: return "invalid usage (run with NCCL_DEBUG=WARN for details)";
  }
}
Result ncclCommGetAsyncError(Communicator*, Result* error) {
  *error = kSuccess;
  return kSuccess;
}

// Communicators

Result ncclGetUniqueId(UniqueId* id) {
  std::random_device generate_random;
  *id = {};
  snprintf(id->name, sizeof id->name, "%08x%08x", generate_random(), generate_random());
  return kSuccess;
}
Result ncclCommInitRankConfig(Communicator** result, int size, UniqueId id, int rank, void*) {
  std::string default_directory = get_string_variable("TMPDIR", "/tmp") + "/simulated-nccl";
  std::filesystem::path scratch_directory = get_string_variable("SIM_SCRATCH_DIRECTORY", default_directory.c_str());
  return create_communicator(result, scratch_directory / id.name, size, rank);
}
Result ncclCommInitRank(Communicator** result, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}
Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** result, void*) {
  std::string prefix = "split" + std::to_string(parent->split_count++) + ".";
  Payloads requests = parent->gather_payloads(prefix, std::to_string(color) + " " + std::to_string(key));
  *result = nullptr;
  if (color < 0 || requests.empty()) return kSuccess;
  int size = 0, rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    int peer_color, peer_key;
    std::istringstream(requests[peer]) >> peer_color >> peer_key;
    if (peer_color != color) continue;
    size++;
    rank += std::pair(peer_key, peer) < std::pair(key, parent->rank);
  }
  return create_communicator(result, parent->mailbox.directory / (prefix + "color" + std::to_string(color)), size, rank);
}
Result ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return kSuccess;
}
Result ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}
Result ncclCommFinalize(Communicator* communicator) {
  communicator->last_operation.spin_until_complete();
  return kSuccess;
}
Result ncclCommAbort(Communicator* communicator) {
  if (!communicator) return kSuccess;
  communicator->mailbox.abort_waits();
  communicator->proxy.stop();
  return kSuccess;
}
Result ncclCommDestroy(Communicator* communicator) {
  if (communicator) ncclCommFinalize(communicator);
  return ncclCommAbort(communicator);
}

// Point-to-point operations

Result ncclGroupStart() {
  group_depth++;
  return kSuccess;
}
Result ncclGroupEnd() { return --group_depth ? kSuccess : launch_grouped_transfers(); }
Result ncclSend(void* input, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return add_transfer({communicator, true, peer, input, count * kElementSizes[type], stream});
}
Result ncclRecv(void* output, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return add_transfer({communicator, false, peer, output, count * kElementSizes[type], stream});
}

// Collectives

Result ncclAllReduce(const void* input, void* output, size_t count, int type, int reduction,
                     Communicator* communicator, void* stream) {
  auto write_output = [=](const Payloads& payloads) { reduce_payloads(output, payloads, 0, count, type, reduction); };
  return launch_collective(communicator, stream, "all_reduce", input, count * kElementSizes[type], write_output);
}
Result ncclReduce(const void* input, void* output, size_t count, int type, int reduction, int root,
                  Communicator* communicator, void* stream) {
  auto write_output = [=](const Payloads& payloads) {
    if (communicator->rank == root) reduce_payloads(output, payloads, 0, count, type, reduction);
  };
  size_t size = count * kElementSizes[type];
  return launch_collective(communicator, stream, "reduce" + std::to_string(root), input, size, write_output);
}
Result ncclReduceScatter(const void* input, void* output, size_t count, int type, int reduction,
                         Communicator* communicator, void* stream) {
  auto write_output = [=](const Payloads& payloads) {
    reduce_payloads(output, payloads, count * communicator->rank, count, type, reduction);
  };
  size_t input_size = count * kElementSizes[type] * communicator->size;
  return launch_collective(communicator, stream, "reduce_scatter", input, input_size, write_output);
}
Result ncclBroadcast(const void* input, void* output, size_t count, int type, int root, Communicator* communicator,
                     void* stream) {
  size_t size = count * kElementSizes[type];
  auto write_output = [=](const Payloads& payloads) { payloads[root].copy(static_cast<char*>(output), size); };
  if (communicator->rank != root) input = nullptr;
  return launch_collective(communicator, stream, "broadcast" + std::to_string(root), input, size, write_output);
}
Result ncclBcast(void* buffer, size_t count, int type, int root, Communicator* communicator, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}
Result ncclAllGather(const void* input, void* output, size_t count, int type, Communicator* communicator, void* stream) {
  size_t size = count * kElementSizes[type];
  auto write_output = [=](const Payloads& payloads) { concatenate_payloads(output, payloads, 0, size); };
  return launch_collective(communicator, stream, "all_gather", input, size, write_output);
}
Result ncclGather(const void* input, void* output, size_t count, int type, int root, Communicator* communicator,
                  void* stream) {
  size_t size = count * kElementSizes[type];
  auto write_output = [=](const Payloads& payloads) {
    if (communicator->rank == root) concatenate_payloads(output, payloads, 0, size);
  };
  return launch_collective(communicator, stream, "gather" + std::to_string(root), input, size, write_output);
}
Result ncclAlltoAll(const void* input, void* output, size_t count, int type, Communicator* communicator, void* stream) {
  size_t size = count * kElementSizes[type];
  auto write_output = [=](const Payloads& payloads) {
    concatenate_payloads(output, payloads, communicator->rank * size, size);
  };
  return launch_collective(communicator, stream, "all_to_all", input, size * communicator->size, write_output);
}
}
