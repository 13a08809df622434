# Each target does its own set-up, inside this folder. Only Python and make are needed.
PYTHON ?= python$(shell cat .python-version)
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool) 2>/dev/null)))
BIN := .venv/bin
WITH_SERVERS = PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.servers/bin"
MISSING_SERVERS := $(strip $(foreach name,minio redis-server,\
	$(if $(shell command -v $(name) 2>/dev/null)$(wildcard .servers/bin/$(name)),,$(name))))

.PHONY: demo test slow lint bench faults soak proto servers clean

demo: .venv/installed
	$(BIN)/hybridpca demo

test: lint servers .venv-feast/installed
	$(WITH_SERVERS) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

slow:
	$(MAKE) test ARGS="-m slow $(ARGS)"

faults soak: .venv/installed-test servers
	$(WITH_SERVERS) $(BIN)/python -m tests.$@ $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables pin OpenBLAS to a kernel that may be slower than the one it would choose.
bench: .venv/installed-bench servers
	$(WITH_SERVERS) env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m workflows.benchmarks $(ARGS)

proto: .venv/installed-test
	cd hybridpca/serving && ../../$(BIN)/python -m grpc_tools.protoc -I. --descriptor_set_out=hybridpca.binpb hybridpca.proto

servers:
ifeq ($(MISSING_SERVERS),)
	@:
else ifneq ($(CONDA),)
	"$(CONDA)" create --yes --quiet --prefix "$(CURDIR)/.servers" --override-channels --channel conda-forge \
		minio-server redis-server
else
	@echo "No micromamba, mamba or conda was found, so the tests that need MinIO or Redis will skip."
endif

$(BIN)/python:
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) was not found. Install it, or name it: make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@ .venv/installed

# Feast needs older releases of pandas and others. This environment has those, and takes the rest from .venv.
.venv-feast/installed: .venv/installed-test
	$(BIN)/python -m venv .venv-feast
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-feast/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	.venv-feast/bin/python -m pip install --quiet --no-compile --editable ".[feast]"
	touch $@

clean:
	rm -rf .venv .venv-feast .servers .kafka .debian hybridpca-demo
