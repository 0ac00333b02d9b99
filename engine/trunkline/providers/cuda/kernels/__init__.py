"""Each function here writes one kind of kernel into a `Kernel`."""
