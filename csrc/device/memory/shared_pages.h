// Pages that other processes can map. They lie in a file that has no name, and so ends with the
// last process that holds it. A peer opens it through /proc while its owner lives.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace softnpu::device {

// One process's file. It holds slots of one number each, and each shared page at a position that
// follows from its address. Thread-safe; failures throw std::runtime_error.
class SharedFile {
 public:
  static const std::shared_ptr<SharedFile>& own();
  static std::shared_ptr<SharedFile> open(const std::string& handle);

  SharedFile(int descriptor, std::string handle)
      : descriptor_(descriptor), handle_(std::move(handle)) {}
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  const std::string& handle() const { return handle_; }
  int descriptor() const { return descriptor_; }

  // A slot of the own file that was never used. It holds 0.
  static int64_t new_slot();
  int64_t read(int64_t slot) const;
  void write(int64_t slot, int64_t value) const;

  // Maps the bytes that the owner has shared at `address`, until the pointer is dropped.
  std::shared_ptr<std::byte> map(int64_t address, int64_t nbytes) const;

 private:
  int descriptor_;
  std::string handle_;
};

// Moves the pages under `bytes` into the own file. Their addresses and contents stay, and other
// threads may go on using them. Shared ranges may have a page in common, but no byte.
void share_pages(std::span<std::byte> bytes);

// Makes the range private again, and loses its contents.
void unshare_pages(std::span<std::byte> bytes);

}  // namespace softnpu::device
