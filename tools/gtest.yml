# GoogleTest has an environment of its own: from the test environment, the compiler would also
# pick up PyTorch's copies of libraries that Strait uses.
name: strait-gtest
channels:
  - conda-forge
dependencies:
  - gtest=1.18
