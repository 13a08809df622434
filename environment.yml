# From this folder: conda env create -f environment.yml && conda activate hybridpca
name: hybridpca
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  # The servers that the tests start.
  - minio-server
  - redis-server
  - pip
  # The libraries are those of pyproject.toml, since conda-forge's builds of several are too old.
  - pip:
      - --editable .[test]
