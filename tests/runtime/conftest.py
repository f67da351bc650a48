from support.comfy import import_comfyui

# The runtime's rooms import ComfyUI as they load.
import_comfyui()
