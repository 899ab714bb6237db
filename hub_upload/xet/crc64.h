#pragma once

#include <cstdint>
#include <span>

namespace zrun::xet {

// CRC-64/NVME, by which storage checks the body of a xorb.
uint64_t crc64_nvme(std::span<const std::byte> bytes);

}  // namespace zrun::xet
