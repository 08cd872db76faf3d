import tvm_ffi

from sparsec.errors import SparsecError

# An error that leaves a pass goes through TVM, which keeps its class only if it knows the name.
for _error in SparsecError.__subclasses__():
    tvm_ffi.register_error(_error.__name__, _error)
