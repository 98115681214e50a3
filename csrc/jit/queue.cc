#include "jit/queue.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "jit/compiler.h"
#include "runtime/background.h"
#include "runtime/code_cache.h"

namespace jco {
namespace {

using Seconds = std::chrono::duration<double>;

struct Job {
  const Attributes kernel;
  const int architecture;
  const std::string key;
  std::atomic<double> seconds = 0;  // That it may run. Zero abandons it.
  bool is_over = false, was_stopped = false;
};

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Job>> waiting;
  std::map<std::string, std::shared_ptr<Job>> unfinished;
  size_t workers = 0;
};

Queue& queue = *new Queue;

// Says whether it was stopped.
bool Run(const Job& job) {
  const auto start = std::chrono::steady_clock::now();
  const auto stops = [&] {
    return std::chrono::steady_clock::now() - start >= Seconds(job.seconds);
  };
  try {
    if (stops()) return true;
    KernelCode(job.kernel, job.architecture, stops);
    return false;
  } catch (const Failure&) {
    return stops();
  }
}

void Work() {
  std::unique_lock lock(queue.mutex);
  while (!queue.waiting.empty()) {
    const auto job = queue.waiting.front();
    queue.waiting.pop_front();
    lock.unlock();
    const bool was_stopped = Run(*job);
    lock.lock();
    job->is_over = true, job->was_stopped = was_stopped;
    queue.unfinished.erase(job->key);
    queue.changed.notify_all();
  }
  --queue.workers;
}

// Gives each kernel's job, which it shares with any equal one. Needs the queue's lock.
std::vector<std::shared_ptr<Job>> Add(const std::vector<Attributes>& kernels, int architecture,
                                      double seconds) {
  std::vector<std::shared_ptr<Job>> jobs;
  for (const Attributes& kernel : kernels) {
    std::shared_ptr<Job> job(new Job{kernel, architecture, KernelKey(kernel, architecture)});
    job->is_over = FindCode(job->key).has_value();
    if (!job->is_over) {
      const auto [entry, is_new] = queue.unfinished.emplace(job->key, job);
      if (is_new) queue.waiting.push_back(job);
      if (is_new && queue.workers < UsableCores()) {
        InBackground(Work);
        ++queue.workers;
      }
      job = entry->second;
      job->seconds = std::max<double>(job->seconds, seconds);
    }
    jobs.push_back(job);
  }
  return jobs;
}

}  // namespace

std::vector<bool> CompileKernels(const std::vector<Attributes>& kernels, int architecture,
                                 double seconds) {
  std::unique_lock lock(queue.mutex);
  const auto jobs = Add(kernels, architecture, seconds);
  std::ranges::stable_partition(queue.waiting,
                                [&](const auto& job) { return std::ranges::count(jobs, job) > 0; });
  queue.changed.wait_for(lock, Seconds(seconds),
                         [&] { return std::ranges::all_of(jobs, &Job::is_over); });
  std::vector<bool> done;
  for (const auto& job : jobs) {
    done.push_back(job->is_over && !job->was_stopped);
    job->seconds = 0;
  }
  return done;
}

void CompileKernelsLater(const std::vector<Attributes>& kernels, int architecture, double seconds) {
  std::lock_guard lock(queue.mutex);
  Add(kernels, architecture, seconds);
}

void AbandonKernels() {
  std::lock_guard lock(queue.mutex);
  for (const auto& [key, job] : queue.unfinished) job->seconds = 0;
}

}  // namespace jco
