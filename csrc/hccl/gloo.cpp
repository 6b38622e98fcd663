#include "hccl/gloo.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "compat/dispatch.h"

namespace softnpu::hccl {
namespace {

using namespace std::chrono_literals;

// Keeps Gloo's tensors from the caller's profiler and dispatch modes.
struct Unseen {
  at::DisableRecordFunctionGuard from_profiler;
  compat::ExcludedKeys from_modes{c10::python_ks};
};

using Work = c10::intrusive_ptr<c10d::Work>;

std::vector<at::Tensor> borrowed(Bytes bytes) {
  return {at::from_blob(bytes.data(), {std::ssize(bytes)}, c10::kByte)};
}

// A store's own wait holds its lock, and lanes that connect at once would wait for each other.
class PolledStore final : public c10d::PrefixStore {
 public:
  PolledStore(const Network::Mesh& mesh, c10::intrusive_ptr<c10d::Store> store,
              const std::atomic<bool>& cancelled)
      : PrefixStore(mesh.key, std::move(store)), limit_(mesh.timeout), cancelled_(cancelled) {}

  std::vector<uint8_t> get(const std::string& key) override {
    wait({key});
    return PrefixStore::get(key);
  }

  void wait(const std::vector<std::string>& keys) override { wait(keys, limit_); }

  void wait(const std::vector<std::string>& keys, const Duration& timeout) override {
    const auto deadline = Clock::now() + std::min(timeout, limit_);
    for (Duration pause = 1ms; !check(keys); pause = std::min(2 * pause, 20ms)) {
      TORCH_CHECK(!cancelled_ && Clock::now() < deadline, "a rank did not finish connecting");
      std::this_thread::sleep_for(pause);
    }
  }

  bool hasExtendedApi() const override { return false; }

 private:
  Duration limit_;
  const std::atomic<bool>& cancelled_;
};

// Wakes a wait at every tick. Gloo's own timeout cannot, since it closes the connections. After
// abort(), wait() returns false and may be called again.
class Alarm {
 public:
  void set(c10d::Work* awaited) {
    const std::lock_guard lock(mutex_);
    awaited_ = awaited;
  }

 private:
  void ring(const std::stop_token& stop) {
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    while (!never.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
      if (awaited_ != nullptr) {
        awaited_->abort();
      }
    }
  }

  std::mutex mutex_;
  c10d::Work* awaited_ = nullptr;
  std::jthread thread_{[this](const std::stop_token& stop) { ring(stop); }};
};

// Note [Lifelines]: when a connection closes, Gloo fails the messages that have not begun. One
// that is half way waits out its timeout, and so do Gloo's own collectives, which are not used for
// that reason. A lifeline is a receive that never begins, and so shows whether the peer is there.
class GlooWire final : public Wire {
 public:
  explicit GlooWire(c10::intrusive_ptr<c10d::Backend> gloo)
      : gloo_(std::move(gloo)), lifelines_(gloo_->getSize()) {
    for (int peer = 0; peer < gloo_->getSize(); ++peer) {
      if (peer != gloo_->getRank()) {
        lifelines_[peer] = post(&c10d::Backend::recv, {&unused_, 1}, peer, /*tag=*/0);
      }
    }
  }

  std::unique_ptr<Message> send(Bytes bytes, int peer, int tag) override {
    return std::make_unique<Posted>(*this, post(&c10d::Backend::send, bytes, peer, tag), peer);
  }

  std::unique_ptr<Message> receive(Bytes bytes, int peer, int tag) override {
    return std::make_unique<Posted>(*this, post(&c10d::Backend::recv, bytes, peer, tag), peer);
  }

 private:
  class Posted final : public Message {
   public:
    Posted(GlooWire& wire, Work work, int peer)
        : wire_(wire), work_(std::move(work)), peer_(peer) {}

    void wait(Duration timeout, c10::function_ref<void()> check) override {
      const Clock::time_point deadline = Clock::now() + timeout;
      while (!wire_.wait_a_tick(*work_, left_until(deadline))) {
        check();
        if (wire_.has_lost(peer_)) {
          TORCH_CHECK(has_ended(), "Connection closed by peer");
          return;
        }
      }
    }

   private:
    // A peer may leave as soon as its own end is done. The first try can meet a stale abort().
    bool has_ended() {
      try {
        return work_->wait(1ms) || work_->wait(1ms);
      } catch (const std::exception&) {
        return false;
      }
    }

    GlooWire& wire_;
    Work work_;
    int peer_;
  };

  Work post(decltype(&c10d::Backend::send) start, Bytes bytes, int peer, int tag) {
    const Unseen unseen;
    std::vector<at::Tensor> tensors = borrowed(bytes);
    return (*gloo_.*start)(tensors, peer, tag);
  }

  bool wait_a_tick(c10d::Work& work, Duration timeout) {
    alarm_.set(&work);
    const auto over = c10::make_scope_exit([this] { alarm_.set(nullptr); });
    return work.wait(timeout);
  }

  bool has_lost(int peer) {
    try {
      lifelines_[peer]->abort();
      return lifelines_[peer]->wait(kTick);
    } catch (const std::exception&) {
      return true;
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::byte unused_{};
  std::vector<Work> lifelines_;
  Alarm alarm_;
};

class GlooNetwork final : public Network {
 public:
  GlooNetwork(c10::intrusive_ptr<c10d::Store> store, MakeGloo make)
      : store_(std::move(store)), make_(std::move(make)) {}

  void renew(int rank) override { generation_ = store_->add(c10::str("generations/", rank), 1); }

  int64_t generation() const override { return generation_; }

  void publish(const std::string& key, const std::string& text) override { store_->set(key, text); }

  std::optional<std::string> look_up(const std::string& key) override {
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

  std::unique_ptr<Wire> connect(const Mesh& mesh, const std::atomic<bool>& cancelled) override {
    return std::make_unique<GlooWire>(
        make_(c10::make_intrusive<PolledStore>(mesh, store_, cancelled), mesh));
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  MakeGloo make_;
  std::atomic<int64_t> generation_ = 0;
};

}  // namespace

std::shared_ptr<Network> gloo_network(c10::intrusive_ptr<c10d::Store> store, MakeGloo make) {
  TORCH_CHECK_TYPE(store != nullptr, "ProcessGroupHCCL: store must be a Store, but got None");
  return std::make_shared<GlooNetwork>(std::move(store), std::move(make));
}

}  // namespace softnpu::hccl
