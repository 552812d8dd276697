"""`python -m tinynet`: what this machine offers."""

import tinynet as tn
from tinynet.backends import get_backend
from tinynet.backends.cpu import instruction_sets


def main() -> None:
    print(f"tinynet {tn.__version__}")
    print(f"auto: {get_backend('auto').description}")
    print(f"threads: {tn.get_threads()}")
    print("numpy: available")
    for isa in instruction_sets():
        print(f"{isa.family}:{isa.name}: {'available' if isa.supported else 'not on this processor'}")
    try:
        from tinynet.backends.vulkan import device_names

        for index, name in enumerate(device_names()):
            print(f"vulkan:{index}: {name}")
    except RuntimeError as error:
        print(f"vulkan: not available: {error}")


if __name__ == "__main__":
    main()
