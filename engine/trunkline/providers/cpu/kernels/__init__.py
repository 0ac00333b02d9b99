"""The generated kernels. Each is a function that writes its code into a `Kernel`."""
