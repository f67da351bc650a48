"""The ways in which packs change a model. Each takes an ExitStack that undoes it, the network and its source module."""

import copy
import functools
import inspect
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

CHANGES = {}


def change(function):
    CHANGES[function.__name__] = function
    return function


def put(undo, owner, name, value):
    """As `setattr`. What the owner only inherited is deleted again."""
    is_own = name in vars(owner) or (isinstance(owner, nn.Module) and not hasattr(type(owner), name))
    if is_own or name in ("__class__", "__bases__", "__code__", "__defaults__"):
        undo.callback(setattr, owner, name, vars(owner).get(name) or getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def scaled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) * 1.5

    return wrapper


def scale_output(module, args, output):
    return output * 1.5


def foreign_subclass(cls):
    return type(cls.__name__, (cls,), {"forward": scaled(cls.forward)})


def block_and_head(function):
    """Registers it for a module within a block, which is compiled, and for one outside, which is on the tape."""
    CHANGES[f"{function.__name__} in a block"] = lambda undo, net, _: function(undo, net.blocks[1].mixer)
    CHANGES[f"{function.__name__} in the head"] = lambda undo, net, _: function(undo, net.head)


def layers(module):
    return list(module.children())[:2]


@block_and_head
def subclass(undo, module):
    put(undo, module, "__class__", foreign_subclass(type(module)))


@block_and_head
def class_forward(undo, module):
    put(undo, type(module), "forward", scaled(type(module).forward))


@block_and_head
def class_call(undo, module):
    put(undo, type(module), "__call__", scaled(type(module).__call__))


@block_and_head
def other_base(undo, module):
    cls = type(module)
    put(undo, cls, "__bases__", (type("Base", cls.__bases__, {"__call__": scaled(cls.__call__)}),))


@block_and_head
def instance_forward(undo, module):
    put(undo, module, "forward", scaled(module.forward))


@block_and_head
def attribute(undo, module):
    put(undo, module, "gain", 2.0)


@block_and_head
def property_over_an_attribute(undo, module):
    put(undo, type(module), "gain", property(lambda _: 3.0, lambda own, value: vars(own).update(gain=value)))


@block_and_head
def hook(undo, module):
    undo.enter_context(module.register_forward_hook(scale_output))


@block_and_head
def pre_hook(undo, module):
    undo.enter_context(module.register_forward_pre_hook(lambda _, args: (args[0] * 1.5,)))


@block_and_head
def child(undo, module):
    name, old = next(iter(module.named_children()))
    new = copy.deepcopy(old)
    new.bias.add_(1)
    put(undo, module, name, new)


@block_and_head
def weight_in_place(undo, module):
    layers(module)[0].bias.add_(1)
    undo.callback(layers(module)[0].bias.sub_, 1)


@block_and_head
def new_weight(undo, module):
    layer = layers(module)[1]
    put(undo, layer, "bias", nn.Parameter(layer.bias + 1, requires_grad=False))


@block_and_head
def shared_weight(undo, module):
    first, second = layers(module)
    put(undo, second, "bias", first.bias)


@block_and_head
def weight_function(undo, module):
    put(undo, layers(module)[0], "weight_function", [lambda weight: weight * 1.5])


@block_and_head
def parametrisation(undo, module):
    layer = layers(module)[0]
    if not parametrize.is_parametrized(layer):
        parametrize.register_parametrization(layer, "weight", nn.ReLU())
        undo.callback(parametrize.remove_parametrizations, layer, "weight", leave_parametrized=False)


@change
def comfyuis_subclass(undo, net, source):
    put(undo, net.blocks[2].mixer, "__class__", source.OtherMixer)


@change
def class_of_a_block(undo, net, source):
    put(undo, net.blocks[0], "__class__", foreign_subclass(type(net.blocks[0])))


@change
def class_of_the_network(undo, net, source):
    put(undo, net, "__class__", foreign_subclass(type(net)))


@change
def hook_on_a_block(undo, net, source):
    undo.enter_context(net.blocks[0].register_forward_hook(scale_output))


@change
def hook_on_all_modules(undo, net, source):
    undo.enter_context(nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 1.1))


@change
def fewer_blocks(undo, net, source):
    put(undo, net, "blocks", nn.ModuleList([*net.blocks[:2], net.blocks[0]]))


@change
def decorated_method(undo, net, source):
    put(undo, source.Mixer, "finish", scaled(source.Mixer.finish))


@change
def class_method(undo, net, source):
    put(undo, source.Mixer, "activate", classmethod(lambda _, x: x.sin()))


@change
def other_property(undo, net, source):
    put(undo, source.Mixer, "shift", property(lambda _: -1.0))


@change
def other_default(undo, net, source):
    put(undo, inspect.unwrap(source.Mixer.finish), "__defaults__", (2,))


@change
def function_in_a_block(undo, net, source):
    put(undo, source, "squash", scaled(source.squash))


@change
def function_between_blocks(undo, net, source):
    put(undo, source, "embed", scaled(source.embed))


@change
def code_in_a_block(undo, net, source):
    put(undo, inspect.unwrap(source.squash), "__code__", (lambda x: torch.sin(x)).__code__)


@change
def code_between_blocks(undo, net, source):
    put(undo, inspect.unwrap(source.embed), "__code__", (lambda time: torch.ones(1)).__code__)


@change
def global_number(undo, net, source):
    put(undo, source, "OFFSET", 2.0)


@change
def torch_function(undo, net, source):
    undo.enter_context(mock.patch.object(functional, "silu", scaled(functional.silu)))


@change
def tensor_method(undo, net, source):
    put(undo, torch.Tensor, "add_", lambda tensor, other: torch._C.TensorBase.add_(tensor, other, alpha=1.5))
