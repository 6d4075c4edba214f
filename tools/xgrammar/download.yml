# What downloads xgrammar's source package. It is deleted afterwards.
name: strait-download
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  # pip reads the package's metadata with these two, instead of installing all that a wheel needs.
  - scikit-build-core=1.1
  - setuptools-scm=10.3
