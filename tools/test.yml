# The references that the tests compare with, and the linters.
name: strait-test
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - transformers=5.17
  - tokenizers=0.23
  - safetensors=0.8
  - huggingface_hub=1.32
  - numpy=2.5
  - jinja2=3.1
  - pytest=9.1
  - ruff=0.16
  - mypy=1.20
  - clang-tools=22.1
  - clang-22=22.1  # the built-in headers that clang-tidy needs
  - pip
  # From PyPI, last in the file: the APIs' official clients, a driver for Chromium, and the
  # libraries that write the quantised test checkpoints.
  - pip:
      - anthropic==2.25.0
      - openai==3.77.0
      - playwright==1.66.1
      - prometheus-client==0.23.1
      - compressed-tensors==0.21.0
      - gguf==0.19.0
      - nvidia-modelopt==0.49.0
