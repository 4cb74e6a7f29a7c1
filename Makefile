PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every file of every library would take longer than the rest of the install. Python compiles
# those that are imported instead, and must be allowed to keep them, as many tests start a process.
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Older versions of libraries are laid over the environment with PYTHONPATH.
OLD := $(abspath $(VENV))/old
# The tests that go through `datasets`, transformers or the Hub's client, which run again on the
# oldest supported version of each.
THROUGH_DATASETS := tests/hf tests/test_datasets_internals.py tests/api tests/sources/test_hub_datasets.py tests/storage/test_download_cache.py \
	tests/hub/test_large_pushes.py::test_a_lost_answer_makes_no_second_request_or_commit \
	tests/hub/test_pushing.py::test_stock_datasets_loads_what_was_pushed \
	tests/sources/test_inputs.py tests/sources/test_iterable_datasets.py tests/processors/test_processor.py \
	tests/processors/test_positions_and_blocks.py tests/processors/test_reduce_vocab_order.py \
	tests/output/test_card.py \
	tests/builders/test_synthetic.py tests/pins tests/identity/test_fingerprint.py \
	tests/identity/test_user_code.py \
	tests/training/test_model_inputs.py \
	tests/training/test_loader.py::test_labels_are_int64_as_a_loss_needs_whatever_the_arrays_hold
# transformers 4 reads SmolLM2's tokenizer otherwise than 5 does, whose results one pin holds.
NOT_SMOLLM2 := not (test_pins and smollm2)

# The quick tests: the stages on their own, and the pins of the release.
CORE := tests/packing tests/core/test_ragged.py tests/test_imports.py tests/pins \
	tests/builders/test_packed_text.py tests/builders/test_openwebtext.py

# The package is made of four folders. A strict editable install links them into the one tree that
# mypy needs, and must be redone whenever a file is added.
LINK := $(PIP) --no-deps --config-settings editable_mode=strict --editable .

.PHONY: demo quick test test-core test-newest test-oldest lint link

demo: $(VENV)/.base
	$(LINK)
	$(BIN)/python examples/demo.py out/demo

quick:
	$(MAKE) --jobs 2 lint test-core

# A third job keeps two cores busy while a test waits for a server or a download.
test:
	$(MAKE) --jobs 3 lint test-newest test-oldest

test-core: link
	$(BIN)/pytest -q -n 2 --dist worksteal $(CORE)

test-newest: link $(OLD)/datasets-3.6 $(OLD)/datasets-2.18
	TOKPACK_TEST_DATASETS_2_18=$(OLD)/datasets-2.18 TOKPACK_TEST_DATASETS_3_6=$(OLD)/datasets-3.6 \
		$(BIN)/pytest -q -n 2 --dist worksteal

# The newest huggingface_hub registers a pytest plugin that the older one lacks.
test-oldest: link $(OLD)/datasets-3.6
	PYTHONPATH=$(OLD)/datasets-3.6 $(BIN)/pytest -q -p no:huggingface_hub \
		-k "not 2.18 and not 2_18 and not later_datasets and not any_one_change and $(NOT_SMOLLM2)" \
		$(THROUGH_DATASETS)

lint: link
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tokpack

link: $(VENV)/.test
	$(LINK)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(PIP) --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(PIP) --editable '.[test,lint]'
	touch $(VENV)/.base $@

# NumPy 1 gives mixed integers other types than NumPy 2 does, so it is tested here too, with a
# pyarrow that still accepts it.
$(OLD)/datasets-3.6: Makefile | $(BIN)/pip
	rm -rf $@
	$(PIP) --no-warn-conflicts --target $@ datasets==3.6.0 'transformers==4.57.*' \
		'huggingface_hub==0.36.*' \
		"numpy<2; python_version < '3.13'" "pyarrow==17.*; python_version < '3.13'"

# With the libraries of its time, as a training environment that pins it has them.
$(OLD)/datasets-2.18: | $(BIN)/pip
	$(PIP) --no-warn-conflicts --target $@ datasets==2.18.0 'huggingface_hub<0.25' \
		"pyarrow==15.*; python_version < '3.13'" "pandas<2.3; python_version < '3.13'"
