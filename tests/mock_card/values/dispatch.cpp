// Puts a kernel that also computes values in place of each of aten's CUDA kernels.
#include <ATen/record_function.h>
#include <c10/cuda/CUDAStream.h>

#include <set>

#include "values.h"

namespace {

using Key = c10::DispatchKey;

// These compute nothing, or copy through the driver.
const std::set<std::string> LEFT_ALONE = {
    "_assert_async", "_efficientzerotensor", "_fused_sdp_choice", "_local_scalar_dense", "_pin_memory",
    "_resize_output_", "_use_cudnn_ctc_loss", "empty", "empty_strided", "is_pinned", "is_set_to", "record_stream",
    "resize_", "set_",
};

// The ops that a CUDA kernel calls need no values of their own, unless those decide a size.
thread_local bool is_in_cuda_kernel;

// Hides the mock's CPU ops from the modes, autograd and profilers of the code under test.
struct Unseen {
    ClockPause pause;
    c10::impl::ForceDispatchKeyGuard keys{
        c10::DispatchKeySet(Key::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
            c10::DispatchKeySet({Key::Python, Key::PythonTLSSnapshot})};
    at::DisableRecordFunctionGuard no_profile;
};

void store(const at::Tensor& target, const at::Tensor& result) {
    // Attention's statistics and the like have no counterpart, and stay poisoned.
    if (!target.defined() || !result.defined() || !target.numel() || target.numel() != result.numel()) return;
    if (target.const_data_ptr() != result.const_data_ptr()) target.copy_(result.reshape(target.sizes()));
}

// Gives the CPU's results, or nothing if the call touches memory that is not allocated.
std::optional<Stack> run(const HostCall& call) {
    Unseen unseen;
    if (!is_all_allocated(call.arguments) || !is_all_allocated(call.outputs)) {
        mock_card_violation(("an illegal address in " + call.name).c_str());
        return std::nullopt;
    }
    Stack results = compute_on_cpu(call);
    for (size_t i = 0; i < std::min(results.size(), call.outputs.size()); i++) {
        if (call.outputs[i].isTensor()) store(call.outputs[i].toTensor(), results[i].toTensor());
        if (!call.outputs[i].isTensorList()) continue;
        auto targets = call.outputs[i].toTensorVector(), tensors = results[i].toTensorVector();
        for (size_t j = 0; j < targets.size(); j++) store(targets[j], tensors[j]);
    }
    return results;
}

Stack run_or_throw(const HostCall& call) {
    std::optional<Stack> results = run(call);
    TORCH_CHECK(results, "CUDA error: an illegal memory access was encountered");
    return *results;
}

void run_at_each_replay(HostCall call, cudaStream_t stream) {
    mock_card_capture_work(
        stream, [](void* call) -> int { return run(*(HostCall*)call) ? cudaSuccess : cudaErrorIllegalAddress; },
        new HostCall(std::move(call)), [](void* call) { delete (HostCall*)call; });
}

Stack last_on_host(const Stack& stack, size_t count) {
    Unseen unseen;
    Stack values;
    for (const c10::IValue& value : torch::jit::last(stack, count)) values.push_back(on_host(value));
    return values;
}

class KernelWithValues : public c10::OperatorKernel {
  public:
    KernelWithValues(c10::SafeKernelFunction cuda_kernel, std::string name)
        : cuda_kernel(std::move(cuda_kernel)),
          name(name),
          is_sized_by_values(name == "nonzero" || name == "masked_select" || name.find("unique") != name.npos) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        if (is_in_cuda_kernel && !is_sized_by_values) return cuda_kernel.callBoxed(op, keys, stack);
        size_t argument_count = op.schema().arguments().size(), output_count = op.schema().returns().size();
        // The kernel takes them off the stack, and may resize those that it writes to.
        Stack arguments = torch::jit::last(*stack, argument_count).vec();
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        if (is_sized_by_values) {
            stream.synchronize();
            torch::jit::drop(*stack, argument_count);
            for (auto& result : run_or_throw({op, name, last_on_host(arguments, argument_count)})) {
                stack->push_back(result.toTensor().cuda());
            }
            return;
        }
        call_cuda_kernel(op, keys, stack);
        HostCall call{op, name, last_on_host(arguments, argument_count), last_on_host(*stack, output_count)};
        if (mock_card_is_capturing(stream.stream())) return run_at_each_replay(std::move(call), stream);
        Stack results = run_or_throw(call);
        // torch.equal answers from values that its CUDA kernel did not have.
        if (output_count == 1 && results[0].isBool()) stack->back() = results[0];
    }

  private:
    void call_cuda_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        struct Inside {
            Inside() { is_in_cuda_kernel = true; }
            ~Inside() { is_in_cuda_kernel = false; }
        } inside;
        cuda_kernel.callBoxed(op, keys, stack);
    }

    c10::SafeKernelFunction cuda_kernel;
    std::string name;
    bool is_sized_by_values;
};

bool computes_on_card(const c10::OperatorHandle& op, const std::string& name) {
    for (const c10::Argument& output : op.schema().returns()) {
        if (output.alias_info() && !output.alias_info()->isWrite()) return false;
    }
    // copy_ chooses its device's kernel by itself.
    bool is_copy = op.operator_name() == c10::OperatorName("aten::copy_", "");
    return !LEFT_ALONE.count(name) && (is_copy || op.hasKernelForDispatchKey(Key::CUDA));
}

// torch warns of each kernel that is replaced.
struct IgnoreWarnings : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};

}  // namespace

EXPORT void mock_card_compute_values() {
    const std::string PREFIX = "aten::";
    static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
    IgnoreWarnings ignore;
    c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& full_name : dispatcher.getAllOpNames()) {
        auto op = dispatcher.findSchema(full_name);
        if (!op || !full_name.name.starts_with(PREFIX)) continue;
        std::string name = full_name.name.substr(PREFIX.size());
        if (!computes_on_card(*op, name)) continue;
        auto kernel = std::make_unique<KernelWithValues>(op->getComputedKernelForDispatchKey(Key::CUDA), name);
        registrations.push_back(dispatcher.registerImpl(
            full_name, Key::CUDA, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt, nullptr,
            "mock card"));
    }
}
