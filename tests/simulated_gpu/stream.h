// Streams, and the part of cuda.cpp that nccl.cpp uses.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

inline int get_int_variable(const char* name, int default_value) {
  const char* value = getenv(name);
  return value ? atoi(value) : default_value;
}

inline std::string get_string_variable(const char* name, const char* default_value = "") {
  const char* value = getenv(name);
  return value ? value : default_value;
}

// Set by a device-side assert and never cleared. Queued tasks are then discarded and host waits return.
inline std::atomic<bool> has_sticky_error{false};

struct Graph;
using Task = std::function<void()>;

// A FIFO queue of tasks, with a worker thread that represents the GPU. Tasks are numbered from 1.
class Stream {
 public:
  explicit Stream(int device) : device(device) {}

  const int device;
  std::atomic<uint64_t> issued_count{0}, completed_count{0};
  std::atomic<Graph*> capture_graph{nullptr};

  bool is_idle() const { return completed_count == issued_count; }

  // For host threads, which busy-wait under CUDA's default scheduling policy.
  void spin_until(uint64_t task_number) const {
    while (completed_count < task_number && !has_sticky_error) sched_yield();
  }

  // For the worker threads of other streams, which must use no CPU time.
  void block_until(uint64_t task_number) {
    std::unique_lock lock(mutex_);
    state_changed_.wait(lock, [&] { return completed_count >= task_number; });
  }

  // Returns the task's number. Like a kernel launch, blocks while the queue is full.
  uint64_t enqueue_task(Task task) {
    if (issued_count > kQueueCapacity) spin_until(issued_count - kQueueCapacity);
    std::lock_guard lock(mutex_);
    if (issued_count == 0) std::thread([this] { run_tasks(); }).detach();
    tasks_.push_back(std::move(task));
    state_changed_.notify_all();
    return ++issued_count;
  }

 private:
  static constexpr uint64_t kQueueCapacity = 1024;

  void run_tasks() {
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);
    pthread_setname_np(pthread_self(), "simulated-gpu");
    for (std::unique_lock lock(mutex_);;) {
      state_changed_.wait(lock, [&] { return !tasks_.empty(); });
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (!has_sticky_error) task();
      task = nullptr;  // Release the captured objects before the completion is visible.
      lock.lock();
      completed_count++;
      state_changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable state_changed_;
  std::deque<Task> tasks_;
};

// Completes when the task with this number does. The default value is already complete.
struct Fence {
  Stream* stream = nullptr;
  uint64_t task_number = 0;

  bool is_complete() const { return !stream || stream->completed_count >= task_number; }
  void spin_until_complete() const { if (stream) stream->spin_until(task_number); }
  void block_until_complete() const { if (stream) stream->block_until(task_number); }
};

// Enqueues tasks on a stream. It is called once for an eager launch, or at each replay of the graph that captured it.
using Operation = std::function<void(Stream&)>;

// Returns a cudaError_t. Synchronous if CUDA_LAUNCH_BLOCKING is set.
int launch_operation(void* stream_handle, Operation operation);
int get_physical_device();
