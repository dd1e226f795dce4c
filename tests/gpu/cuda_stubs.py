"""Libraries with the names of CUDA's and cuDNN's, which the real onnxruntime-gpu wheel loads."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("cuda_stub.c")
PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
CUDNN = "libcudnn.so.9"


def _output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def build(folder):
    """Each function that the provider calls and cuda_stub.c lacks does nothing, and succeeds."""
    linked = re.findall(r"U (_*cu\w+)@?(\S*)", _output("nm", "-Du", PROVIDER))
    looked_up = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())
    libraries = {"libcurand.so.10": set(), CUDNN: {name.decode() for name in looked_up}}
    for name, library in linked:
        libraries.setdefault(library or "libcuda.so.1", set()).add(name)
    own = set(re.findall(r"(\w+)\(.*\) \{", SOURCE.read_text()))
    for library, names in libraries.items():
        code = "".join(f"int {name}(void) {{ return 0; }}\n" for name in names - own)
        exported = "".join(f"{name}; " for name in names) or "nothing;"
        (script := folder / "versions").write_text(f"{library} {{ global: {exported} local: *; }};")
        options = ["-shared", "-fPIC", f"-Wl,-soname={library},--version-script={script}"]
        _output("gcc", *options, "-o", folder / library, SOURCE, "-xc", "-", input=code)
    return folder
