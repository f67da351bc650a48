// CPU tensors over the bytes of CUDA tensors.
#include <ATen/CPUGeneratorImpl.h>

#include "values.h"

namespace {

at::Tensor host_view(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    at::TensorOptions options(tensor.scalar_type());
    if (!tensor.numel()) return at::empty(tensor.sizes(), options);
    at::Tensor view = at::from_blob(host_bytes(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

// The same seed and offset give the same numbers, though not a card's.
at::Generator host_generator(const at::Generator& generator) {
    constexpr uint64_t ANY_PRIME = 7919;
    if (generator.device().is_cpu()) return generator;
    return at::detail::createCPUGenerator(generator.current_seed() + ANY_PRIME * generator.get_offset());
}

bool is_allocated(const at::Tensor& view) {
    if (!view.defined() || !view.numel() || !view.has_storage()) return true;
    uint64_t address = uint64_t(view.const_data_ptr()) - HOST_OFFSET;
    return !is_on_card((void*)address) || mock_card_end_of_allocation(address) >= address + view.storage().nbytes();
}

}  // namespace

c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& convert) {
    if (value.isTensor()) return convert(value.toTensor());
    if (value.isDevice()) return at::Device(at::kCPU);
    if (value.isTensorList()) {
        c10::List<at::Tensor> converted;
        for (const at::Tensor& tensor : value.toTensorVector()) converted.push_back(convert(tensor));
        return converted;
    }
    if (value.isOptionalTensorList()) {
        c10::List<std::optional<at::Tensor>> converted;
        for (auto& tensor : value.toOptionalTensorVector()) {
            converted.push_back(tensor ? std::optional(convert(*tensor)) : tensor);
        }
        return converted;
    }
    return value;
}

c10::IValue on_host(const c10::IValue& value) {
    return value.isGenerator() ? host_generator(value.toGenerator()) : map_tensors(value, host_view);
}

bool is_all_allocated(const Stack& host_values) {
    bool all = true;
    auto check = [&all](const at::Tensor& view) {
        all &= is_allocated(view);
        return view;
    };
    for (const c10::IValue& value : host_values) map_tensors(value, check);
    return all;
}
