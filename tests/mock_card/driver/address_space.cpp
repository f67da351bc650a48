// Device addresses and the host memory behind them: ranges for allocations, and the pages that comfy-aimdo maps.
#include <sys/mman.h>

#include <unordered_map>

#include "card.h"

namespace {

constexpr uint64_t ALIGNMENT = 512, HOST_PAGE = 4096, DEVICE_PAGE = 2 << 20;
constexpr uint64_t MOST_POISONED_BYTES = 64 << 20, LEAST_RETURNED_BYTES = 1 << 20;
constexpr int UNBACKED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Sizes by first address.
IMMORTAL(ranges, std::map<Address, uint64_t>);
IMMORTAL(mapped_pages, std::map<Address, uint64_t>);
IMMORTAL(dropped_by_size, std::unordered_map<uint64_t, std::set<Address>>);
IMMORTAL(unreserved_by_size, std::unordered_map<uint64_t, std::set<Address>>);
Address first_unused;

uint64_t round_up(uint64_t number, uint64_t unit) { return (number + unit - 1) / unit * unit; }

Address reserve(uint64_t bytes, uint64_t alignment) {
    if (!first_unused) {
        first_unused = FIRST_ADDRESS;
        void* start = (void*)FIRST_ADDRESS;
        if (mmap(start, 2 * HOST_OFFSET, PROT_NONE, UNBACKED | MAP_FIXED_NOREPLACE, -1, 0) != start) {
            perror("Mock card: cannot reserve the device's addresses");
            abort();
        }
    }
    Address address = round_up(first_unused, alignment);
    first_unused = address + bytes;
    if (first_unused > FIRST_ADDRESS + HOST_OFFSET) {
        fputs("Mock card: the device's addresses are used up\n", stderr);
        abort();
    }
    return address;
}

void make_accessible(Address address, uint64_t bytes) {
    uint64_t into_page = address % HOST_PAGE;
    mprotect(host_bytes((void*)(address - into_page)), bytes + into_page, PROT_READ | PROT_WRITE);
}

auto holder_of(std::map<Address, uint64_t>& sizes, Address address) {
    auto found = sizes.upper_bound(address);
    if (found == sizes.begin()) return sizes.end();
    --found;
    return address < found->first + found->second ? found : sizes.end();
}

}  // namespace

uint64_t rounded(uint64_t bytes) { return round_up(std::max<uint64_t>(bytes, 1), ALIGNMENT); }

void poison(Address address, uint64_t bytes) {
    if (!shared().has_values) return;
    ClockPause pause;
    memset(host_bytes((void*)address), 0xFF, std::min(bytes, MOST_POISONED_BYTES));
}

Address new_range(uint64_t bytes) {
    std::set<Address>& dropped = dropped_by_size[bytes];
    Address address;
    if (dropped.empty()) {
        address = reserve(bytes, bytes >= LEAST_RETURNED_BYTES ? HOST_PAGE : ALIGNMENT);
        make_accessible(address, bytes);
    } else {
        // The lowest first, so that addresses repeat as often as they can. A real card promises no order.
        address = dropped.extract(dropped.begin()).value();
    }
    poison(address, bytes);
    ranges[address] = bytes;
    return address;
}

void drop_range(Address address) {
    uint64_t bytes = ranges.extract(address).mapped();
    dropped_by_size[bytes].insert(address);
    if (shared().has_values && bytes >= LEAST_RETURNED_BYTES) {
        ClockPause pause;
        madvise(host_bytes((void*)address), bytes - bytes % HOST_PAGE, MADV_DONTNEED);
    }
}

uint64_t range_bytes(Address address) {
    auto found = ranges.find(address);
    return found == ranges.end() ? 0 : found->second;
}

EXPORT uint64_t mock_card_end_of_allocation(Address address) {
    Lock lock;
    if (auto range = holder_of(ranges, address); range != ranges.end()) return range->first + range->second;
    auto page = holder_of(mapped_pages, address);
    if (page == mapped_pages.end()) return 0;
    Address end = page->first;
    for (; page != mapped_pages.end() && page->first == end; ++page) end += page->second;
    return end;
}

// ---- Virtual memory management. The handle of physical memory is its size.

EXPORT CUresult cuMemGetAllocationGranularity(
    size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
    *bytes = DEVICE_PAGE;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
    Lock lock;
    std::set<Address>& unreserved = unreserved_by_size[bytes];
    *address = unreserved.empty() ? reserve(bytes, DEVICE_PAGE) : unreserved.extract(unreserved.begin()).value();
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    Lock lock;
    unreserved_by_size[bytes].insert(address);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

EXPORT CUresult cuMemCreate(
    CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
    Lock lock;
    *handle = bytes;
    return driver_result(charge(bytes));
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    Lock lock;
    refund(handle);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long) {
    Lock lock;
    count(MAPS);
    make_accessible(address, bytes);
    poison(address, bytes);
    mapped_pages[address] = bytes;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    Lock lock;
    count(UNMAPS);
    ClockPause pause;
    mmap(host_bytes((void*)address), bytes, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
    mapped_pages.erase(mapped_pages.lower_bound(address), mapped_pages.lower_bound(address + bytes));
    return CUDA_SUCCESS;
}
