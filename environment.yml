# From this folder: conda env create -f environment.yml && conda activate hybridpca
name: hybridpca
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - click>=8.2,<9
  - dask-core>=2026.8,<2028
  - distributed>=2026.8,<2028
  - fsspec>=2026.9,<2028
  - jinja2>=3.1,<4
  - matplotlib-base>=3.10,<4
  - numba>=0.61,<1
  - numpy>=2.2,<3
  - orjson>=3.10,<4
  - pandas>=2.2,<4
  - prometheus_client>=0.21,<1
  - psutil>=7,<8
  - pyarrow>=25,<30
  - pydantic>=2.10,<3
  - python-duckdb>=1.5,<3
  - pyyaml>=6,<7
  - rich>=14,<16
  - s3fs>=2026.9,<2028
  - scikit-learn>=1.7,<2
  - scipy>=1.15,<2
  - tenacity>=8.5,<10
  - threadpoolctl>=3.5,<4
  # The servers that the tests start. Maven fetches the Kafka broker.
  - maven
  - minio-server
  - openjdk>=17
  - redis-server
  - pip
  # pip adds the test tools and Grafana's libraries, and streamz and python-calamine, whose conda-forge builds are too old.
  - pip:
      - --editable .[test]
