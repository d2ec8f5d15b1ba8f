"""Makes Triton's interpreter quicker. What it computes changes only where it differs from a GPU."""

import dataclasses
import functools
import operator

import numpy
import triton.language as tl
from triton.runtime import interpreter


def quicken(patch):
    """It patches the whole language again for each call of a function, forms overflow checks that it ignores, and
    builds the same few types for every operation."""

    def call(self, *arguments, **keywords):
        return self.rewrite()(*arguments, **keywords)

    builder = interpreter.interpreter_builder
    interpreter._patch_lang(tl.standard.sum.fn)  # once, for Triton's own functions, which use `core`
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter.InterpretedFunction, "__call__", call)

    # In Triton 3.6 its maximum keeps a NaN.
    patch.setattr(builder, "create_maxnumf", lambda a, b: builder.binary_op(a, b, numpy.fmax))

    block_fields, tensor_fields = _fields_of(tl.block_type), _fields_of(tl.tensor)

    def new_block_type(self, element_ty, shape):
        vars(self).update(block_fields((element_ty.name, *map(operator.index, shape)), element_ty, shape))

    def new_tensor(self, handle, type):
        vars(self).update(tensor_fields(type.name, None, type), handle=handle)

    patch.setattr(tl.block_type, "__init__", new_block_type)
    patch.setattr(tl.tensor, "__init__", new_tensor)
    numpy_dtype = functools.cache(interpreter._get_np_dtype)
    pointers = numpy_dtype(tl.uint64)

    def numpy_dtype_of(dtype):
        return pointers if dtype.scalar.is_ptr() else numpy_dtype(dtype.scalar)

    patch.setattr(interpreter, "_get_np_dtype", numpy_dtype_of)


def _fields_of(kind):
    """A function from a key and the constructor's arguments to the fields of such an object, which it keeps."""
    kept, initialise = {}, kind.__init__

    def fields(key, *arguments):
        if key not in kept:
            initialise(model := object.__new__(kind), *arguments)
            kept[key] = vars(model)
        return kept[key]

    return fields
