.PHONY: e2e schemas

e2e: TESTS = tests/e2e
e2e: $(ENV) ## Run the watchdog beside real Airflow releases (docs/testing.md)
	$(PYTHON) -m pytest $(TESTS) --verbose -rP --show-capture=stdout $(ARGS)

schemas: $(ENV) ## Write tests/schemas/ from real Airflow releases (ARGS=3.3.1 for one)
	$(PYTHON) -m scripts.generate_schemas $(ARGS)
