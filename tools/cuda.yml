# The CUDA toolkit, for machines without a recent nvcc and cuBLAS of their own.
name: strait-cuda
channels:
  - conda-forge
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl=13.0  # nvcc without a second copy of g++
  - cuda-cudart-dev=13.0
  - libcublas-dev=13.1  # the release that belongs to CUDA 13.0
