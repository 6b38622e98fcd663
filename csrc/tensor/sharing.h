// Storages that several processes use, as torch.multiprocessing sends them.
#pragma once

#include <c10/core/Storage.h>

#include <string>

namespace softnpu::tensor {

struct Loan {
  std::string handle;  // of the owner's file
  int64_t address;
  int64_t nbytes;
  int64_t slot;  // the borrower writes it once it has let go
};

// The storage is plain, and not empty. Its memory outlives it until every loan is returned.
Loan lend(const c10::Storage& storage);

// Loans of one storage give one storage.
c10::Storage take_loan(const Loan& loan, c10::DeviceIndex device);

// Frees the memory of dead storages whose loans have come back.
void collect_loans();

}  // namespace softnpu::tensor
