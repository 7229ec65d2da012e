.PHONY: sweep

# Thousands of state files are written, and need not reach a disk.
sweep: export TMPDIR ?= $(wildcard /dev/shm)
sweep: $(ENV) ## Run the model test with 200 seeds on every release (docs/testing.md)
	$(PYTHON) -m scripts.sweep $(ARGS)
