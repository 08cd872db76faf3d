"""CUDA kernels for every operator that is not a layer. They take the same arguments as the CPU's default kernels."""

from sparsec.schedules.cpu.default.library import Library
from sparsec.schedules.cuda.default import algebra, indexing, loops, matmul, movement, ordering, rows

CUDA_LIBRARY = Library(
    reduction=rows.reduction,
    softmax=rows.softmax,
    norm=rows.norm,
    matmul=matmul.matmul,
    concat=movement.concat,
    transpose=movement.transpose,
    scan=ordering.scan,
    top_k=ordering.top_k,
    determinant=algebra.determinant,
    butterflies=algebra.butterflies,
    check_indices=indexing.check_indices,
    scatter_elements=indexing.scatter_elements,
    scatter_slices=indexing.scatter_slices,
    loops=loops.schedule,
)
