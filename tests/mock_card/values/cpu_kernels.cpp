// What each CUDA op computes. Most have a CPU kernel of the same name.
#include <set>

#include "values.h"

namespace {

// A card sums these in fp32, and a CPU's 16-bit kernels are slow or missing.
const std::set<std::string> SUMMED_IN_FP32 = {
    "_addmm_activation", "addmm", "addmv", "avg_pool3d", "baddbmm", "bmm", "dot", "mm", "mv",
    "native_group_norm", "native_layer_norm",
};

at::Tensor widened(const at::Tensor& tensor) {
    bool is_narrow = tensor.defined() && tensor.is_floating_point() && tensor.element_size() < 4;
    return is_narrow ? tensor.to(at::kFloat) : tensor;
}

struct Arguments {
    const HostCall& call;

    c10::IValue operator[](const char* name) const {
        auto index = call.op.schema().argumentIndexWithName(name);
        return index ? call.arguments[*index] : c10::IValue();
    }
    at::Tensor tensor(const char* name) const { return widened((*this)[name].toTensor()); }
    std::vector<int64_t> numbers(const char* name) const { return (*this)[name].toIntVector(); }
    std::optional<at::Tensor> optional_tensor(const char* name) const {
        c10::IValue value = (*this)[name];
        return value.isTensor() && value.toTensor().defined() ? std::optional(tensor(name)) : std::nullopt;
    }
};

Stack convolution(const Arguments& arguments) {
    at::Tensor input = arguments.tensor("self");
    bool is_transposed = !arguments["output_padding"].isNone();
    bool is_depthwise = arguments["groups"].isNone();
    return {at::convolution(
        input, arguments.tensor("weight"), arguments.optional_tensor("bias"), arguments.numbers("stride"),
        arguments.numbers("padding"), arguments.numbers("dilation"), is_transposed,
        is_transposed ? arguments.numbers("output_padding") : std::vector<int64_t>(input.dim() - 2),
        is_depthwise ? input.size(1) : arguments["groups"].toInt())};
}

Stack attention(const Arguments& arguments) {
    return {std::get<0>(at::_scaled_dot_product_attention_math(
        arguments.tensor("query"), arguments.tensor("key"), arguments.tensor("value"),
        arguments.optional_tensor("attn_bias"), /*dropout_p=*/0, arguments["is_causal"].toBool(), /*dropout_mask=*/{},
        arguments["scale"].toOptional<double>(), /*enable_gqa=*/true))};
}

Stack rms_norm(const Arguments& arguments) {
    at::Tensor input = arguments.tensor("input");
    std::vector<int64_t> axes(arguments.numbers("normalized_shape").size());
    std::iota(axes.begin(), axes.end(), -int64_t(axes.size()));
    double epsilon = arguments["eps"].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
    at::Tensor scale = at::rsqrt(input.square().mean(axes, /*keepdim=*/true) + epsilon);
    auto weight = arguments.optional_tensor("weight");
    return {weight ? input * scale * *weight : input * scale, scale};
}

Stack scaled_product(const Arguments& arguments) {
    at::Tensor product = at::mm(
        arguments.tensor("self") * arguments.tensor("scale_a"), arguments.tensor("mat2") * arguments.tensor("scale_b"));
    auto bias = arguments.optional_tensor("bias");
    return {bias ? product + *bias : product};
}

const std::map<std::string, Stack (*)(const Arguments&)> WITHOUT_CPU_KERNEL = {
    {"_conv_depthwise2d", convolution},
    {"conv_depthwise3d", convolution},
    {"cudnn_convolution", convolution},
    {"cudnn_convolution_transpose", convolution},
    {"_scaled_dot_product_cudnn_attention", attention},
    {"_scaled_dot_product_efficient_attention", attention},
    {"_scaled_dot_product_flash_attention", attention},
    {"_fused_rms_norm", rms_norm},
    {"_scaled_mm", scaled_product},
};

}  // namespace

Stack compute_on_cpu(const HostCall& call) {
    if (auto found = WITHOUT_CPU_KERNEL.find(call.name); found != WITHOUT_CPU_KERNEL.end()) {
        return found->second({call});
    }
    Stack stack = call.arguments;
    if (SUMMED_IN_FP32.count(call.name)) {
        for (c10::IValue& value : stack) value = map_tensors(value, widened);
    }
    call.op.callBoxed(stack);
    return stack;
}
