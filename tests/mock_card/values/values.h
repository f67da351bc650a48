// Gives aten's ops real values on the card. Each CUDA kernel first runs as it is, with its checks, its allocations
// and its launches, which do nothing. The CPU's kernel then computes into the same memory.
#pragma once
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "../driver/exports.h"

using torch::jit::Stack;

// A call of an op, with host views in place of its CUDA tensors. Like a launch, it keeps no device memory alive.
struct HostCall {
    c10::OperatorHandle op;
    std::string name;
    Stack arguments, outputs;
};

// ---- host_views.cpp

// The value with each of its tensors converted, and any device replaced by the CPU.
c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& convert);
c10::IValue on_host(const c10::IValue& value);
bool is_all_allocated(const Stack& host_values);

// ---- cpu_kernels.cpp

Stack compute_on_cpu(const HostCall& call);
