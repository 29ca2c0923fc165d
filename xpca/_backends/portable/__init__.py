"""Kernels that use only the array API. They run on every namespace and keep data on its device."""
