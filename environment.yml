# From this folder: conda env create -f environment.yml && conda activate hybridpca
name: hybridpca
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - click>=8.5,<9
  - dask-core>=2026.8,<2028
  - distributed>=2026.8,<2028
  - fsspec>=2026.9,<2028
  - jinja2>=3.1,<4
  - matplotlib-base>=3.11,<4
  - numba>=0.68,<1
  - numpy>=2.5,<3
  - orjson>=3.12,<4
  - pandas>=2.3.3,<4
  - prometheus_client>=0.24,<1
  - psutil>=7.2,<8
  - pyarrow>=25,<30
  - pydantic>=2.14,<3
  - python-duckdb>=1.5,<3
  - pyyaml>=6.0.3,<7
  - rich>=15,<16
  - s3fs>=2026.9,<2028
  - scikit-learn>=1.9,<2
  - scipy>=1.18,<2
  - tenacity>=8.5,<10
  - threadpoolctl>=3.7,<4
  # The servers that the tests start.
  - minio-server
  - redis-server
  - pip
  # pip adds the test tools and Grafana's libraries, and streamz and python-calamine, whose conda-forge builds are too old.
  - pip:
      - --editable .[test]
