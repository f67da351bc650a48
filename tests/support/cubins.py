def architecture_of(cubin):
    """From its ELF header, whose flags hold the number in another byte from version 8 of CUDA's ABI on."""
    assert cubin.startswith(b"\x7fELF")
    return f"sm_{cubin[49 if cubin[8] >= 8 else 48]}"
