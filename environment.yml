# What building Strait for the CPU needs. Tests, linters and CUDA have their own files in tools/.
name: strait
channels:
  - conda-forge
dependencies:
  - gxx=14.3
  - cmake=4
  - ninja=1.13
  - pkg-config=0.29
  - libhwy=1.4
  - nlohmann_json=3.12
  - fmt=12.2
  - cli11=2.7
  - cpp-httplib=0.43
  - openssl=3
  - libopenssl-static=3  # src/bundle/CMakeLists.txt says why
  - zstd=1.5  # cpp-httplib links it
  - pcre2=10.47
  - pcre2-static=10.47
  - libutf8proc=2.11
  - indicators=2.3
  - libedit=3.1
  - libboost-headers=1.91
  - prometheus-cpp=1.3
  - yaml-cpp=0.8
