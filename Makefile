PYTHON ?= python3
BIN := .venv/bin
PROMPT ?= Why is the sky blue?

.PHONY: demo test quick families lint bench docs study check-kernel

demo: .venv/installed
	$(BIN)/decode compare "$(PROMPT)"

# Each test process takes one core, so it gets one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: lint
	$(BIN)/mypy
	$(PYTEST)

# The core's tests, in under a minute.
quick: lint
	$(PYTEST) -m "not real and not slow" tests/engine tests/decoding

# Every model family that transformers knows, tiny and random. `make test` has only the common ones.
families: .venv/installed-dev
	ALL_FAMILIES=1 HF_HUB_OFFLINE=1 $(PYTEST) tests/models/test_every_family.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(if $(PROMPTS),--prompts "$(PROMPTS)")

docs: .venv/installed-dev
	$(BIN)/python -m scripts.key_table
	$(BIN)/python -m scripts.picture

# On a copy, so that the installed kernel stays as it is.
check-kernel: .venv/installed-dev
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -r decodecli configs tests setup.py pyproject.toml README.md build/sanitized
	cd build/sanitized && CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" \
		../../$(BIN)/python setup.py --quiet build_ext --inplace --force
	cd build/sanitized && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		../../$(BIN)/python -m pytest tests/models/test_kernel.py tests/models/test_kernel_attention.py tests/models/test_t5.py

# docs/study.md says where to get PROMPTS. An interrupted study goes on where it stopped.
study: .venv/installed-metrics
	$(if $(PROMPTS),,$(error set PROMPTS to a JSON Lines file of prompts and references))
	mkdir -p build
	$(BIN)/decode sweep --prompts "$(PROMPTS)" -m openai-community/gpt2 --seed 0 -o build/study.jsonl --resume >/dev/null
	$(BIN)/decode report build/study.jsonl --cut-references --judge HuggingFaceTB/SmolLM2-135M-Instruct \
		--baseline references

$(BIN)/python:
	$(PYTHON) -m venv .venv

SOURCES := pyproject.toml constraints.txt setup.py $(wildcard decodecli/models/kernel/*.[ch])
# The extra `llama` compiles llama.cpp. These flags leave out its libraries for images and for command-line tools.
LIBLLAMA_ONLY := -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/libllama_only.cmake'
INSTALL := CMAKE_ARGS="$(LIBLLAMA_ONLY) $(CMAKE_ARGS)" $(BIN)/pip install --quiet --constraint constraints.txt --editable

.venv/installed: $(SOURCES) | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-%: $(SOURCES) | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
