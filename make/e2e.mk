.PHONY: e2e schemas

e2e: $(ENV) ## Run the watchdog beside a real Airflow on MySQL (docs/testing.md)
	$(PYTHON) -m pytest tests/e2e --verbose -rP --show-capture=stdout $(ARGS)

schemas: $(ENV) ## Write tests/schemas/ from real Airflow releases (ARGS=3.3.1 for one)
	$(PYTHON) -m scripts.generate_schemas $(ARGS)
